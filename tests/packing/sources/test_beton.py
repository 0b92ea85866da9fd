"""The files in beton/ were written by FFCV 1.0.2; each .npz holds what FFCV's own Loader returned."""

import json
import lzma
import struct
from pathlib import Path

import numpy as np
import pytest
import torch

import tensoryard as ty
from tests.samples import psnr

FIXTURES = Path(__file__).parents[1] / "beton"


def beton(name, folder, edit=bytes):
    path = folder / f"{name}.beton"
    path.write_bytes(edit(bytearray(lzma.decompress((FIXTURES / f"{name}.beton.xz").read_bytes()))))
    return path


def packed(name, folder, **options):
    table = ty.pack(beton(name, folder), None, workers=0)
    return table, table.take(range(40), **options), np.load(FIXTURES / f"{name}.npz")


def patched(position, content):
    return lambda data: data[:position] + content + data[position + len(content) :]


@pytest.mark.parametrize("name", ["scalars", "ndarray", "multipage"])
def test_numbers_are_those_that_ffcv_reads(tmp_path, name):
    table, columns, expected = packed(name, tmp_path)
    assert list(table.schema) == list(expected) and len(table) == 40
    for field, values in expected.items():
        values = values[:, 0] if values.shape == (40, 1) else values
        np.testing.assert_array_equal(columns[field].numpy(), values, strict=True)


def test_bytes_and_json(tmp_path):
    _, columns, expected = packed("bytes", tmp_path)
    assert columns["b"] == [row[:size].tobytes() for row, size in zip(expected["b"], expected["b_size"])]
    _, columns, expected = packed("json", tmp_path)
    assert columns["j"] == [json.loads(text) for text in expected["j"]]


def test_raw_images_stay_raw(tmp_path):
    table, columns, expected = packed("rgb_raw", tmp_path)
    assert table.schema == {"image": ty.Image(size=(32, 48)), "label": ty.Array("int64")}
    assert np.array_equal(columns["image"].permute(0, 2, 3, 1), expected["image"])
    assert columns["label"].tolist() == expected["label"][:, 0].tolist()


def test_jpegs_stay_byte_for_byte(tmp_path):
    table, columns, expected = packed("rgb_jpg", tmp_path, decode=False)
    assert b"".join(columns["image"]) in (tmp_path / "rgb_jpg.beton").read_bytes()
    assert all(jpeg.endswith(b"\xff\xd9") for jpeg in columns["image"])
    assert psnr(table.take(range(40))["image"].permute(0, 2, 3, 1), torch.from_numpy(expected["image"])) > 35


def test_a_schema_chooses_and_narrows_fields(tmp_path):
    table = ty.pack(beton("rgb_jpg", tmp_path), None, {"label": ty.Array("int32")}, workers=0)
    assert table[39]["label"] == np.load(FIXTURES / "rgb_jpg.npz")["label"][39, 0]
    with pytest.raises(ty.SchemaError, match=r"rgb_jpg.beton: field 'x' is missing.*'image', 'label'"):
        ty.pack(tmp_path / "rgb_jpg.beton", None, {"x": ty.Text()}, workers=0)


@pytest.mark.parametrize(
    ("edit", "error", "cause"),
    [
        (lambda data: data[:-1], ty.CorruptError, "is cut"),
        (lambda data: data[:100], ty.CorruptError, "is cut"),
        (lambda data: b"", ty.CorruptError, "is empty"),
        (lambda data: b"<!DOCTYPE html>" * 9, ty.CorruptError, "not a .beton"),
        (patched(8, struct.pack("<Q", 1 << 60)), ty.CorruptError, "is cut"),
        (patched(16, bytes(8)), ty.CorruptError, "did not finish"),
        (patched(24, b"\xff"), ty.SchemaError, "field 'image'.*custom"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, edit, error, cause):
    with pytest.raises(error, match=f"rgb_jpg.beton: .*{cause}"):
        ty.pack(beton("rgb_jpg", tmp_path, edit), None)


def test_a_bad_sample_is_named_or_skipped(tmp_path):
    pointer_of_sample_3 = 24 + 2 * 1041 + 3 * 24 + 5
    path = beton("rgb_jpg", tmp_path, patched(pointer_of_sample_3, b"\xff" * 8))
    with pytest.raises(ty.CorruptError, match="^rgb_jpg.beton, sample 3: field 'image'"):
        ty.pack(path, None, workers=2)
    with pytest.warns(UserWarning, match="sample 3"):
        assert len(ty.pack(path, None, workers=0, on_error="skip")) == 39


@pytest.mark.parametrize("shape", [(1 << 63, 1 << 63), (0, 1 << 63)])
def test_an_absurd_shape_is_damage(tmp_path, shape):
    path = beton("ndarray", tmp_path, patched(24 + 17, struct.pack("<2Q", *shape)))
    with pytest.raises(ty.CorruptError, match="^ndarray.beton: .*shape"):
        ty.pack(path, None, workers=0)
