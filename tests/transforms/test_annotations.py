"""Masks, boxes, keypoints and instance masks follow their image by their type."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensoryard as ty
from tensoryard import transforms as T
from tests.samples import picture, same, table_of
from tests.transforms.scenes import COLOURS, SCHEMA, scene, scenes, written
from tests.transforms.support import load

FLIP = T.RandomHorizontalFlip(1)
UPRIGHT = [
    T.RandomHorizontalFlip(),
    T.RandomVerticalFlip(),
    T.RandomResizedCrop((70, 90), scale=(0.4, 1)),
    T.RandomCrop(64, padding=6, pad_if_needed=True),
    T.CenterCrop((60, 80)),
    T.Resize(80),
    T.RandomShortestSize([64, 96], 120),
    T.ScaleJitter((90, 90), (0.9, 1.3)),
    T.RandomSizeCrop(48, 70),
    T.Letterbox(96, fill=0),
    T.RandomZoomOut(side_range=(1, 1.5)),
    T.RandomIoUCrop(min_scale=0.7),
    T.RandomApply([T.RandomIoUCrop(min_scale=0.7), T.SanitizeBoundingBoxes(6)], 0.7),
    T.RandomChoice([T.Resize((70, 100)), [T.RandomResize(70, 100), T.RandomHorizontalFlip()]]),
    T.PixelsOnly(torch.clone),
]
WARPS = [
    T.RandomRotation(180, expand=True),
    T.RandomAffine(20, (0.1, 0.1), (0.9, 1.2), 10, "bilinear"),
    T.RandomPerspective(0.3, 0.8),
]


@pytest.fixture(scope="module")
def table():
    return scenes()


def check_sample(sample, upright, drops=False):
    """Each annotation lies on the object of its label. Boxes are tight if nothing was turned."""
    image, mask, labels = sample["image"], sample["mask"], sample["labels"].tolist()
    assert sample["names"] == [f"colour {label}" for label in labels]
    assert len(sample["boxes"]) == len(sample["instances"]) == len(sample["keypoints"]) == len(labels)
    assert mask.shape == image.shape[1:] == sample["instances"].shape[1:]
    assert drops or set(mask.unique().tolist()) <= {0, *labels}
    for label, box, instance, points in zip(
        labels, *(sample[name] for name in ("boxes", "instances", "keypoints"))
    ):
        assert (mask[instance] == label).all()
        inner = -torch.nn.functional.max_pool2d(-instance[None].float(), 7, 1, 3)[0] > 0
        inner[[0, 1, -2, -1]] = inner[:, [0, 1, -2, -1]] = False
        assert ((image[:, inner].T - torch.tensor(COLOURS[label - 1]).int()).abs() <= 40).all()
        if instance.any():
            pixels = instance.nonzero().flip(1)
            tight = torch.cat([pixels.amin(0), pixels.amax(0) + 1])
            assert (box[:2] <= tight[:2] + 2.5).all() and (box[2:] >= tight[2:] - 2.5).all()
            assert not upright or (box - tight).abs().max() <= 2.5
        for x, y, _ in points[points[:, 2] > 0].long().tolist():
            assert instance[max(y - 2, 0) : y + 3, max(x - 2, 0) : x + 3].any()
        assert not points[points[:, 2] == 0].any()
        if points[:, 2].all():  # The left foot is on the nose's left, also in a mirror.
            assert torch.linalg.det(points[1:, :2] - points[0, :2]) < 0


def samples_of(batch):
    return [{name: column[row] for name, column in batch.items()} for row in range(len(batch["image"]))]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(UPRIGHT + WARPS), min_size=1, max_size=4), st.none() | st.integers(0, 2))
def test_every_annotation_is_found_on_its_object_after_any_chain(table, steps, mosaic_at):
    if mosaic_at is not None:
        steps = [*steps[:mosaic_at], T.Mosaic(90, p=0.8, fill=0), *steps[mosaic_at:]]
    batch = load(table, steps)
    for sample in samples_of(batch):
        check_sample(sample, not any(step in WARPS for step in steps), "IoU" in repr(steps))


def test_a_flip_moves_everything_without_being_told(table):
    stored, (sample,) = table[3], samples_of(load(table.select([3]), [FLIP]))
    width = stored["image"].shape[2]
    assert same(sample["mask"], stored["mask"].flip(1)) and same(
        sample["instances"], stored["instances"].flip(2)
    )
    assert same(
        sample["boxes"],
        torch.tensor([width, 0, width, 0]) + stored["boxes"][:, [2, 1, 0, 3]] * torch.tensor([-1, 1, -1, 1]),
    )
    swapped = stored["keypoints"][:, [0, 2, 1]]
    assert same(sample["keypoints"][..., 0], width - 1 - swapped[..., 0])
    assert same(sample["keypoints"][..., 1:], swapped[..., 1:])


def test_labels_may_be_lists_of_any_field():
    batch = load(scenes(names=ty.ListOf(ty.Text())), [T.Mosaic(60, fill=0), T.RandomCrop(70)], 2)
    for sample in samples_of(batch):
        check_sample(sample, upright=True)


def test_a_mosaic_joins_labels_also_if_their_boxes_are_not_loaded(table):
    batch = load(table, [T.Mosaic(60)], fields=["image", "mask", "instances", "labels", "names"])
    for sample in samples_of(batch):
        assert len(sample["names"]) == len(sample["labels"])
        for instance, label in zip(sample["instances"], sample["labels"], strict=True):
            assert (sample["mask"][instance] == label).all()


def test_an_iou_crop_looks_at_all_columns_of_boxes():
    schema, box = {"image": ty.Image(), "faces": ty.Boxes(), "bodies": ty.Boxes()}, [[5, 5, 30, 30]]
    steps = [T.RandomIoUCrop(sampler_options=[0.3])]
    first, second = (
        load(table_of(schema, [[picture()], *boxes]), steps, 9) for boxes in ([[box], [[]]], [[[]], [box]])
    )
    assert same(first["image"], second["image"]) and same(first["faces"], second["bodies"])
    assert all(image.shape != (3, 48, 64) for image in first["image"])


def test_annotations_follow_through_max_side():
    batch = load(scenes(image=ty.Image(max_side=60)), [FLIP, T.Resize(80)])
    assert sum(map(len, batch["boxes"])) == 10
    for sample in samples_of(batch):
        check_sample(sample, upright=True)


def test_an_empty_entry_stays_and_own_steps_come_after_following(table):
    transforms = {"image": [FLIP], "keypoints": [], "mask": [torch.Tensor.long], "boxes": [T.Pad(4, -1)]}
    batch, followed = load(table, transforms), load(table, [FLIP])
    assert same(batch["keypoints"], [record["keypoints"] for record in table])
    assert same(batch["mask"], [mask.long() for mask in followed["mask"]])
    assert same(batch["boxes"][1, :2], followed["boxes"][1]) and (batch["boxes"][1, 2:] == -1).all()


def test_nothing_is_added_where_nothing_moves(table):
    batch = load(table, [T.ColorJitter(0.2), T.Normalize(0, 1)])
    assert all(
        same(batch[name], [record[name] for record in table]) for name in ("boxes", "mask", "instances")
    )


def test_with_several_images_the_field_says_which():
    schema = {"image": ty.Image(), "other": ty.Image(), "mask": ty.Mask(image="other")}
    table = written(schema, [scene(0, 2) | {"other": scene(0, 2)["image"]}])
    assert same(load(table, {"image": [FLIP]})["mask"][0], table[0]["mask"])
    assert same(load(table, {"other": [FLIP]})["mask"][0], table[0]["mask"].flip(1))
    assert same(
        load(table, {"image": [FLIP], "other": [T.GeometryOf("image")]})["mask"][0], table[0]["mask"].flip(1)
    )
    unsaid = written(schema | {"mask": ty.Mask()}, [table[0]])
    with pytest.raises(ValueError, match="nothing says which image 'mask' belongs to.*image="):
        load(unsaid, {"image": [FLIP]})


@pytest.mark.parametrize("first", [T.RandomIoUCrop(0.6), T.Mosaic(70, fill=0)])
def test_annotations_follow_the_only_views_of_their_image(table, first):
    batch = load(table, {"crops": T.Views("image", [first, T.RandomResizedCrop(80, (0.5, 1))], count=3)})
    assert batch["mask"].shape == (5, 3, 80, 80) and batch.pop("number").shape == (5,)
    batch["image"] = batch.pop("crops")
    assert not same(batch["mask"][3, 0], batch["mask"][3, 1])
    for views in samples_of(batch):
        for sample in samples_of(views):
            check_sample(sample, upright=True, drops=True)


def test_among_several_views_each_annotation_is_told_which(table):
    views = {"weak": T.Views("image", [FLIP]), "strong": T.Views("image", [T.RandomCrop(30)])}
    with pytest.raises(ValueError, match=r"it may be \['weak', 'strong'\]"):
        load(table, views)
    annotations = {
        "boxes": [T.GeometryOf("weak")],
        "strong_boxes": T.Views("boxes", [T.BoxesOf("strong", labels="strong_labels")]),
        "labels": [],
        "strong_labels": T.Views("labels", []),
    }
    batch = load(table, views | annotations, 4, fields=["boxes", "labels"])
    counts = {name: list(map(len, batch[name])) for name in annotations}
    assert counts["boxes"] == counts["labels"] != counts["strong_boxes"] == counts["strong_labels"]


@pytest.mark.parametrize("form", ["xyxy", "xywh", "cxcywh"])
@pytest.mark.parametrize("normalized", [False, True])
def test_boxes_come_out_as_they_went_in_unless_converted(form, normalized):
    def as_form(left, top, right, bottom, width, height):
        size = [right - left, bottom - top]
        forms = {"xyxy": [left, top, right, bottom], "xywh": [left, top, *size]}
        box = forms.get(form, [(left + right) / 2, (top + bottom) / 2, *size])
        return torch.tensor([box]) / torch.tensor([width, height] * 2 if normalized else 1.0)

    steps, expected = [FLIP, T.CenterCrop((80, 100))], as_form(50, 0, 100, 40, 100, 80)
    tables = [
        table_of({"image": ty.Image(), "boxes": field}, [[picture(100, 200)], [boxes]])
        for field, boxes in [
            (ty.Boxes(form, normalized), as_form(20, 10, 100, 50, 200, 100)),
            (ty.Boxes(), [[20, 10, 100, 50]]),
        ]
    ]
    convert = T.ConvertBoundingBoxFormat(form.upper(), normalized=normalized)
    for batch in (
        load(tables[0], steps),
        load(tables[1], [convert, *steps]),
        load(tables[1], [*steps, T.Normalize(0, 1), convert]),
        load(tables[1], {"image": steps, "boxes": [convert]}),
    ):
        assert torch.allclose(batch["boxes"][0], expected, atol=1e-4)


def test_sanitizing_judges_boxes_at_its_place_in_the_chain():
    boxes = [[0, 0, 11, 40], [20, 20, 23, 23], [20, 10, 40, 30]]
    schema = {"image": ty.Image(), "boxes": ty.Boxes(labels="labels"), "labels": ty.Array("int64", (None,))}
    table, crop = table_of(schema, [[picture(40, 60)], [boxes], [[0, 1, 2]]]), T.CenterCrop(40)

    def left(*steps, **entries):
        return load(table, {"image": steps, **entries})["labels"][0].tolist()

    assert left(crop, T.SanitizeBoundingBoxes()) == [0, 1, 2]
    assert left(crop, T.SanitizeBoundingBoxes(2)) == left(crop, boxes=[T.SanitizeBoundingBoxes(2)]) == [1, 2]
    assert left(crop, T.Resize(80), T.SanitizeBoundingBoxes(2)) == [0, 1, 2]
    assert left(crop, T.SanitizeBoundingBoxes(2), T.Resize(80)) == [1, 2]
    assert left(T.SanitizeBoundingBoxes(min_area=10)) == [0, 2]
    assert left(crop, T.Resize(80), T.SanitizeBoundingBoxes(min_visibility=0.1)) == [1, 2]
    assert left(crop, T.SanitizeBoundingBoxes(min_visibility=0.09)) == [0, 1, 2]


def test_size_and_matrix_map_predictions_back(table):
    steps = [T.RandomHorizontalFlip(), T.Letterbox((96, 128))]
    batch = load(table, {"image": steps, "size": T.SizeOf("image"), "matrix": [T.MatrixOf("image")]})
    assert batch["size"].tolist() == [list(record["mask"].shape) for record in table]
    assert batch["image"].shape == (5, 3, 96, 128) and (batch["image"][..., 0] == 114).any()
    for record, boxes, matrix in zip(table, batch["boxes"], batch["matrix"]):
        corners = boxes.reshape(-1, 2, 2) @ matrix.inverse()[:2, :2].T + matrix.inverse()[:2, 2]
        assert torch.allclose(corners.sort(1).values.flatten(1), record["boxes"], atol=1e-3)


@pytest.mark.parametrize(
    "before", [[], [T.Normalize(0.5, 0.25)], [T.Normalize(0.5, 0.25), T.PixelsOnly(torch.clone)]]
)
def test_pad_gives_images_a_mask_of_their_pixels(table, before):
    batch = load(table, {"image": [FLIP, *before, T.Pad(mask="real")], "mask": [T.Pad(value=255)]})
    unpadded = load(table, [FLIP, *before])
    assert batch["real"].shape == batch["mask"].shape == batch["image"][:, 0].shape
    assert same(batch["real"], (batch["mask"] != 255).long()) and same(batch["boxes"], unpadded["boxes"])
    for image, real, expected in zip(batch["image"], batch["real"], unpadded["image"]):
        assert same(image[:, : expected.shape[1], : expected.shape[2]], expected)
        assert real.sum() == expected[0].numel() and not image[:, real == 0].any()


@pytest.mark.parametrize("before", [[], [FLIP], [T.PixelsOnly(torch.clone)]])
def test_masks_are_padded_with_their_image(table, before):
    batch = load(table, [*before, T.Pad()])
    assert batch["mask"].shape == batch["image"][:, 0].shape
    for sample in samples_of(batch):
        check_sample(sample, upright=True)
    filled = load(table, {"image": [*before, T.Pad(mask="real")], "mask": [T.GeometryOf("image", fill=255)]})
    assert same(filled["real"], (filled["mask"] != 255).long())


def test_steps_after_pad_see_the_padding(table):
    table = table.drop([name for name in SCHEMA if name != "image"])
    padded, later = (
        load(table, [T.Pad(value=51), *steps])["image"] for steps in ([], [FLIP, T.Normalize(0, 1)])
    )
    assert (padded == 51).any() and same(later, padded.flip(3) / 255)


def test_the_stored_size_is_known_whatever_python_does(table):
    batch = load(table, {"image": [lambda image: image[:, :9]], "size": T.SizeOf("image")}, fields=["image"])
    assert batch["size"].tolist() == table.sizes("image").tolist()


def test_a_mosaic_joins_four_records_around_a_point_in_the_middle_half():
    levels = [10 + 10 * number for number in range(10)]
    images = [np.full((20, 20, 3), level, np.uint8) for level in levels]
    table = table_of({"image": ty.Image(), "level": ty.Array("int64")}, [images, levels])
    batch = load(table, [T.Mosaic(40)], 20)
    assert batch["image"].shape == (200, 3, 80, 80)
    meetings = []
    for image, level in zip(batch["image"][:, 0], batch["level"]):
        rows, columns = (image != 114).nonzero().T
        x, y = (int(each.min()) + 40 if each.min() else int(each.max()) - 39 for each in (columns, rows))
        assert image[y - 1, x - 1] == level and set(
            image[y - 1 : y + 1, x - 1 : x + 1].flatten().tolist()
        ) <= set(levels)
        meetings += [x, y]
    assert (min(meetings), max(meetings)) == (20, 59)
    assert np.mean([len(image.unique()) for image in batch["image"]]) > 4
    assert same(
        load(table, [T.Mosaic(40, p=0)])["image"],
        load(table, [T.Resize(40), T.Letterbox(40), T.RandomCrop(80, 20, fill=114)])["image"],
    )


@pytest.mark.parametrize("first", [T.Mosaic(64), T.RandomZoomOut()])
def test_results_are_the_same_on_any_number_of_ranks(table, first):
    steps = [
        first,
        T.RandomPhotometricDistort(),
        T.RandomIoUCrop(),
        T.RandomPerspective(),
        T.Resize((32, 32)),
    ]

    def by_position(world_size, batch_size, **options):
        options |= {"indices": list(range(4)) * 3, "transforms": {"image": steps}, "world_size": world_size}
        loaders = [ty.Loader(table, batch_size, "random", rank=rank, **options) for rank in range(world_size)]
        samples = [sample for loader in loaders for batch in loader for sample in samples_of(batch)]
        return sorted(samples, key=lambda sample: sample["image"].numpy().tobytes())

    alone = by_position(1, 12, workers=0)
    assert len(alone) == 12 and same(alone, by_position(3, 2)) and same(alone, by_position(2, 1, processes=1))


def test_what_has_no_image_stays_and_what_has_no_boxes_keeps_its_rows():
    schema = SCHEMA | {name: ty.Optional(SCHEMA[name]) for name in ("image", "boxes")}
    table = written(schema, [scene(0, 2) | {"image": None}, scene(1, 4) | {"boxes": None}, scene(2, 4)])
    imageless, boxless, whole = samples_of(load(table, [FLIP, T.CenterCrop((60, 10))]))
    assert same(imageless, table[0])
    assert same(boxless["labels"], table[1]["labels"]) and boxless["instances"].shape == (4, 60, 10)
    assert len(whole["labels"]) < 4
    check_sample(whole, upright=True)


def test_optional_annotations_follow_where_they_are():
    schema = {
        name: field if name in ("image", "number") else ty.Optional(field) for name, field in SCHEMA.items()
    }
    absent = dict.fromkeys(set(schema) - {"image", "number"})
    table = written(
        schema, [scene(0, 2) | absent, scene(1, 4), scene(2, 3) | {"keypoints": None}, scene(3, 3)]
    )
    steps = [T.RandomIoUCrop(0.5), T.RandomHorizontalFlip()]
    samples = samples_of(load(table, steps, 3))
    for sample in samples[1::2]:
        check_sample(sample, upright=True, drops=True)
    assert all(sample[name] is None for sample in samples[::4] for name in absent)
    assert samples[2]["keypoints"] is None and len(samples[2]["boxes"]) == len(samples[2]["labels"])
    assert load(table.select([0]), steps)["boxes"] == [None]
