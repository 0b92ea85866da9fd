import numpy as np
import pytest
import torch

import tensoryard as ty
from tensoryard import transforms as T
from tests.samples import encoded, picture, same, table_of
from tests.transforms.support import load

BOXES = [[4, 6, 24, 26], [40, 28, 60, 44]]
MOVES = {
    "segmentation": [T.RandomResize(30, 90), T.RandomHorizontalFlip(), T.RandomCrop(40, pad_if_needed=True)],
    "detection": [T.RandomChoice([T.RandomShortestSize([40, 60], 70), T.ScaleJitter((64, 64), (0.6, 2))])],
    "crop": [T.RandomVerticalFlip(), T.RandomApply([T.RandomResizedCrop(50, scale=(0.2, 1))])],
    "warp": [
        T.RandomAffine(30, (0.1, 0.1), shear=10, interpolation="bilinear"),
        T.RandomRotation(90, expand=True),
    ],
    "python between": [T.RandomCrop(44), T.PixelsOnly(torch.clone), T.RandomHorizontalFlip(), T.Resize(60)],
}


@pytest.fixture(scope="module")
def table():
    """A red and a green rectangle on blue, stored on its side."""
    mask = np.zeros((48, 64), np.uint8)
    for number, (left, top, right, bottom) in enumerate(BOXES, 1):
        mask[top:bottom, left:right] = number
    pixels = np.array([[0, 0, 255], [255, 0, 0], [0, 255, 0]], np.uint8)[mask]
    values = {
        "image": (ty.Image(), encoded(np.rot90(pixels), "PNG", orientation=6)),
        "twin": (ty.Image(), pixels),
        "mask": (ty.Mask(), mask),
        "array": (ty.Array("int64", (48, 64)), mask),
        "depth": (ty.Array("float32", (None, None)), pixels[:, :, 0]),
        "instances": (ty.Array("bool", (None, None, None)), np.stack([mask == 1, mask == 2])),
        "boxes": (ty.Array("float32", (None, 4)), BOXES),
        "classes": (ty.Array("int64", (None,)), [1, 2]),
        "names": (ty.Json(), ["red", "green"]),
    }
    return table_of({name: field for name, (field, _) in values.items()}, [[v] for _, v in values.values()])


@pytest.mark.parametrize("moves", MOVES)
def test_masks_images_and_boxes_stay_on_their_pixels(table, moves):
    transforms = {
        "image": MOVES[moves],
        **{name: [T.GeometryOf("image", fill=255)] for name in ("mask", "array")},
        **{name: [T.GeometryOf("image")] for name in ("twin", "depth", "instances")},
        "boxes": [T.BoxesOf("image", labels=["classes", "names", "instances"])],
    }
    batch = load(table, transforms, copies=12)
    assert len({image.numpy().tobytes() for image in batch["image"]}) > 3
    assert type(batch["mask"]) is type(batch["image"])
    for row, (image, mask) in enumerate(zip(batch["image"], batch["mask"])):
        assert same(batch["array"][row], mask.long()) and set(mask.unique().tolist()) <= {0, 1, 2, 255}
        for number, colour in {0: 2, 1: 0, 2: 1}.items():
            assert (mask[image[colour] == 255] != number).sum() <= 2
        assert (image[:, mask == 255] < 255).all()
        assert (batch["twin"][row].int() - image).abs().max() <= 2
        assert (batch["depth"][row] - image[0]).abs().mean() < 2

        classes = batch["classes"][row].tolist()
        assert batch["names"][row] == [["red", "green"][number - 1] for number in classes]
        assert {number for number in (1, 2) if (mask == number).any()} <= set(classes)
        assert len(batch["boxes"][row]) == len(batch["instances"][row]) == len(classes)
        for number, box, instance in zip(classes, batch["boxes"][row], batch["instances"][row]):
            assert same(instance, mask == number)
            if instance.any():
                points = instance.nonzero().flip(1)
                tight = torch.cat([points.amin(0), points.amax(0) + 1])
                assert (box[:2] <= tight[:2] + 1.5).all() and (box[2:] >= tight[2:] - 1.5).all()
                assert moves == "warp" or (box - tight).abs().max() <= 1.5


def test_a_box_with_no_area_left_goes_with_its_labels_before_they_are_padded(table):
    transforms = {
        "image": [T.CenterCrop((8, 20))],
        "classes": [T.Pad(3, value=-1)],
        "boxes": [T.BoxesOf("image", labels="classes")],
    }
    batch = load(table, transforms, fields=list(transforms))
    assert batch["boxes"][0].tolist() == [[0, 0, 2, 6]] and batch["classes"].tolist() == [[1, -1, -1]]
    batch = load(table, transforms | {"image": [T.CenterCrop(4)]}, fields=list(transforms))
    assert batch["boxes"][0].shape == (0, 4) and batch["classes"].tolist() == [[-1, -1, -1]]


def test_a_record_without_objects_is_no_error():
    schema = {
        "image": ty.Image(),
        "boxes": ty.Array("int32", (None, 4)),
        "masks": ty.Array("uint8", (None, 48, 64)),
    }
    table = table_of(schema, [[picture()] * 2, [[], BOXES], [[], np.ones((2, 48, 64))]])
    followers = {"boxes": [T.BoxesOf("image", ["masks"])], "masks": [T.GeometryOf("image")]}
    batch = load(table, {"image": [T.Resize(24)], **followers})
    assert same(batch["boxes"], [torch.zeros(0, 4), torch.tensor(BOXES) / 2])
    assert [masks.shape for masks in batch["masks"]] == [(0, 24, 32), (2, 24, 32)]


@pytest.mark.parametrize(
    ("boxes", "classes"),
    [
        ((ty.Array("int16", (2, 4)), BOXES), (ty.Array("bfloat16", (2,)), [1, 2])),
        ((ty.Array("float32", (None, None)), BOXES), (ty.Array("uint16", (None, 1)), [[1], [2]])),
        ((ty.Array("uint8", (4,)), BOXES[0]), (ty.Array("int64"), 1)),
        ((ty.Array("float32", (None,)), BOXES[0]), (ty.Array("int64", (None,)), [1])),
        ((ty.Json(), BOXES), (ty.Json(), [1, 2])),
    ],
)
def test_boxes_and_labels_may_be_stored_in_any_shape(boxes, classes):
    fields = {"image": (ty.Image(), picture()), "boxes": boxes, "classes": classes}
    table = table_of({name: field for name, (field, _) in fields.items()}, [[v] for _, v in fields.values()])
    batch = load(table, {"image": [T.CenterCrop((8, 20))], "boxes": [T.BoxesOf("image", ["classes"])]}, 3)
    assert same(batch["boxes"], [torch.tensor([[0.0, 0, 2, 6]])] * 3)
    assert [torch.as_tensor(labels).flatten().tolist() for labels in batch["classes"]] == [[1]] * 3


def test_views_follow_views(table):
    crops = T.Views("image", [T.RandomResizedCrop(16, interpolation="nearest")], count=3)
    batch = load(
        table,
        {"masks": T.Views("mask", [T.GeometryOf("crops")], count=3), "crops": crops},
        copies=4,
        fields=[],
    )
    assert same(batch["masks"] == 1, batch["crops"][:, :, 0] == 255) and (batch["masks"] == 1).any()


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        ({"mask": [T.GeometryOf("photo")]}, "names 'photo'"),
        ({"mask": [T.GeometryOf("image", fill=-1)]}, "cannot hold fill=-1"),
        ({"mask": [T.Resize(8), T.GeometryOf("image")]}, "cannot come after Resize"),
        ({"mask": [T.GeometryOf("classes")]}, "nothing to follow"),
        ({"mask": [T.GeometryOf("twin")], "twin": [T.GeometryOf("mask")]}, "in a circle"),
        (
            {"b": T.Views("mask", [T.GeometryOf("a")]), "a": T.Views("image", [], count=2)},
            "Views of one count",
        ),
        (
            {"mask": [T.GeometryOf("image")], "image": [T.PixelsOnly(lambda image: image[:, 1:])]},
            "changed the size of record 0",
        ),
        (
            {"mask": [T.GeometryOf("image")], "image": [T.RandomApply([T.Resize(8), T.PixelsOnly(abs)])]},
            "both geometry",
        ),
        ({"boxes": [T.BoxesOf("image", ["kinds"])]}, "names 'kinds'"),
        ({"boxes": [T.BoxesOf("image", ["depth"])]}, "record 0 has 2 rows in 'boxes'"),
        ({"boxes": [lambda boxes: boxes.flip(1), T.BoxesOf("image")]}, "record 0.*not .left, top, width"),
        ({"boxes": [T.GeometryOf("image")]}, "for boxes, use BoxesOf"),
        ({"mask": [T.GeometryOf("image"), T.Normalize(0, 1)]}, "class numbers"),
        ({"mask": [T.GeometryOf("image")], "a": T.Views("image", [])}, "its views instead, such as 'a'"),
        ({"a": [T.Views("image", [])]}, "not a step in a list"),
        ({"mask": T.Views("image", [])}, "would replace the field"),
        ({"depth": [T.BoxesOf("image")]}, "record 0.*rows of four"),
    ],
)
def test_what_cannot_be_followed_is_refused(table, transforms, message):
    with pytest.raises(ValueError, match=message):
        load(
            table,
            {"boxes": [], "depth": [], "array": [], "instances": [], "names": [], "classes": []} | transforms,
        )


def test_a_mask_of_another_size_names_the_record_and_boxes_refuse_shrunk_images():
    schema = {"image": ty.Image(max_side=64), "boxes": ty.Array("float32", (None, 4))}
    masks = table_of({"mask": ty.Mask()}, [[np.zeros((48, 64), int), np.zeros((64, 48), int)]])
    table = table_of(schema, [[picture()] * 2, [BOXES] * 2]).with_columns(masks)
    with pytest.raises(ValueError, match="record 1: 'mask' is 48 x 64 pixels, but 'image' is 64 x 48"):
        load(table, {"mask": [T.GeometryOf("image")]})
    with pytest.raises(ValueError, match="without max_side"):
        load(table, {"boxes": [T.BoxesOf("image")]})


def test_sparse_depth_can_follow_by_nearest_neighbour():
    depth = np.where(np.random.default_rng(0).random((48, 64)) < 0.1, 10, 0)
    table = table_of(
        {"image": ty.Image(), "depth": ty.Array("float32", (None, None))}, [[picture()], [depth]]
    )
    steps = [T.Resize(20), T.RandomRotation(20, "bilinear")]
    batch = load(table, {"image": steps, "depth": [T.GeometryOf("image", interpolation="nearest")]})
    assert batch["depth"][0].unique().tolist() == [0, 10]


@pytest.mark.parametrize(("leader", "side", "follower"), [("small", 8, "large"), ("large", 32, "small")])
@pytest.mark.parametrize("between", [[], [T.PixelsOnly(torch.clone)]])
def test_a_pair_of_which_one_is_four_times_as_large_keeps_its_exact_pixels(leader, side, follower, between):
    small = [np.random.default_rng(row).integers(0, 256, (13 + row, 17, 3), np.uint8) for row in range(3)]
    large = [pixels.repeat(4, 0).repeat(4, 1) for pixels in small]
    table = table_of({"small": ty.Image(), "large": ty.Image()}, [small, large])
    steps = [T.RandomHorizontalFlip(), *between, T.RandomCrop(side), T.RandomVerticalFlip()]
    batch = load(table, {leader: steps, follower: [T.GeometryOf(leader)]}, 5)
    assert same(batch["large"], batch["small"].repeat_interleave(4, 2).repeat_interleave(4, 3))
    assert len(batch["small"].unique(dim=0)) > 10
    with pytest.raises(ValueError, match="record 0.*sizes that 4 divides"):
        load(table, {"large": [T.RandomCrop(30)], "small": [T.GeometryOf("large")]})
