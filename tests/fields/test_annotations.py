"""Boxes, keypoints and instance masks as they are written: their checks, and max_side."""

import numpy as np
import pytest
import torch

import tensoryard as ty
from tests.samples import encoded, picture, same, table_of

BOX = {"xyxy": [20, 8, 60, 32], "xywh": [20, 8, 40, 24], "cxcywh": [40, 20, 40, 24]}


def schema_of(**image_options):
    return {
        "image": ty.Image(**image_options),
        "boxes": ty.Boxes(labels="labels"),
        "labels": ty.Array("int64", [None]),
        "points": ty.Keypoints(flip_pairs=[(0, 1)]),
        "masks": ty.InstanceMasks(),
        "classes": ty.Mask(),
    }


def record_of(**changes):
    """One white object on an image that is 80 wide and 40 high."""
    inside = np.zeros((40, 80), np.bool_)
    inside[8:32, 20:60] = True
    return {
        "image": encoded(inside.astype(np.uint8) * 255, "PNG"),
        "boxes": [BOX["xyxy"]],
        "labels": [7],
        "points": [[[20, 8, 2], [60, 32, 1]]],
        "masks": inside[None],
        "classes": inside * 7,
    } | changes


def by_put(schema, record, path):
    with ty.TableWriter(None, schema) as writer:
        writer.put(record)
    return writer.close()


def by_batch(schema, record, path):
    return table_of(schema, {name: [value] for name, value in record.items()})


def by_ranks(schema, record, path):
    writer = ty.RankWriter(None, schema)
    writer.put(record, id=0)
    return writer.gather()


def by_pack(schema, record, path):
    return ty.pack([record], path, schema, workers=0)


def by_repack(schema, record, path):
    return ty.pack(by_put(schema_of(), record, None), path, schema, workers=0)


WRITERS = [by_put, by_batch, by_ranks, by_pack]


@pytest.mark.parametrize("write", [*WRITERS, by_repack])
def test_annotations_shrink_with_their_image(tmp_path, write):
    table = write(schema_of(max_side=20), record_of(), tmp_path / "t")
    record = table[0]
    inside = record["image"][0] > 127
    assert inside.shape == (10, 20) and inside[2:8, 5:15].all() and inside.sum() == 60
    assert record["boxes"].tolist() == [[5, 2, 15, 8]]
    assert record["points"].tolist() == [[[5, 2, 2], [15, 8, 1]]]
    assert same(record["masks"], inside[None]) and same(record["classes"], inside.byte() * 7)
    assert [table.sizes(name).tolist() for name in ("image", "masks", "classes")] == [[[10, 20]]] * 3


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("format", BOX)
def test_boxes_come_out_as_they_went_in(tmp_path, format, normalized):
    box = np.divide([BOX[format]], [80, 40, 80, 40] if normalized else 1)
    schema = {"image": ty.Image(max_side=40), "boxes": ty.Boxes(format, normalized)}
    table_of(schema, {"image": [picture(40, 80)], "boxes": [box]}, tmp_path / "t")
    table = ty.open(tmp_path / "t")
    assert table.schema == schema
    assert same(table[0]["boxes"], torch.tensor(box if normalized else box / 2).float())


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"boxes": [[20, 8, 90, 32]]}, "'boxes'.*outside its image"),
        ({"boxes": [[8, 20, 32, 60]]}, "'boxes'.*outside its image"),
        ({"boxes": [[50, 8, 10, 24]]}, "negative width.*format="),
        ({"boxes": [[0.1, 0.1, 0.5, 0.5]]}, "normalized=True"),
        ({"boxes": [[0, 0, np.nan, 9]]}, "not finite"),
        ({"labels": [7, 7]}, "'labels'.*2 rows.*1 boxes"),
        ({"points": []}, "'points'.*0 rows"),
        ({"points": [[[0.2, 0.3, 2], [0, 0, 0]]]}, "fractions"),
        ({"points": [[[200, 300, 2], [0, 0, 0]]]}, "outside its image"),
        ({"points": [[[20, 8, 2]]]}, "flip_pairs names point 1"),
        ({"points": [[[20, 8, -1], [0, 0, 0]]]}, "visibility"),
        ({"classes": np.ones((80, 40), np.uint8)}, r"'classes'.*\(80, 40\).*exif="),
        ({"masks": np.ones((2, 40, 80), np.uint8)}, "'masks'.*2 rows"),
        ({"masks": np.ones((1, 80, 40), np.uint8)}, r"\(1, 80, 40\).*\(40, 80\)"),
        ({"masks": np.full((1, 40, 80), 0.3)}, "only 0 and 1"),
    ],
)
def test_bad_annotations_name_their_record(tmp_path, write, changes, cause):
    with pytest.raises(ty.SchemaError, match=f"(record|row|item) 0.*{cause}"):
        write(schema_of(), record_of(**changes), tmp_path / "t")


def test_all_objects_have_as_many_keypoints():
    with pytest.raises(ty.SchemaError, match="row 3.*2 points, and earlier ones 1"):
        table_of({"x": ty.Keypoints()}, [[[], [[[5, 5, 2]]], [], [[[5, 5, 2]] * 2]]])


def test_pixels_are_refused_as_fractions():
    with pytest.raises(ty.SchemaError, match="not in fractions"):
        table_of({"boxes": ty.Boxes(normalized=True)}, {"boxes": [[BOX["xyxy"]]]})


def test_boxes_lie_on_the_upright_image():
    columns = {"image": [encoded(picture(40, 80), orientation=6)], "boxes": [[[0, 0, 40, 80]]]}
    table = table_of({"image": ty.Image(max_side=40), "boxes": ty.Boxes()}, columns)
    assert table[0]["boxes"].tolist() == [[0, 0, 20, 40]]
    with pytest.raises(ty.SchemaError, match="exif="):
        table_of({"image": ty.Image(exif=False), "boxes": ty.Boxes()}, columns)


def test_an_image_may_have_no_objects_or_no_annotations():
    schema = {name: ty.Optional(field) for name, field in schema_of(max_side=20).items()}
    empty = by_put(schema, record_of(boxes=[], labels=[], points=[], masks=[], classes=None), None)[0]
    assert [tuple(empty[name].shape) for name in ("boxes", "masks")] == [(0, 4), (0, 10, 20)]
    assert empty["classes"] is None
    assert by_put(schema, dict.fromkeys(schema), None)[0] == dict.fromkeys(schema)


def test_with_several_images_an_annotation_says_which():
    schema = {"left": ty.Image(max_side=40), "right": ty.Image()}
    columns = {"left": [picture(40, 80)], "right": [picture(40, 80)], "x": [[BOX["xyxy"]]]}
    for image, expected in [("left", [10, 4, 30, 16]), ("right", BOX["xyxy"])]:
        assert table_of(schema | {"x": ty.Boxes(image=image)}, columns)[0]["x"].tolist() == [expected]
    for field, cause in [
        (ty.Boxes(), "image='left'"),
        (ty.Mask(), "image='left'"),
        (ty.Keypoints(image="middle"), "the image fields are"),
        (ty.Boxes(image="left", labels="lables"), "no other field 'lables'"),
    ]:
        with pytest.raises(ty.SchemaError, match=cause):
            ty.TableWriter(None, schema | {"x": field})


def test_max_side_leaves_nothing_behind():
    for field, value, cause in [
        (ty.Array("float32", (None, 4)), [BOX["xyxy"]], "ty.Boxes"),
        (ty.Mask(), np.zeros((20, 40), np.uint8), "cannot follow"),
    ]:
        columns = {"image": [picture(40, 80)], "x": [value]}
        assert len(table_of({"image": ty.Image(max_side=80), "x": field}, columns)) == 1
        with pytest.raises(ty.SchemaError, match=cause):
            table_of({"image": ty.Image(max_side=20), "x": field}, columns)


def test_views_keep_the_links_between_fields():
    schema = schema_of() | {
        "boxes": ty.Boxes(labels="labels", image="image"),
        "classes": ty.Mask(image="image"),
    }
    table = by_put(schema, record_of(), None)
    view = table.rename({"image": "photo", "labels": "names"})
    assert view.schema["boxes"] == ty.Boxes(labels="names", image="photo")
    assert view.schema["classes"] == ty.Mask(image="photo")
    assert table.drop(["labels"]).schema["boxes"] == ty.Boxes(image="image")
    assert [table.lengths(name).tolist() for name in ("boxes", "points", "masks")] == [[1]] * 3
