"""What would leave an annotation astray is refused when the loader is made, and each way out works."""

import numpy as np
import pytest
import torch

import tensoryard as ty
from tensoryard import transforms as T
from tests.samples import picture, same, table_of
from tests.transforms.scenes import scene, written
from tests.transforms.support import load

FLIP, CROP, SANITIZE = T.RandomHorizontalFlip(1), T.RandomResizedCrop(16), T.SanitizeBoundingBoxes()
FIELDS = {
    "mask": ("mask", ty.Mask()),
    "boxes": ("boxes", ty.Boxes()),
    "instances": ("instances", ty.InstanceMasks()),
    "keypoints": ("keypoints", ty.Keypoints()),
    "labels": ("labels", ty.Array("int64", (None,))),
    "names": ("names", ty.Json()),
    "words": ("names", ty.ListOf(ty.Text())),
    "label": ("number", ty.Array("int64")),
    "twin": ("image", ty.Image()),
    "corners": ("boxes", ty.Array("float32", (None, 4))),
    "joints": ("keypoints", ty.Array("float32", (None, 3, 3))),
    "classes": ("mask", ty.Array("int64", (None, None))),
    "depth": ("mask", ty.Array("float32", (None, None))),
    "layers": ("instances", ty.Array("bool", (None, None, None))),
    "opencv": ("image", ty.Array("uint8", (None, None, 3))),
}
MIX = {"batch_transforms": [T.RandomChoice([T.MixUp(num_classes=9), T.CutMix(num_classes=9)])]}


def table_with(*names):
    schema = {"image": ty.Image()} | {name: FIELDS[name][1] for name in names}
    records = [scene(number, 2 + number) for number in range(3)]
    return written(schema, [record | {name: record[FIELDS[name][0]] for name in names} for record in records])


# The other fields, the transforms, the error, and the entries that mend it.
CASES = [
    (
        "corners",
        {"image": [FLIP]},
        "'corners'.*would stay behind.*BoxesOf",
        {"corners": [T.BoxesOf("image")]},
    ),
    ("corners", {"image": [T.Resize(8)]}, r"give it the entry \[\]", {"corners": []}),
    ("corners", {"image": [torch.fliplr]}, "would stay behind", {"image": [T.PixelsOnly(torch.clone)]}),
    (
        "corners",
        {"image": [FLIP], "corners": [T.Pad()]},
        "stay behind",
        {"corners": [T.BoxesOf("image"), T.Pad()]},
    ),
    (
        "corners",
        {"corners": [SANITIZE]},
        "right after T.BoxesOf",
        {"corners": [T.BoxesOf("image"), SANITIZE]},
    ),
    (
        "depth",
        {"image": [FLIP], "depth": [T.Pad()]},
        "stay behind",
        {"depth": [T.GeometryOf("image"), T.Pad()]},
    ),
    ("joints", {"image": [FLIP]}, "ty.Keypoints", {"joints": []}),
    ("classes", {"image": [FLIP]}, "height and width of 'image'", {"classes": [T.GeometryOf("image")]}),
    ("depth", {"image": [CROP]}, "height and width of 'image'", {"depth": []}),
    ("layers", {"image": [CROP]}, "height and width of 'image'", {"layers": [T.GeometryOf("image")]}),
    (
        "boxes labels",
        {"image": [CROP]},
        "'labels' has a row for each box",
        {"boxes": [T.BoxesOf("image", "labels")]},
    ),
    (
        "keypoints labels",
        {"image": [T.Mosaic(8)]},
        "'labels' has a row for each box or object",
        {"labels": []},
    ),
    ("boxes names", {"image": [CROP]}, "'names' has a row for each box", {"names": []}),
    ("boxes words", {"image": [CROP]}, "'words' has a row", {"boxes": [T.BoxesOf("image", "words")]}),
    (
        "corners labels names",
        {"image": [CROP], "corners": [T.BoxesOf("image", "names")], "labels": [T.Pad()]},
        "'labels' has a row for each box",
        {"corners": [T.BoxesOf("image", ["names", "labels"])]},
    ),
    ("mask", {"image": [torch.fliplr]}, "Python step fliplr.*PixelsOnly", {"image": [T.PixelsOnly(abs)]}),
    (
        "boxes",
        {"image": [T.RandomApply([abs])]},
        "PixelsOnly",
        {"image": [T.RandomApply([T.PixelsOnly(abs)])]},
    ),
    ("", {"image": [abs], "matrix": T.MatrixOf("image")}, "PixelsOnly", {"image": [T.PixelsOnly(abs)]}),
    (
        "twin",
        {"image": [CROP], "twin": [CROP]},
        "given to both.*GeometryOf",
        {"twin": [T.GeometryOf("image")]},
    ),
    (
        "twin",
        {"image": [T.RandomApply([T.Resize(8)])], "twin": [T.RandomApply([T.Resize(8, "bicubic")])]},
        "T.Views",
        {"twin": T.Views("twin", [T.RandomApply([T.Resize(8)])])},
    ),
    ("mask", {"image": [CROP], "mask": [CROP]}, "given to both", {"mask": [T.GeometryOf("image")]}),
    (
        "mask",
        {"image": [CROP], "mask": [T.Resize(8)]},
        "would not line up",
        {"mask": [T.GeometryOf("image"), T.Resize(8)]},
    ),
    (
        "mask",
        {"image": [T.Resize(20), T.CenterCrop(16)], "mask": [T.CenterCrop(16)]},
        "would not line up",
        {"mask": [T.Resize(20, "nearest"), T.CenterCrop(16)]},
    ),
    ("classes", {"classes": [T.Resize(8)]}, "blend the integers", {"classes": [T.Resize(8, "nearest")]}),
    (
        "classes",
        {"classes": [T.RandomApply([CROP])]},
        "blend the integers",
        {"classes": [T.Normalize(0, 1), CROP]},
    ),
    (
        "mask",
        {"mask": [T.GeometryOf("image", 0, "bilinear")]},
        "would blend",
        {"mask": [T.GeometryOf("image")]},
    ),
    (
        "opencv",
        {"opencv": [FLIP]},
        r"\(H, W, channels\).*ty.Image",
        {"opencv": [lambda x: x.movedim(-1, -3), FLIP]},
    ),
    ("opencv", {"opencv": [T.GeometryOf("image")]}, "ty.Image", {"opencv": []}),
    ("keypoints", {"keypoints": [FLIP]}, "give it to the image", {"keypoints": [], "image": [FLIP]}),
    ("", {"image": [T.RandomIoUCrop()]}, "needs.*boxes", {"image": [CROP]}),
    ("mask", {"image": [T.Pad(), FLIP]}, "Pad must come after", {"image": [FLIP, T.Pad()]}),
    (
        "",
        {"image": [T.Normalize(0, 1), T.Mosaic(8)]},
        "cannot come after",
        {"image": [T.Mosaic(8), T.Normalize(0, 1)]},
    ),
    ("", {"image": [T.Mosaic(8), T.Mosaic(8)]}, "only one Mosaic", {"image": [T.Mosaic(8)]}),
    (
        "layers",
        {"image": [T.Mosaic(8)], "layers": [T.GeometryOf("image")]},
        "ty.InstanceMasks",
        {"layers": []},
    ),
]


@pytest.mark.parametrize(("names", "transforms", "message", "mended"), CASES)
def test_a_misfit_is_refused_and_its_way_out_works(names, transforms, message, mended):
    table = table_with(*names.split())
    with pytest.raises(ValueError, match=message):
        ty.Loader(table, 3, transforms=transforms)
    assert len(load(table, transforms | mended)["image"]) == 3


@pytest.mark.parametrize("name", ["mask", "boxes", "keypoints", "instances", "corners"])
def test_mixing_beside_an_annotation_is_refused(name):
    table = table_with("label", name)
    with pytest.raises(ValueError, match=f"'{name}'.*fields="):
        ty.Loader(table, 2, transforms={"image": [CROP]}, **MIX)
    assert load(table, [CROP], fields=["image", "label"], **MIX)["label"].shape == (3, 9)


def test_mixing_is_refused_also_where_nothing_else_moves():
    for field in ty.Mask(), ty.Array("uint8", (48, 64)):
        schema = {"image": ty.Image(size=(48, 64)), "mask": field, "label": ty.Array("int64")}
        with pytest.raises(ValueError, match="'mask'"):
            ty.Loader(table_of(schema, [[picture()], [picture()[..., 0]], [1]]), 2, **MIX)


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("regions", ty.Array("float32", (1, 4)), [[4, 5, 30, 30]]),
        ("gt_boxes", ty.Array("int64", (4, 4)), [[4, 5, 30, 30]] * 4),
        ("bbox", ty.Array("float32", (4,)), [4, 5, 30, 30]),
        ("bboxes", ty.Json(), [[4, 5, 30, 30]]),
        ("Keypoints", ty.Array("float32", (3, 2)), [[4, 5]] * 3),
        ("objects", ty.Json(), {"bbox": [[4, 5, 30, 30]], "category": [1]}),
        ("objects", ty.Optional(ty.Json()), [{"name": "face", "landmarks": [[4, 5]]}]),
    ],
)
def test_boxes_and_keypoints_in_a_field_that_was_inferred_do_not_stay_behind(name, field, value):
    table = table_of({"image": ty.Image(), name: field}, [[picture()], [value]])
    with pytest.raises(ValueError, match=rf"'{name}'.*stay behind.*ty\.(Boxes|Keypoints).*the entry \[\]"):
        ty.Loader(table, 1, transforms={"image": [FLIP]})
    assert (
        len(load(table, {"image": [FLIP], name: []})[name])
        == len(load(table, [T.ColorJitter(0.1)])[name])
        == 1
    )


def test_columns_that_only_resemble_annotations_are_left_alone():
    schema = {"image": ty.Image(), "boxes": ty.Boxes(), "tokens": ty.Array("int64", (None,))}
    schema |= {"features": ty.Array("float32", (None, None)), "about": ty.Json()}
    columns = [[picture()] * 2, [[[1, 2, 8, 9]]] * 2, [[5], [5, 6]], [np.ones((3, 7))] * 2, [{"a": 1}] * 2]
    assert load(table_of(schema, columns), [FLIP])["tokens"][1].tolist() == [5, 6]


def test_what_only_a_batch_shows_names_the_cause():
    schema = {
        "image": ty.Image(),
        "boxes": ty.Array("float32", (None, 4)),
        "any": ty.Array("uint8", (None,) * 3),
    }
    table = table_of(schema, [[picture(100, 200)], [[[0.1, 0.1, 0.5, 0.5]]], [picture()]])
    with pytest.raises(ValueError, match=r"record 0.*normalized=True"):
        load(table, {"image": [FLIP], "boxes": [T.BoxesOf("image")]})
    with pytest.raises(ValueError, match=r"\(48, 64, 3\) looks like.*ty.Image"):
        load(table, {"any": [FLIP]})


@pytest.mark.parametrize("then", [[], [torch.clone]])
def test_instance_masks_of_unequal_counts_are_a_list_under_a_fixed_size(then):
    table = table_with("layers", "instances")
    transforms = {"image": [CROP], "layers": [T.GeometryOf("image"), *then]} | (
        {"instances": then} if then else {}
    )
    batch = load(table, transforms)
    assert [masks.shape for masks in batch["layers"]] == [(2, 16, 16), (3, 16, 16), (4, 16, 16)]
    assert same(batch["layers"], batch["instances"])
    alike = load(table.select([0]), transforms, 2)
    assert type(alike["layers"]) is type(alike["instances"]) is list
