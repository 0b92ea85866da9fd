"""The usual recipes run no Python for each sample, and `stats` names every step that does."""

from types import SimpleNamespace

import numpy as np
import pytest

import tensoryard as ty
from tensoryard import transforms as T
from tests.samples import encoded, picture, table_of
from tests.transforms.scenes import scenes
from tests.transforms.support import lines_for_each_sample

FLIP, NORMALIZE = T.RandomHorizontalFlip(), T.Normalize(0.45, 0.25)
BICUBIC = T.RandomResizedCrop(16, interpolation="bicubic")
JITTER = T.RandomApply([T.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8)
COLOURS = [FLIP, JITTER, T.RandomGrayscale(0.2), T.RandomApply([T.GaussianBlur(9)])]
BOXES = {"boxes": [T.BoxesOf("image", labels=["classes"])]}
MIXING = {"batch_transforms": [T.RandomChoice([T.MixUp(num_classes=4), T.CutMix(num_classes=4)])]}
REPEATS = {"order": "random", "repeats": 3, **MIXING}
ONE_OF_THREE = T.RandomChoice([T.RandomGrayscale(1), T.RandomSolarize(128, 1), T.GaussianBlur(5)])
EITHER_FILTER = T.RandomResizedCrop(16, interpolation=["bilinear", "bicubic"])

RECIPES = {
    "MAE": ({"image": [BICUBIC, FLIP, NORMALIZE]}, {}),
    "DeiT": (
        {"image": [EITHER_FILTER, FLIP, T.RandAugment(), NORMALIZE, T.RandomErasing(value="random")]},
        REPEATS,
    ),
    "evaluation": ({"image": [T.Resize(18, interpolation="bicubic"), T.CenterCrop(16), NORMALIZE]}, {}),
    "DeiT-III": ({"image": [BICUBIC, FLIP, ONE_OF_THREE, T.ColorJitter(0.3, 0.3, 0.3), NORMALIZE]}, REPEATS),
    "torchvision": (
        {"image": [BICUBIC, FLIP, T.TrivialAugmentWide(), NORMALIZE, T.RandomErasing(0.1)]},
        REPEATS,
    ),
    "SimCLR": ({"views": T.Views("image", [BICUBIC, *COLOURS, NORMALIZE], count=2)}, {}),
    "DINO": (
        {
            "first": T.Views("image", [BICUBIC, *COLOURS, NORMALIZE]),
            "second": T.Views("image", [BICUBIC, *COLOURS, T.RandomSolarize(128, 0.2), NORMALIZE]),
            "local": T.Views("image", [T.RandomResizedCrop(8), *COLOURS, NORMALIZE], count=8),
        },
        {},
    ),
    "segmentation": (
        {
            "image": [T.RandomResize(12, 48), FLIP, T.RandomCrop(24, pad_if_needed=True), NORMALIZE],
            "mask": [T.GeometryOf("image", fill=255)],
        },
        {},
    ),
    "detection": ({"image": [T.RandomShortestSize([20, 30], 40), FLIP, NORMALIZE], **BOXES}, {}),
    "detection with scale jitter": (
        {"image": [T.ScaleJitter((32, 32)), T.RandomCrop(32, pad_if_needed=True), FLIP, NORMALIZE], **BOXES},
        {},
    ),
}


@pytest.fixture(scope="module")
def table():
    pictures = [picture(24 + row, 32) for row in range(4)]
    columns = {
        "image": (ty.Image(), [encoded(pixels, kind) for pixels, kind in zip(pictures, ["JPEG", "PNG"] * 2)]),
        "label": (ty.Array("int64"), list(range(4))),
        "mask": (ty.Mask(), [pixels[:, :, 0] for pixels in pictures]),
        "depth": (ty.Array("float32", (None, None)), [pixels[:, :, 0] for pixels in pictures]),
        "grey": (ty.Array("uint8", (8, 8)), [pixels[:8, :8, 0] for pixels in pictures]),
        "boxes": (ty.Array("float32", (None, 4)), [np.tile([2, 3, 9, 12], (row, 1)) for row in range(4)]),
        "classes": (ty.Array("int64", (None,)), [np.arange(row) for row in range(4)]),
        "names": (ty.Json(), [["cat"] * row for row in range(4)]),
    }
    return table_of({name: field for name, (field, _) in columns.items()}, [v for _, v in columns.values()])


def steps_in_python(table, transforms, **options):
    loader = ty.Loader(table, 4, transforms=transforms, workers=0, processes=0, **options)
    list(loader)
    return {
        (step["column"], step["name"]): step["seconds"]
        for step in loader.stats()["steps"]
        if not step["native"]
    }


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_runs_no_python_for_each_sample(table, recipe):
    transforms, options = RECIPES[recipe]
    fields = [name for name in table.schema if name in ("image", "label", *transforms)]
    options = {"fields": fields + ["classes"] * ("boxes" in fields), **options}
    assert lines_for_each_sample(table, transforms, **options) < 0.5
    assert not steps_in_python(table, transforms, **options)


SSD = [T.RandomPhotometricDistort(), T.RandomZoomOut(), T.RandomIoUCrop(), FLIP, T.SanitizeBoundingBoxes()]
SCALES = T.RandomShortestSize(range(24, 41, 4), 66)
AS_SHARES = T.ConvertBoundingBoxFormat("cxcywh", normalized=True)
DETECTORS = {
    "SSD": [*SSD, T.Normalize(0, 1)],
    "RT-DETR": [*SSD[:2], T.RandomApply(SSD[2], 0.8), *SSD[3:], T.Resize((32, 32)), NORMALIZE, AS_SHARES],
    "DETR": [
        FLIP,
        T.RandomChoice([SCALES, [T.RandomShortestSize([20, 25, 30]), T.RandomSizeCrop(19, 30), SCALES]]),
        NORMALIZE,
        AS_SHARES,
        T.Pad(mask="pixel_mask"),
    ],
    "YOLO": [
        T.Mosaic(32),
        T.RandomAffine(0, (0.05, 0.05), (0.5, 1.5), interpolation="bilinear", fill=114),
        T.CenterCrop(32),
        T.SanitizeBoundingBoxes(2, min_visibility=0.1),
        T.RandomHSV(0.015, 0.7, 0.4),
        FLIP,
        T.Normalize(0, 1),
    ],
    "YOLO's evaluation": [T.Letterbox(32), T.Normalize(0, 1)],
}


@pytest.mark.parametrize("recipe", DETECTORS)
def test_a_detectors_recipe_runs_no_python_for_each_sample(recipe):
    table, transforms = scenes().drop(["names"]), {"image": DETECTORS[recipe], "matrix": T.MatrixOf("image")}
    assert lines_for_each_sample(table, transforms) < 0.5
    assert not steps_in_python(table, transforms)


@pytest.mark.parametrize(
    ("transforms", "slow"),
    [
        ({"image": [NORMALIZE, FLIP]}, ["RandomHorizontalFlip"]),
        ({"image": [NORMALIZE, T.Cutout(2), BICUBIC, T.Cutout(2)]}, ["RandomResizedCrop", "Cutout"]),
        ({"image": [T.RandomChoice([[BICUBIC, NORMALIZE], NORMALIZE])]}, ["RandomChoice"]),
        ({"image": [BICUBIC], "depth": [T.GeometryOf("image")]}, ["GeometryOf"]),
        ({"image": [BICUBIC], "boxes": [T.BoxesOf("image", ["names"])], "names": []}, ["BoxesOf"]),
        ({"depth": [FLIP]}, ["RandomHorizontalFlip"]),
        ({"depth": [NORMALIZE]}, ["Normalize"]),
        ({"grey": [NORMALIZE]}, []),
        ({"image": [BICUBIC, NORMALIZE, T.Cutout(2), T.RandomErasing()]}, []),
    ],
)
def test_stats_name_the_steps_that_work_sample_by_sample(table, transforms, slow):
    found = steps_in_python(table, transforms, fields=list(transforms))
    assert [name for _, name in found] == slow and all(found.values())
    lines = lines_for_each_sample(table, transforms, 3 if slow else 30, fields=list(transforms))
    assert lines > 0.9 if slow else lines < 0.5


def test_the_time_in_python_is_not_counted_as_decoding(table, monkeypatch):
    clock = []  # It only advances in the Python step.

    def tick(image):
        clock.append(1)
        return image

    monkeypatch.setattr("tensoryard.transforms._stopwatch.time", SimpleNamespace(perf_counter=clock.__len__))
    assert steps_in_python(table, {"image": [FLIP, tick, FLIP]}, fields=["image"]) == {("image", "tick"): 4}
