"""PNGs in the kernels, masks, and files of unusual depth."""

import io
import struct
import zlib

import numpy as np
import PIL.Image
import PIL.ImageDraw
import pytest
import torch

from tensoryard.errors import DecodeError, SchemaError
from tensoryard.format import dtype_of
from tensoryard.image import Encoding, ImageBatch, encode_mask, identify, kernel_counts, rgb_of
from tests.image.support import Source, after, batch_of, noise
from tests.samples import encoded

CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # Of each colour type.
KINDS = [(0, 1), (0, 2), (0, 4), (3, 1), (3, 2), (3, 4), (3, 8)] + [
    (c, b) for c in (0, 2, 4, 6) for b in (8, 16)
]
PASSES = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)]


def chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def random_png(rng, colour_type, bits, interlaced=False, extra=b"", width=19, height=13, surplus=b""):
    """Random bytes under random filters, which is a valid image of any kind."""
    rows = b""
    for left, top, across, down in PASSES if interlaced else [(0, 0, 1, 1)]:
        size = (len(range(left, width, across)) * CHANNELS[colour_type] * bits + 7) // 8
        rows += b"".join(bytes([rng.integers(5)]) + rng.bytes(size) for _ in range(top, height, down))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, interlaced))
    palette = chunk(b"PLTE", rng.bytes(3 << bits)) if colour_type == 3 else b""
    return (
        b"\x89PNG\r\n\x1a\n"
        + header
        + palette
        + extra
        + chunk(b"IDAT", zlib.compress(rows + surplus))
        + chunk(b"IEND", b"")
    )


def source_of(data):
    return Source(data, PIL.Image.fromarray(rgb_of(identify(io.BytesIO(data)))), Encoding.OTHER)


@pytest.mark.parametrize(("colour_type", "bits"), KINDS)
def test_every_kind_of_png_equals_pillow(rng, colour_type, bits):
    transparency = {0: bytes(2), 2: bytes(6), 3: b"\x00\x80"}.get(colour_type)
    extra = chunk(b"gAMA", struct.pack(">I", 100_000)) + (
        chunk(b"tRNS", transparency) if transparency else b""
    )
    for options in [{}, {"interlaced": True}, {"extra": extra}]:
        source, before = source_of(random_png(rng, colour_type, bits, **options)), kernel_counts()
        assert np.array_equal(after(source, "crop", (0, 0), (19, 13)), source.image)
        assert np.array_equal(after(source, "crop", (3, 2), (9, 5)), source.image.crop((3, 2, 12, 7)))
        assert kernel_counts() - before == {"libpng decode": 2, "copy without resizing": 2}


def test_a_png_that_only_pillow_reads_goes_through_pillow(rng):
    source, before = source_of(random_png(rng, 2, 8, extra=chunk(b"NEWS", b"critical"))), kernel_counts()
    assert np.array_equal(after(source, "crop", (0, 0), (19, 13)), source.image)
    assert (kernel_counts() - before)["Pillow decode"] == 1


def test_a_cut_png_is_an_error(rng):
    whole = source_of(random_png(rng, 2, 8))
    with pytest.raises(DecodeError, match="cut"):
        batch_of(Source(whole.data[:300], whole.image, Encoding.OTHER)).render(None)


def test_white_in_a_tiff_of_12_bits_is_white():
    samples = bytes([0xFF, 0xF8, 0x00, 0x00, 0x00, 0x10])  # 4095, 2048, 0 and 16.
    tags = {256: 4, 257: 1, 258: 12, 259: 1, 262: 1, 273: 8, 277: 1, 278: 1, 279: len(samples)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    tiff = b"II*\0" + struct.pack("<I", 14) + samples + struct.pack("<H", len(tags)) + entries + bytes(4)
    assert rgb_of(identify(io.BytesIO(tiff)))[0, :, 0].tolist() == [255, 128, 0, 1]


def round_trip(value, dtype):
    mask = encode_mask(value, dtype_of(dtype))
    address = np.array([np.frombuffer(mask.data, np.uint8).ctypes.data])
    batch = ImageBatch.of_masks(address, len(mask.data), (mask.height, mask.width), mask, dtype_of(dtype))
    return batch.render(None)[0].numpy()


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("uint8", 0, 1),
        ("uint8", 0, 255),
        ("int8", -128, 127),
        ("uint16", 0, 65535),
        ("int16", -1, 300),
        ("int32", -(2**31), 2**31 - 1),
        ("int64", -100, 70_000),
        ("int64", 0, 200),
    ],
)
def test_a_mask_keeps_its_numbers(rng, dtype, low, high):
    numbers = rng.integers(low, high + 1, (21, 34))
    numbers[0, :2] = low, high
    for value in (numbers, torch.from_numpy(numbers)[None], np.asfortranarray(numbers)):
        read = round_trip(value, dtype)
        assert read.dtype == dtype and np.array_equal(read, numbers)


@pytest.mark.parametrize(("colour_type", "bits"), [(0, 8), (0, 16), (3, 4), (3, 8)])
@pytest.mark.parametrize("options", [{}, {"interlaced": True}, {"surplus": bytes(40)}])
def test_a_mask_under_every_filter_equals_pillow(kernels, rng, colour_type, bits, options):
    file = random_png(rng, colour_type, bits, **options)
    assert encode_mask(file, dtype_of("int32")).data == file
    assert np.array_equal(round_trip(file, "int32"), PIL.Image.open(io.BytesIO(file)))


def shapes(rng, classes):
    image = PIL.Image.new("L", (500, 375))
    for number in range(12):
        PIL.ImageDraw.Draw(image).polygon(rng.integers(0, 500, 10).tolist(), number % classes)
    return image


@pytest.mark.parametrize("mode", ["1", "L", "P", "I;16", "LA", "RGB", "RGBA"])
def test_a_mask_from_a_file_or_an_image_is_about_as_small_as_its_png(rng, tmp_path, mode):
    grey = shapes(rng, 2 if mode == "1" else 4)
    image = grey.point(lambda number: 255 * number, "1") if mode == "1" else grey.convert(mode)
    if mode == "P":
        image.putpalette(rng.bytes(12))
    image.save(path := tmp_path / "mask.png")
    for value in (path, path.read_bytes(), image):
        assert np.array_equal(round_trip(value, "uint8"), grey)
        assert len(encode_mask(value, dtype_of("uint8")).data) <= 2 * path.stat().st_size


def test_a_mask_is_stored_upright(rng):
    numbers, exif = rng.integers(0, 9, (4, 7), np.uint8), PIL.Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(round_trip(encoded(numbers, "PNG", exif=exif), "uint8"), np.rot90(numbers, -1))


def test_what_is_no_mask_is_refused(rng):
    grey = noise(rng, 40, 40)[..., 0]
    for value, cause in [
        (encoded(noise(rng, 4, 4), "PNG"), "in colour"),
        (encoded(grey), "JPEG"),
        (np.full((2, 2), 256), "256, which do not fit uint8"),
        (np.full((2, 2), -1), "-1, which do not fit uint8"),
        (np.zeros((2, 2)), "got float64"),
        (np.zeros((2, 2, 3), np.uint8), r"shape \(H, W\)"),
        (np.zeros((0, 2), np.uint8), "from 1 to"),
        (7, "got int"),
    ]:
        with pytest.raises(SchemaError, match=cause):
            encode_mask(value, dtype_of("uint8"))
    with pytest.raises(DecodeError, match="cut"):
        encode_mask(encoded(grey, "PNG")[:-200], dtype_of("uint8"))
