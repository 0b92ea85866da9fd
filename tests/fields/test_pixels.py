"""What a plain Image refuses to lose, and what pixels="native" keeps."""

import io
import struct
import zlib

import numpy as np
import PIL.Image
import pytest
import tifffile
import torch

import tensoryard as ty
from tests.image.test_files import chunk
from tests.samples import chw, encoded, images, picture, same


def bands(count, dtype="uint8", high=200):
    return np.random.default_rng(count).integers(1, high, (count, 12, 16)).astype(dtype)


def png(pixels):
    """Pillow cannot write 16-bit colour."""
    channels, height, width = pixels.shape
    rows = b"".join(b"\0" + row.astype(f">u{pixels.itemsize}").tobytes() for row in pixels.transpose(1, 2, 0))
    header = struct.pack(">IIBBBBB", width, height, 8 * pixels.itemsize, (0, 4, 2, 6)[channels - 1], 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", header)
        + chunk(b"IDAT", zlib.compress(rows))
        + chunk(b"IEND", b"")
    )


def tiff(pixels, layout="contig", photometric="minisblack", **options):
    stored = pixels.transpose(1, 2, 0) if layout == "contig" else pixels
    tifffile.imwrite(file := io.BytesIO(), stored, planarconfig=layout, photometric=photometric, **options)
    return file.getvalue()


def frames(pixels, kind, **options):
    first, *others = map(PIL.Image.fromarray, pixels)
    first.save(file := io.BytesIO(), kind, save_all=True, append_images=others, **options)
    return file.getvalue()


DRAWING = np.concatenate([np.zeros((3, 12, 16), np.uint8), bands(1)])
# The pixels, and how they are saved.
LOSSY = {
    "14-bit grey": (bands(1, "uint16", 1 << 14), png),
    "14-bit colour": (bands(3, "uint16", 1 << 14), png),
    "depth under 256": (bands(1, "uint16"), png),
    "drawing in alpha": (DRAWING, png),
    "drawing in grey's alpha": (DRAWING[2:], png),
    "12-bit colour TIFF": (bands(3, "uint16", 4096), lambda p: tiff(p, photometric="rgb")),
    "near infrared as alpha": (bands(4), lambda p: tiff(p, photometric="rgb")),
    "near infrared as extra": (bands(4), lambda p: tiff(p, photometric="rgb", extrasamples=[0])),
    "deep colour planes": (bands(3, "uint16", 4096), lambda p: tiff(p, "separate", "rgb")),
    "2 bands": (bands(2), tiff),
    "3 grey planes": (bands(3), lambda p: tiff(p, "separate")),
    "13 bands": (bands(13, "uint16", 9000), lambda p: tiff(p, compression="zlib", predictor=True)),
    "13 tiled planes": (bands(13, "int16") - 99, lambda p: tiff(p, "separate", tile=(16, 16), byteorder=">")),
    "floats": (bands(2, "float32") / 7, lambda p: tiff(p, bigtiff=True)),
    "13 pages": (bands(13), lambda p: tiff(p, None)),
    "LZW pages": (bands(3, "uint16", 65535), lambda p: frames(p, "TIFF", compression="tiff_lzw")),
    "animation": (bands(2), lambda p: frames(p, "PNG")),
    "array": (bands(1, "uint16", 4096), lambda p: p[0]),
    "array of a drawing": (DRAWING, lambda p: p.transpose(1, 2, 0)),
    "tensor": (bands(5), torch.from_numpy),
    "PIL image": (bands(1, "uint16", 4096), lambda p: PIL.Image.fromarray(p[0])),
}


@pytest.mark.parametrize("case", LOSSY)
@pytest.mark.parametrize("options", [{}, {"max_side": 8}, {"encode": "jpeg"}])
def test_a_plain_image_refuses_what_rgb_would_lose(case, options):
    pixels, save = LOSSY[case]
    with pytest.raises(ty.SchemaError, match="record 0, field 'image'.*pixels="):
        ty.TableWriter(None, {"image": ty.Image(**options)}).put([save(pixels)])


@pytest.mark.parametrize("case", LOSSY)
def test_native_pixels_come_out_whole(tmp_path, case):
    pixels, save = LOSSY[case]
    table = images([save(pixels)], tmp_path / "t", pixels="native")
    assert same(ty.open(tmp_path / "t")[0]["image"], torch.from_numpy(pixels))
    assert table.sizes("image").tolist() == [[12, 16]]
    ty.export(table, tmp_path / "t.parquet")
    again = ty.pack(tmp_path / "t.parquet", tmp_path / "again", table.schema, workers=0)
    assert same(again[0]["image"], torch.from_numpy(pixels))


def test_a_dark_ppm_of_16_bits_is_refused():
    with pytest.raises(ty.SchemaError, match="pixels="):
        images([b"P6 1 1 65535 " + bytes([15, 255] * 3)])
    assert images([b"P6 1 1 4095 " + bytes([15, 255] * 3)])[0]["image"].unique().tolist() == [255]


def test_rgb8_takes_the_loss():
    def first(case):
        pixels, save = LOSSY[case]
        return pixels, images([save(pixels)], pixels="rgb8")[0]["image"].numpy()

    for case, expected in [
        ("14-bit colour", lambda p: p >> 8),
        ("13 bands", lambda p: p[:3] >> 8),
        ("deep colour planes", lambda p: p >> 8),
        ("3 grey planes", lambda p: p),
        ("13 pages", lambda p: p[:1].repeat(3, 0)),
        ("drawing in alpha", lambda p: p[:3]),
    ]:
        pixels, rgb = first(case)
        assert np.array_equal(rgb, expected(pixels)), case


def test_what_loses_no_content_needs_no_option():
    rgb = picture(12, 16).transpose(2, 0, 1)
    opaque = np.concatenate([rgb, np.full((1, 12, 16), 255, np.uint8)])
    with tifffile.TiffWriter(pyramid := io.BytesIO()) as writer:
        writer.write(rgb.transpose(1, 2, 0))
        writer.write(rgb.transpose(1, 2, 0)[::2, ::2], subfiletype=1)
    files = [
        png(np.concatenate([rgb, bands(1)])),
        png(rgb.astype("u2") * 257),
        tiff(opaque, photometric="rgb"),
    ]
    assert all(np.array_equal(record["image"], rgb) for record in images([*files, pyramid.getvalue()]))
    assert np.array_equal(images([pyramid.getvalue()], pixels="native")[0]["image"], rgb)
    assert not images([png(np.zeros((1, 4, 4), np.uint16))])[0]["image"].any()


@pytest.mark.parametrize(
    ("mode", "kind", "channels"),
    [
        ("L", "JPEG", 1),
        ("RGB", "JPEG", 3),
        ("CMYK", "JPEG", 4),
        ("RGBA", "WEBP", 4),
        ("P", "PNG", 3),
        ("1", "PNG", 1),
    ],
)
def test_ordinary_files_are_kept_with_their_channels(mode, kind, channels):
    image = PIL.Image.fromarray(np.dstack([picture(), picture(seed=1)[..., 0]])).convert(
        "RGB" if mode == "P" else mode
    )
    image.convert(mode).save(file := io.BytesIO(), kind)
    table = images([file.getvalue()], pixels="native")
    expected = PIL.Image.open(file).convert({"P": "RGB", "1": "L"}.get(mode, mode))
    assert table.take([0], decode=False)["image"] == [file.getvalue()]
    assert same(table[0]["image"], chw(np.atleast_3d(expected))) and len(table[0]["image"]) == channels


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_native_pixels_come_out_upright(kind):
    grey = bands(1, "uint16", 4096)[0]
    table = images([encoded(grey, kind, orientation=6)], pixels="native")
    assert np.array_equal(table[0]["image"][0], np.rot90(grey, -1)) and table.sizes("image").tolist() == [
        [16, 12]
    ]


def test_max_side_keeps_the_depth():
    ramp = np.broadcast_to(np.arange(16, dtype=np.uint16) * 100, (3, 12, 16))
    for image in images([png(ramp), tiff(ramp)], pixels="native", max_side=8).take([0, 1])["image"]:
        assert image.dtype == torch.uint16 and image.shape == (3, 6, 8)
        assert image[2, 3, 1:-1].tolist() == list(range(250, 1400, 200))


def test_a_size_is_inferred_only_for_images_that_stack(tmp_path):
    for name, counts, kind in [("alike", (2, 2), torch.Tensor), ("unlike", (2, 3), list)]:
        source = images([tiff(bands(count)) for count in counts], pixels="native")
        assert isinstance(ty.pack(source, tmp_path / name, workers=0).take([0, 1])["image"], kind)


def test_what_native_pixels_cannot_be_is_refused():
    with tifffile.TiffWriter(unlike := io.BytesIO()) as writer:
        writer.write(bands(1)[0])
        writer.write(bands(1)[0, :5])
    for value, cause in [
        (unlike.getvalue(), "pages differ"),
        (tiff(bands(2, "int32")), "int32"),
        (bands(5), r"an array \(H, W, C\)"),
        (torch.zeros(12, 16, 3), r"a tensor must be \(C, H, W\)"),
        (PIL.Image.open(io.BytesIO(png(bands(3, "uint16")))), "give the file"),
        (b"P6 1 1 65535 abcdef", "rescales"),
    ]:
        with pytest.raises(ty.SchemaError, match=cause):
            images([value], pixels="native")


@pytest.mark.parametrize("case", ["14-bit colour", "13 pages", "13 bands", "LZW pages"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_cut_file_never_gives_fewer_pixels(case):
    pixels, save = LOSSY[case]
    data = save(pixels)
    for length in range(20, len(data), 97):
        try:
            image = images([data[:length]], pixels="native")[0]["image"]
        except (ty.DecodeError, ty.SchemaError):
            continue
        assert np.array_equal(image, pixels), length  # Only padding was cut.


@pytest.mark.parametrize("size", [(1, 1 << 27), (1 << 27, 1)])
@pytest.mark.parametrize("field", [ty.Image(), ty.Image(pixels="native"), ty.Mask()])
def test_an_endless_side_is_a_bad_input(size, field):
    data = bytearray(png(bands(3)))
    data[16:24] = struct.pack(">II", *size)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(ty.SchemaError, match="record 0.*a side may have at most 1,000,000"):
        ty.TableWriter(None, {"x": field}).put([data])
