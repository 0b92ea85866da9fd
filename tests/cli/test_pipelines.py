"""`show` and `bench` with masks, boxes and the user's own pipeline."""

import json
import sys

import numpy as np
import PIL.Image
import pytest
from click.testing import CliRunner

import tensoryard as ty
from tensoryard.cli import main
from tests.samples import table_of

RECIPES = """
from tensoryard import transforms as T

flipped = [T.RandomHorizontalFlip(1), T.Normalize((0.4, 0.5, 0.6), 0.2)]
views = {"pair": T.Views("image", [T.RandomCrop(8), abs], count=2)}
number = 7
"""
GREY, YELLOW = [100, 100, 100], [255, 255, 0]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_recipes.py").write_text(RECIPES)
    mask = np.zeros((32, 32), np.uint8)
    mask[:8, :8] = 3
    boxes = ty.Array("float32", (None, 4))
    schema = {"image": ty.Image(), "mask": ty.Mask(), "boxes": boxes, "xywh": boxes}
    table_of(
        schema, [[np.full((32, 32, 3), 100, np.uint8)], [mask], [[[2, 20, 10, 30]]], [[[9, 9, 2, 2]]]], "t"
    )
    yield
    sys.modules.pop("my_recipes", None)


def run(*arguments, code=0):
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == code and not isinstance(result.exception, Exception), result.output
    return result


def tile(*options):
    run("show", "t", "--size=32", *options)
    return np.array(PIL.Image.open("contact-sheet.png"))[2:34, 2:34]


def test_masks_and_boxes_are_drawn_where_the_pipeline_puts_them():
    plain = tile()
    assert plain[4, 4].tolist() != GREY == plain[4, 12].tolist() == plain[25, 5].tolist()
    assert plain[20, 2].tolist() == YELLOW == plain[29, 9].tolist()
    for reference in ("my_recipes:flipped", "my_recipes.py:flipped"):
        assert (tile("--transforms", reference) == plain[:, ::-1]).all()


def test_boxes_in_another_form_are_left_out_with_a_warning_unless_asked_for():
    ty.pack(ty.open("t").drop(["boxes"]).rename({"xywh": "boxes"}), "other")
    assert "could not be drawn: record 0" in run("show", "other").stderr
    assert "(left, top, right, bottom)" in run("show", "t", "--boxes=xywh", code=1).stderr


def test_each_view_gets_a_tile_and_bench_times_each_step():
    shown = run("show", "t", "--transforms=my_recipes:views")
    assert "Wrote 2 images" in shown.stdout and "mask could not be drawn" in shown.stderr
    ty.pack(ty.open("t"), "plain", fields=["image"])
    facts = json.loads(run("bench", "plain", "--transforms=my_recipes:views", "--seconds=0", "--json").stdout)
    assert facts["samples"] == 1 and "pair, abs (Python)" in facts["step_seconds"]


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("my_recipes", "MODULE:NAME"),
        ("absent_recipes:a", "No module named"),
        ("my_recipes:other", "defines no 'other'"),
        ("my_recipes:number", "is no pipeline"),
    ],
)
def test_a_wrong_reference_is_one_line(reference, message):
    error = run("show", "t", "--transforms", reference, code=1).stderr
    assert message in error and error.count("\n") == 1


@pytest.mark.peers
def test_a_pipeline_of_timms_is_converted(tmp_path):
    pytest.importorskip("timm")
    (tmp_path / "theirs.py").write_text(
        "import timm\nevaluation = timm.data.create_transform(32, crop_pct=1)"
    )
    assert (tile("--transforms=theirs.py:evaluation") == tile()).all()
