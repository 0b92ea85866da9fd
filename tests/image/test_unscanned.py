"""JPEGs without a stored index, and files that nobody has checked."""

import io

import numpy as np
import PIL.Image
import pytest
import torch

from tensoryard.format import Spans, address_of
from tensoryard.image import Encoding, UnreadableSample, kernel_counts, scan_jpeg, shapes_of_files
from tensoryard.transforms import Normalize
from tests.image.support import Crop, Source, by_kernels, by_pillow, canvas_of, noise, padded
from tests.samples import encoded, picture
from tests.support import instruction_set


def large_jpeg(rng, sampling):
    """With a flat band, in which a scout may never fall into step."""
    pixels = picture(int(rng.integers(150, 250)), 260, int(rng.integers(99))) // 2 + noise(rng, 1, 260) // 2
    pixels = pixels ^ noise(rng, *pixels.shape[:2]) // int(rng.choice([4, 16]))
    pixels[40 : rng.integers(40, 100)] = 255
    options = {"quality": int(rng.integers(90, 101)), "optimize": bool(rng.integers(2))}
    if sampling == "grey":
        return encoded(pixels[..., 0], **options)
    return encoded(pixels, subsampling=sampling, **options)


def scanned(data):
    try:
        return scan_jpeg(data)
    except ValueError as error:
        return str(error)


@pytest.mark.parametrize("sampling", ["grey", "4:4:4", "4:2:2", "4:2:0"])
def test_scouts_find_what_a_walk_from_the_start_finds(lanes, rng, sampling):
    pixels = noise(rng, 200, 300)
    if sampling == "grey":
        with_markers = encoded(pixels[..., 0], quality=95, restart_marker_blocks=300)
    else:
        with_markers = encoded(pixels, quality=95, subsampling=sampling, restart_marker_blocks=100)
    files = []
    for data in [*(large_jpeg(rng, sampling) for _ in range(7)), with_markers]:
        source, before = Source.jpeg(data), kernel_counts()
        crop = Crop.random(rng, source.image.size, scaled=False)
        assert np.array_equal(by_kernels(source.without_index(), crop), by_pillow(source, crop))
        assert source.index and (kernel_counts() - before)["decode without a stored index"] == 1
        files.append(source.data)
        for _ in range(20):
            damaged = bytearray(source.data)
            damaged[rng.integers(700, len(damaged))] ^= 1 << rng.integers(8)
            files.append(bytes(damaged))
    by_scouts = [scanned(file) for file in files]
    with instruction_set("portable"):
        assert by_scouts == [scanned(file) for file in files]


def test_a_file_is_known_by_its_first_bytes(kernels, rng):
    cmyk = PIL.Image.fromarray(picture(30, 40, 0)).convert("CMYK")
    files = [large_jpeg(rng, "4:2:0"), encoded(picture(30, 40, 0), progressive=True), as_jpeg(cmyk)]
    sources = [Source(data, Source.jpeg(data).image, Encoding.OTHER) for data in files]
    before = kernel_counts()
    for ours, source in zip(canvas_of(*sources).finish(), sources):
        assert np.array_equal(ours.permute(1, 2, 0), source.image)
    assert (kernel_counts() - before)["Pillow decode"] == 1
    with pytest.raises(UnreadableSample, match="cut"):
        canvas_of(Source(files[0][:-2000], sources[0].image, Encoding.OTHER)).finish()


def as_jpeg(image):
    file = io.BytesIO()
    image.save(file, "JPEG")
    return file.getvalue()


def test_shapes_are_read_from_headers():
    pixels = picture(30, 40, 0)
    files = [padded(encoded(pixels)), encoded(pixels, progressive=True), encoded(pixels, "PNG")]
    files += [encoded(pixels, "BMP"), files[1][:20], files[2][:20], b""]
    addresses = np.array([address_of(np.frombuffer(file, np.uint8)) for file in files])
    shapes = shapes_of_files(Spans(addresses, np.array(list(map(len, files))), files))
    assert shapes.tolist() == [[30, 40]] * 3 + [[0, 0]] * 4


@pytest.mark.parametrize("dtype", [None, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("stacked", [False, True])
def test_planar_output_is_the_same_and_contiguous(kernels, rng, dtype, stacked):
    canvas = canvas_of(noise(rng, 21, 34), noise(rng, 30, 17))
    if dtype:
        canvas.look_up(Normalize((0.1, 0.2, 0.3), (0.4, 0.5, 0.6), dtype).lookup)
        canvas.erase(np.array([[1, 2, 9, 7]] * 2), seeds=np.array([0.1, 0.2]))
    if stacked:
        canvas.pad_output((35, 31), (1, 2, 3))
    expected, canvas.planar = canvas.finish(), True
    for ours, theirs in zip(canvas.finish(), expected, strict=True):
        assert ours.is_contiguous() and torch.equal(ours, theirs)
