"""Both JPEG decoders against libjpeg-turbo, as Pillow calls it, and which files are accepted."""

import io
import math
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest

from tensoryard._native import images
from tensoryard.image import Interpolation, kernel_counts, scan_jpeg
from tests.image.support import (
    Crop,
    Refused,
    Source,
    by_kernels,
    by_pillow,
    cjpeg,
    noise,
    padded,
    psnr,
    random_jpeg,
    random_rect,
)
from tests.samples import encoded, picture
from tests.support import sample_data

SAMPLINGS = ["4:4:4", "4:2:2", "4:2:0", "grey"]
INDEXED, LIBJPEG = "seek-index decode", "libjpeg-turbo cropped decode"
SCOUTED = "decode without a stored index"
PLAIN = encoded(picture(90, 120), quality=90)
PROGRESSIVE = encoded(picture(90, 120), progressive=True)
START_OF_SCAN, END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"


def assert_crops_are_exact(source, rng, count):
    crops = [Crop.random(rng, source.image.size, scaled=False) for _ in range(count)]
    for crop in [Crop.whole(source.image.size), *crops]:
        expected = by_pillow(source, crop)
        assert np.array_equal(by_kernels(source, crop), expected), crop
        assert np.array_equal(by_kernels(source.without_index(), crop), expected), crop


def upsampled(plane, sampling):
    """libjpeg's triangle filter."""

    def doubled(values):
        edged = np.pad(values, [(1, 1), (0, 0)], "edge")
        return np.stack([3 * values + edged[:-2], 3 * values + edged[2:]], 1).reshape(-1, values.shape[1])

    if sampling == "4:2:2":
        return (doubled(plane.astype(int).T).T + np.tile([1, 2], plane.shape[1])) >> 2
    if sampling == "4:2:0":
        return (doubled(doubled(plane.astype(int)).T).T + np.tile([8, 7], plane.shape[1])) >> 4
    return plane


def decoded_planes(source, sampling, rect):
    """Each plane's samples for `rect`, with the slice of the whole plane that they are."""
    arrays = [np.frombuffer(data, np.uint8) for data in (source.data, source.index)]
    left, top, width, height = rect
    for number, samples in enumerate(images.decode_planes(*arrays, source.image.size, rect)):
        across, down = {"4:2:2": (2, 1), "4:2:0": (2, 2)}.get(sampling if number else "", (1, 1))
        rows = slice(top // down, math.ceil((top + height) / down))
        columns = slice(left // across, math.ceil((left + width) / across))
        yield np.frombuffer(samples, np.uint8).reshape(rows.stop - rows.start, -1), (rows, columns)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_planes_are_bit_equal_to_libjpeg_turbos(lanes, rng, sampling):
    for _ in range(100):
        source = Source.jpeg(padded(random_jpeg(rng, sampling), int(rng.choice([3000, 60_000]))))
        if not source.index:
            source = Source.jpeg(padded(source.data))
        reference = PIL.Image.open(io.BytesIO(source.data))
        reference.draft("YCbCr", None)  # No colour conversion.
        width, height = reference.size
        planes = [plane for plane, _ in decoded_planes(source, sampling, (0, 0, width, height))]
        full_size = [planes[0], *(upsampled(plane, sampling)[:height, :width] for plane in planes[1:])]
        assert np.array_equal(np.dstack(full_size), np.atleast_3d(reference))
        for _ in range(5):
            parts = decoded_planes(source, sampling, random_rect(rng, reference.size))
            assert all(
                np.array_equal(part, plane[where]) for (part, where), plane in zip(parts, planes, strict=True)
            )


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_crops_are_bit_equal_to_pillows_in_every_orientation(kernels, rng, sampling):
    for _ in range(40):
        source = Source.jpeg(padded(random_jpeg(rng, sampling)))
        before = kernel_counts()
        assert_crops_are_exact(source, rng, 7)
        ran = kernel_counts() - before
        assert (ran[INDEXED], ran[LIBJPEG] + ran[SCOUTED]) == ((8, 8) if kernels != "portable" else (0, 16))


@pytest.mark.parametrize("sampling", SAMPLINGS[:3])
def test_tiny_images(rng, sampling):
    for width in range(1, 19):
        for height in (1, 2, 3, 15, 16, 17):
            data = padded(encoded(noise(rng, height, width), subsampling=sampling), 1000)
            assert_crops_are_exact(Source.jpeg(data), rng, 2)


@pytest.mark.parametrize("shape", [(9, 65_500), (65_500, 9)])
@pytest.mark.parametrize("flat", [False, True])
def test_the_longest_sides(rng, shape, flat):
    pixels = np.full((*shape, 3), 99, np.uint8) if flat else noise(rng, *shape)
    source = Source.jpeg(encoded(pixels, quality=30, optimize=flat))
    assert source.index or shape[1] == 9
    assert_crops_are_exact(source, rng, 3)


@pytest.mark.parametrize(
    ("options", "indexed"),
    [
        ("-quality 2", True),  # 16-bit quantisers.
        ("-grayscale -sample 2x2", True),
        ("-restart 1", True),
        ("-progressive", False),
        ("-progressive -sample 2x1 -restart 2B", False),
        ("-progressive -grayscale", False),
        ("-arithmetic", False),
        ("-rgb", False),
        ("-sample 1x2", False),
        ("-sample 4x1", False),
        ("-sample 3x2", False),
        ("-sample 1x4", False),
        ("-sample 2x2,2x1,1x2", False),
        ("-sample 1x1,2x2,2x2", False),
    ],
)
def test_other_kinds_of_jpeg(rng, options, indexed):
    for shape in [(83, 131), (33, 17), (3, 5)]:
        source = Source.jpeg(padded(cjpeg(noise(rng, *shape), *options.split()), 10_000))
        assert bool(source.index) == indexed
        assert_crops_are_exact(source, rng, 40)


def test_a_scan_for_each_component(rng, tmp_path):
    (tmp_path / "scans").write_text("0; 1; 2;")
    data = cjpeg(picture(70, 90), "-scans", tmp_path / "scans")
    assert_crops_are_exact(Source.jpeg(data), rng, 20)
    with pytest.raises(ValueError, match="cut short"):
        scan_jpeg(data[: data.rindex(START_OF_SCAN)])


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_resizing_is_close_to_pillow_in_every_orientation(kernels, rng, sampling):
    scores = []
    for seed in range(10):
        # Away from black and white: Pillow clips colours before resizing, and the indexed path after.
        pixels = picture(*rng.integers(40, 300, 2), seed=seed) // 2 + 64
        data = encoded(pixels[..., 0]) if sampling == "grey" else encoded(pixels, subsampling=sampling)
        source = Source.jpeg(padded(data))
        for _ in range(20):
            crop = Crop.random(rng, source.image.size, scaled=True)
            ours, expected = by_kernels(source, crop), by_pillow(source, crop)
            assert abs(ours.astype(int) - expected).max() <= 4, crop
            scores.append(psnr(ours, expected))
    assert np.median(scores) >= 48


def training_crop(rng, width, height):
    while True:
        area, ratio = width * height * rng.uniform(0.08, 1), math.exp(rng.uniform(-0.28, 0.28))
        w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if w <= width and h <= height:
            box = (int(rng.integers(width - w + 1)), int(rng.integers(height - h + 1)), w, h)
            return Crop(box, (224, 224), (0, 0, 224, 224), flip=rng.random() < 0.5)


@pytest.mark.parametrize("origin", ["generated", "photos"])
def test_psnr_of_training_crops(rng, origin):
    if origin == "photos":
        files = [path.read_bytes() for path in sorted(sample_data("photos").glob("*/*"))]
    else:
        files = [encoded(picture(375, 500, seed), quality=92, subsampling=seed % 3) for seed in range(12)]
    sources = [Source.jpeg(data) for data in files]
    assert np.mean([bool(source.index) for source in sources]) > 0.95
    assert all(len(source.index) <= 0.04 * len(source.data) for source in sources)
    crops = [training_crop(rng, *source.image.size) for source in sources]
    for interpolation in list(Interpolation)[1:]:
        crops = [replace(crop, interpolation=interpolation) for crop in crops]
        expected = list(map(by_pillow, sources, crops))
        for variants in (sources, [source.without_index() for source in sources]):
            scores = list(map(psnr, map(by_kernels, variants, crops), expected))
            assert np.mean(scores) >= 48 and min(scores) >= 35
    for source in sources:
        assert_crops_are_exact(source, rng, 0)


def without_segments(data, marker):
    while (start := data.find(marker, 0, data.index(START_OF_SCAN))) >= 0:
        data = data[:start] + data[start + 2 + int.from_bytes(data[start + 2 : start + 4], "big") :]
    return data


RESTARTS = encoded(picture(90, 120), quality=90, restart_marker_blocks=5)
ODDITIES = {
    "bytes after the end": PLAIN + b"more\xff\xd8\xff",
    "a second image": PLAIN + PROGRESSIVE,
    "litter before the end": PLAIN[:-2] + b"litter" + END_OF_IMAGE,
    "litter between segments": PLAIN.replace(b"\xff\xdb", b"\0\1\xff\xdb", 1),
    "padding before a marker": PLAIN.replace(START_OF_SCAN, b"\xff\xff" + START_OF_SCAN),
    "padding before a restart": RESTARTS.replace(b"\xff\xd1", b"\xff\xff\xd1"),
    "litter before a restart": RESTARTS.replace(b"\xff\xd1", b"litter\xff\xd1"),
    "a later JFIF version": PLAIN.replace(b"JFIF\0\1", b"JFIF\0\2"),
    "no JFIF segment": without_segments(PLAIN, b"\xff\xe0"),
    "no Huffman codes, as in video frames": without_segments(PLAIN, b"\xff\xc4"),
    "zeros for the spectral range": PLAIN.replace(b"\x03\x11\x00\x3f\x00", b"\x03\x11\x00\x00\x00"),
    "litter in a progressive file": PROGRESSIVE[:-2] + b"litter" + END_OF_IMAGE,
}


@pytest.mark.parametrize("name", ODDITIES)
def test_harmless_oddities_are_accepted_in_silence(rng, capfd, name):
    assert ODDITIES[name] not in (PLAIN, RESTARTS, PROGRESSIVE)
    assert_crops_are_exact(Source.jpeg(ODDITIES[name]), rng, 10)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("data", [PLAIN, RESTARTS, PROGRESSIVE], ids=["plain", "restarts", "progressive"])
def test_a_file_cut_anywhere_before_its_last_pixel_is_refused(capfd, data):
    for size in [*range(1, len(data) - 8, 13), *range(len(data) - 8, len(data) - 2)]:
        with pytest.raises(ValueError, match="cut short"):
            scan_jpeg(data[:size])
    assert capfd.readouterr() == ("", "")


def test_a_whole_scan_needs_no_end_marker():
    source = Source.jpeg(PLAIN)
    unended = Source(PLAIN[:-2], source.image, source.encoding, scan_jpeg(PLAIN[:-2]))
    assert_crops_are_exact(unended, np.random.default_rng(0), 5)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"GIF89a", "Not a JPEG"),
        (PLAIN[:-900] + END_OF_IMAGE, "premature end"),
        (RESTARTS.replace(b"\xff\xd1", b"\xff\xd3"), "instead of RST1"),
        (without_segments(PLAIN, b"\xff\xdb"), "Quantization table"),
    ],
    ids=["empty", "not a JPEG", "ended early", "wrong restart", "no quantisers"],
)
def test_damage_is_refused_with_its_cause(data, cause):
    with pytest.raises(ValueError, match=cause):
        scan_jpeg(data)


def test_endless_scans_are_refused():
    last_scan = PROGRESSIVE[PROGRESSIVE.index(START_OF_SCAN) :].split(b"\xff\xc4")[0]
    with pytest.raises(ValueError, match="more than 100 scans"):
        scan_jpeg(PROGRESSIVE[:-2] + last_scan * 5000 + END_OF_IMAGE)


def test_kinds_that_are_left_to_pillow():
    cmyk = io.BytesIO()
    PIL.Image.fromarray(picture()).convert("CMYK").save(cmyk, "JPEG")
    assert scan_jpeg(cmyk.getvalue()) is None
    assert scan_jpeg(PLAIN.replace(b"\xff\xc0\x00\x11\x08", b"\xff\xc1\x00\x11\x0c")) is None  # 12 bits.
    assert scan_jpeg(PROGRESSIVE[: PROGRESSIVE.rindex(b"\xff\xc4")] + END_OF_IMAGE) is None  # Not refined.


@pytest.mark.parametrize("data", [PLAIN, PROGRESSIVE], ids=["indexed", "progressive"])
def test_a_jpeg_of_another_size_than_its_record_is_refused(data):
    with pytest.raises(Refused, match="is 120x90, but its record says 120x900"):
        by_kernels(Source.jpeg(data), Crop((0, 800, 9, 9), (9, 9), (0, 0, 9, 9)), stored=(120, 900))


def test_other_peoples_odd_files(rng):
    for path in sample_data("odd-images").glob("*.jpg"):
        if path.name == "truncated_jpeg.jpg":
            with pytest.raises(ValueError, match="cut short"):
                scan_jpeg(path.read_bytes())
        elif path.name in ("monkey12.jpg", "pil_sample_cmyk.jpg"):
            assert scan_jpeg(path.read_bytes()) is None
        else:
            assert_crops_are_exact(Source.jpeg(path.read_bytes()), rng, 10)
