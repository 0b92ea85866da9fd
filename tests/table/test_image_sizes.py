"""An image size that `pack` only inferred refuses nothing. One that the user set is a promise."""

import itertools

import pytest
import torch

import tensoryard as ty
from tests.samples import images, picture, same

INFERRED = ty.Image().with_inferred_size((4, 8))


def write(path, field, height, mode="append"):
    with ty.TableWriter(path, {"image": field}, mode) as writer:
        writer.put([picture(height, 8)])
        assert writer.get(-1)["image"].shape[1] == height
    return ty.open(path)


@pytest.mark.parametrize("field", [INFERRED, ty.Image(), ty.Image(encode="raw")])
def test_an_inferred_size_lasts_until_an_image_differs(tmp_path, field):
    write(tmp_path, INFERRED, 4, "create")
    assert write(tmp_path, field, 4).take([0, 1])["image"].shape == (2, 3, 4, 8)
    table = write(tmp_path, field, 6)
    assert table.schema["image"].size is None
    assert [image.shape[1] for image in table.take([0, 1, 2])["image"]] == [4, 4, 6]
    assert len(write(tmp_path, field, 4)) == 4


def test_a_schema_taken_from_a_packed_table_binds_no_new_one(tmp_path):
    assert write(tmp_path, INFERRED, 6, "create").schema == {"image": ty.Image()}


@pytest.mark.parametrize("field", [INFERRED, ty.Image(), ty.Image(size=(4, 8))])
def test_a_size_that_was_set_is_kept(tmp_path, field):
    write(tmp_path, ty.Image(size=(4, 8)), 4, "create")
    with pytest.raises(ValueError, match=r"\(4, 8\)"):
        write(tmp_path, field, 6)
    assert len(ty.open(tmp_path)) == 1


def test_any_two_image_fields_can_be_concatenated():
    kinds = itertools.product([4, 6], [True, False], [None, "raw"])
    tables = [images([picture(h, 8)], size=(h, 8) if sized else None, encode=e) for h, sized, e in kinds]
    for one, other in itertools.product(tables, repeat=2):
        both, expected = ty.concat([one, other]), [one[0]["image"], other[0]["image"]]
        stacked = (
            one.schema["image"].size is not None and one.schema["image"].size == other.schema["image"].size
        )
        assert same(both.take([0, 1])["image"], torch.stack(expected) if stacked else expected)
        assert same([record["image"] for record in both], expected)
