"""`show` with annotations that follow by their type, nulls, lists and native pixels."""

import sys

import numpy as np
import PIL.Image
import pytest
from click.testing import CliRunner

import tensoryard as ty
from tensoryard.cli import main
from tests.samples import images, table_of

GREY, YELLOW, CYAN = [100, 100, 100], [255, 255, 0], [0, 255, 255]
IMAGE = np.full((32, 32, 3), 100, np.uint8)
RECIPES = """
from tensoryard import transforms as T

flipped = [T.RandomHorizontalFlip(1)]
converted = {"image": [*flipped, T.ConvertBoundingBoxFormat("cxcywh", normalized=True)]}
views = {"pair": T.Views("image", flipped, count=2)}
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "recipes.py").write_text(RECIPES)


def shown(*options):
    """The number of tiles, and the first."""
    result = CliRunner().invoke(main, ["show", "t", "--size=32", *options])
    assert result.exit_code == 0 and not result.stderr, result.output
    return int(result.stdout.split()[1]), np.array(PIL.Image.open("contact-sheet.png"))[2:34, 2:34]


def test_boxes_keypoints_and_instances_are_drawn_and_follow():
    masks = np.zeros((2, 32, 32), np.bool_)
    masks[0, :4, :4] = masks[1, :4, 8:12] = True
    schema = {"image": ty.Image(), "a": ty.Boxes("xywh"), "b": ty.Keypoints([]), "c": ty.InstanceMasks()}
    points = [[[20, 10, 2]], [[20, 16, 0]]]
    table_of(schema, [[IMAGE], [[[2, 20, 8, 10], [14, 24, 4, 4]]], [points], [masks]], "t")
    _, tile = shown()
    assert tile[20, 2].tolist() == YELLOW == tile[29, 9].tolist() and tile[25, 5].tolist() == GREY
    assert tile[10, 20].tolist() == CYAN and tile[16, 20].tolist() == GREY
    assert len({tuple(tile[1, x]) for x in (1, 6, 9)}) == 3
    for recipe in ("flipped", "converted", "views"):
        assert (shown("--transforms", f"recipes.py:{recipe}")[1] == tile[:, ::-1]).all(), recipe


@pytest.mark.parametrize("options", [[], ["--augment"]])
def test_each_image_of_a_list_gets_a_tile_and_none_gets_none(options):
    schema = {"pages": ty.Optional(ty.ListOf(ty.Image())), "cover": ty.Optional(ty.Image())}
    table_of(schema, [[None, [], [IMAGE] * 3, None], [None, IMAGE, None, None]], "t")
    count, tile = shown("--count=2", *options)
    assert count == 3 and (tile == 100).all()
    assert shown("--field=cover", "--count=1", *options)[0] == 1


def test_deep_pixels_are_stretched_to_be_seen():
    images([np.tile(np.arange(1000, 1032, dtype=np.uint16), (32, 1))], "t", pixels="native")
    _, tile = shown()
    assert (tile[5, 0].tolist(), tile[5, 31].tolist()) == ([0, 0, 0], [255, 255, 255])
