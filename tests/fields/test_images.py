import io
import struct
import zlib

import numpy as np
import PIL.Image
import PIL.ImageFile
import PIL.ImageOps
import pytest
import torch

import tensoryard as ty
from tests.samples import chw, encoded, images, picture, psnr, same
from tests.support import sample_data


def by_pillow(data):
    return chw(PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data))).convert("RGB"))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM"])
def test_files_are_kept_byte_for_byte(tmp_path, kind):
    data = encoded(picture(), kind)
    (tmp_path / "wrong.ending").write_bytes(data)
    table = images([data, tmp_path / "wrong.ending", str(tmp_path / "wrong.ending")])
    assert table.take([0, 1, 2], decode=False)["image"] == [data] * 3
    assert same(table[1]["image"], by_pillow(data))


@pytest.mark.parametrize("options", [{}, {"encode": "png"}, {"encode": "raw", "size": (48, 64)}])
def test_pixels_are_kept_losslessly(options):
    pixels = picture()
    with_alpha = np.dstack([pixels, pixels[:, :, 0]])
    table = images([pixels, PIL.Image.fromarray(pixels), chw(pixels).contiguous(), with_alpha], **options)
    assert all(same(record["image"], chw(pixels)) for record in table)


def test_grey_becomes_rgb_and_16_bits_are_scaled():
    grey = picture()[:, :, 0]
    deep = grey.astype(np.uint16) * 257
    table = images(
        [grey, torch.from_numpy(grey.copy())[None], deep, encoded(deep, "PNG"), encoded(deep, "PPM")]
    )
    assert all(same(record["image"], chw(np.dstack([grey] * 3))) for record in table)


def test_a_column_is_stacked_only_if_the_schema_fixes_the_size():
    values = [picture(seed=1), encoded(picture()), encoded(picture(), "PNG")]
    listed, stacked = (images(values, size=size).take([0, 1, 2])["image"] for size in (None, (48, 64)))
    assert stacked.shape == (3, 3, 48, 64) and stacked.is_contiguous(memory_format=torch.channels_last)
    assert same(listed, list(stacked))
    assert images(values, size=(48, 64)).take([])["image"].shape == (0, 3, 48, 64)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("kind", "options"),
    [("JPEG", {}), ("JPEG", {"progressive": True}), ("PNG", {}), ("WEBP", {}), ("TIFF", {})],
)
def test_every_orientation_comes_out_upright_on_every_path(orientation, kind, options):
    data = encoded(picture(120, 160), kind, orientation, **options)
    upright = by_pillow(data)
    assert same(images([data], size=upright.shape[1:])[0]["image"], upright)
    assert same(images([data], encode="raw")[0]["image"], upright)
    assert same(images([PIL.Image.open(io.BytesIO(data))])[0]["image"], upright)


def test_the_orientation_can_be_ignored():
    assert images([encoded(picture(), orientation=6)], exif=False)[0]["image"].shape == (3, 48, 64)


def test_max_side_shrinks_only_larger_images():
    small, large = encoded(picture(20, 30)), encoded(picture(100, 200))
    table = images([small, large, picture(200, 100)], max_side=50)
    assert table.take([0], decode=False)["image"] == [small]
    assert [tuple(record["image"].shape) for record in table] == [(3, 20, 30), (3, 25, 50), (3, 50, 25)]


def test_quality_trades_bytes_for_fidelity():
    low, high = (images([picture()], encode="jpeg", quality=quality) for quality in (10, 95))
    assert len(low.take([0], decode=False)["image"][0]) < len(high.take([0], decode=False)["image"][0])
    assert psnr(low[0]["image"], chw(picture())) < 30 < psnr(high[0]["image"], chw(picture()))


@pytest.mark.parametrize("lenient_pillow", [False, True])
@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"<html>404</html>",
        encoded(picture())[:-300],
        encoded(picture())[:100],
        encoded(picture(), "PNG")[:-300],
    ],
    ids=["empty", "foreign", "cut jpeg", "cut header", "cut png"],
)
def test_a_bad_file_is_refused_by_name(tmp_path, monkeypatch, data, lenient_pillow):
    monkeypatch.setattr(PIL.ImageFile, "LOAD_TRUNCATED_IMAGES", lenient_pillow)
    (tmp_path / "bad.jpg").write_bytes(data)
    with pytest.raises(ty.DecodeError, match="bad.jpg"):
        images([tmp_path / "bad.jpg"])


@pytest.mark.parametrize(
    "value", [picture() / 255, picture().transpose(2, 0, 1), np.zeros((0, 4, 3), np.uint8), 7, picture(9, 9)]
)
def test_a_wrong_value_is_refused(value):
    with pytest.raises(ty.SchemaError):
        images([value], size=(48, 64))


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_32_bit_pixels_are_refused(dtype):
    with pytest.raises(ty.SchemaError, match="32-bit"):
        images([encoded(np.ones((4, 4), dtype), "TIFF")])


def test_too_many_pixels_are_refused_from_the_header():
    data = bytearray(encoded(picture(), "PNG"))
    data[16:24] = struct.pack(">II", 60_000, 60_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(ty.SchemaError, match="60000 x 60000.*134,217,728"):
        images([data])


@pytest.mark.filterwarnings("error")
def test_a_hundred_megapixels_fit():
    table = images([encoded(np.full((10_000, 10_000), 200, np.uint8))])
    assert table[0]["image"][:, ::997, ::997].unique().tolist() == [200]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_odd_real_files_match_pillow():
    paths = sorted(sample_data("odd-images").iterdir())
    assert len(paths) > 20
    for path in paths:
        if path.name in ("truncated_jpeg.jpg", "monkey12.jpg"):
            with pytest.raises(ty.DecodeError, match=f"{path.name}.*(cut|12)"):
                images([path])
        elif (image := PIL.Image.open(path)).mode.startswith("I"):
            assert same(images([path])[0]["image"][0], torch.from_numpy((np.array(image) >> 8).astype("u1")))
        else:
            assert same(images([path])[0]["image"], by_pillow(path.read_bytes())), path.name
