import io
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageDraw
import pytest
import torch

import tensoryard as ty
from tensoryard.table import reader_of
from tests.samples import encoded, picture, same, table_of


def segments(classes=21, seed=0, size=(150, 200)):
    rng, image = np.random.default_rng(seed), PIL.Image.new("I", size[::-1])
    for _ in range(8):
        corners = rng.integers(0, max(size), (5, 2)).ravel().tolist()
        PIL.ImageDraw.Draw(image).polygon(corners, int(rng.integers(classes)), outline=classes - 1)
    return np.asarray(image)


def palette_png(numbers):
    image, file = PIL.Image.fromarray(numbers.astype(np.uint8)), io.BytesIO()
    image.putpalette(np.random.default_rng(0).integers(0, 256, 3 * (numbers.max() + 1), np.uint8).tobytes())
    image.save(file, "PNG")
    return file.getvalue()


def test_every_form_keeps_its_numbers(tmp_path):
    numbers = segments(4)
    (tmp_path / "mask.png").write_bytes(palette := palette_png(numbers))
    files = [palette, encoded(numbers.astype(np.uint8), "PNG"), encoded(numbers.astype(np.uint16), "PNG")]
    values = [
        *files,
        tmp_path / "mask.png",
        PIL.Image.open(io.BytesIO(palette)),
        numbers,
        torch.tensor(numbers),
    ]
    table_of({"mask": ty.Mask()}, [values], tmp_path / "table")
    table, expected = ty.open(tmp_path / "table"), torch.tensor(numbers, dtype=torch.uint8)
    assert table.schema == {"mask": ty.Mask("uint8")}
    assert same(table[4]["mask"], expected)
    assert same(next(iter(ty.Loader(table, 7)))["mask"], [expected] * 7)
    assert table.take([0], decode=False)["mask"] == [palette]
    assert "<img" in table._repr_html_()


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16", "int32", "int64"])
def test_each_dtype_holds_its_whole_range(dtype):
    limits = np.iinfo("int32" if dtype == "int64" else dtype)
    numbers = np.array([[limits.min, 0, 1], [2, 100, limits.max]], dtype)
    assert same(table_of({"mask": ty.Mask(dtype)}, [[numbers]])[0]["mask"], torch.from_numpy(numbers))


@pytest.mark.parametrize("classes", [2, 4, 21, 1000])
@pytest.mark.parametrize("noise", [False, True])
def test_a_mask_takes_at_most_twice_its_png(classes, noise):
    numbers = np.random.default_rng(0).integers(classes, size=(150, 200)) if noise else segments(classes)
    png = palette_png(numbers) if classes <= 256 else encoded(numbers.astype(np.uint16), "PNG")
    for value in numbers, png:
        assert reader_of(table_of({"mask": ty.Mask("int16")}, [[value]])).summary().content_bytes <= 2 * len(
            png
        )


def test_what_is_no_mask_is_refused(tmp_path):
    (tmp_path / "cut.png").write_bytes(palette_png(segments())[:-200])
    for value, error, message in [
        (np.full((2, 2), 256), ty.SchemaError, "256.*uint8"),
        (np.zeros((2, 2)), ty.SchemaError, "integers"),
        (encoded(picture(), "PNG"), ty.SchemaError, "colour"),
        (encoded(picture()[..., 0]), ty.SchemaError, "JPEG"),
        (tmp_path / "cut.png", ty.DecodeError, "cut.png"),
    ]:
        with pytest.raises(error, match=f"field 'mask'.*{message}"):
            table_of({"mask": ty.Mask()}, [[value]])
    with pytest.raises(ty.SchemaError, match="float32"):
        ty.Mask("float32")


def test_stored_masks_open_for_ever():
    """Never write that folder again."""
    table = ty.open(Path(__file__).parent / "masks-v1")
    table.verify()
    assert table.schema == {"mask": ty.Mask("int32")}
    assert [record["mask"].tolist() for record in table] == [
        [[0, high], [1, 0]] for high in (1, 200, 60_000, -7)
    ]
