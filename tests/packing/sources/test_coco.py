"""Datasets in COCO's layout."""

import json

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import tensoryard as ty
from tensoryard.cli import main
from tensoryard.packing.sources._coco_masks import mask_of
from tensoryard.sources import Coco
from tests.samples import encoded, picture, same

POINTS = ["nose", "left_eye", "right_eye"]


def dataset():
    return {
        "info": {},
        "images": [
            {"id": 42, "file_name": "a.jpg", "height": 40, "width": 80},
            {"id": 7, "file_name": "b.jpg", "height": 48, "width": 64},
        ],
        "annotations": [
            {
                "id": 1,
                "image_id": 42,
                "category_id": 1,
                "bbox": [20, 8, 40, 24],
                "segmentation": [[20, 8, 60, 8, 60, 32, 20, 32]],
                "keypoints": [40, 20, 2, 44, 12, 1, 0, 0, 0],
            },
            {
                "id": 2,
                "image_id": 42,
                "category_id": 3,
                "bbox": [4, 0, 4, 40],
                "iscrowd": 1,
                "segmentation": {"size": [40, 80], "counts": [160, 160, 2880]},
            },
        ],
        "categories": [{"id": 1, "name": "person", "keypoints": POINTS}, {"id": 3, "name": "car"}],
    }


@pytest.fixture
def save(tmp_path):
    """Writes a JSON file beside a folder of images, as COCO is laid out."""
    (tmp_path / "val").mkdir()
    (tmp_path / "annotations").mkdir()
    (tmp_path / "val/a.jpg").write_bytes(encoded(picture(40, 80), orientation=6))
    (tmp_path / "val/b.jpg").write_bytes(encoded(picture()))

    def write(content, encoding="utf-8"):
        (path := tmp_path / "annotations/instances_val.json").write_text(json.dumps(content), encoding)
        return path

    return write


@pytest.mark.filterwarnings("error")
def test_every_image_becomes_a_record_with_its_objects(tmp_path, save):
    table = ty.pack(Coco(save(dataset()), tmp_path / "val"), tmp_path / "t")
    assert list(table.schema) == ["image", "boxes", "labels", "masks", "keypoints", "iscrowd", "image_id"]
    assert table.metadata["classes"] == ["", "person", "", "car"]
    assert table.schema["boxes"].labels == ("labels", "iscrowd")
    assert table.schema["keypoints"].flip_pairs == ((1, 2),)
    first, empty = table
    assert first["image"].shape == (3, 40, 80) and first["image_id"] == 42
    assert (first["boxes"].tolist(), first["labels"].tolist()) == ([[20, 8, 60, 32]], [1])
    assert first["masks"][0, 8:32, 20:60].all() and first["masks"].sum() == 24 * 40
    assert first["keypoints"].tolist() == [[[40, 20, 2], [44, 12, 1], [0, 0, 0]]]
    shapes = [tuple(empty[name].shape) for name in ("boxes", "labels", "masks", "keypoints")]
    assert shapes == [(0, 4), (0,), (0, 48, 64), (0, 3, 3)]


def test_crowds_are_kept_on_request(tmp_path, save):
    first = ty.pack(Coco(save(dataset()), crowds=True), tmp_path / "t", workers=0)[0]
    assert (first["labels"].tolist(), first["iscrowd"].tolist()) == ([1, 3], [0, 1])
    assert first["masks"][1, :, 4:8].all() and first["masks"][1].sum() == 160
    assert not first["keypoints"][1].any()


def test_the_command_finds_the_images_and_shrinks_the_annotations(tmp_path, save):
    path = save(dataset(), "utf-8-sig")
    result = CliRunner().invoke(main, ["pack", str(path), str(tmp_path / "t"), "--max-side", "20"])
    assert result.exit_code == 0, result.output
    first = ty.open(tmp_path / "t")[0]
    assert first["image"].shape == (3, 10, 20) and first["boxes"].tolist() == [[5, 2, 15, 8]]
    assert first["masks"][0, 2:8, 5:15].all() and first["masks"].sum() == 60


def test_fields_and_a_schema_choose_what_is_stored(tmp_path, save):
    source = Coco(save(dataset()))
    table = ty.pack(source, tmp_path / "a", fields=["image", "boxes", "labels"], workers=0)
    assert table.schema["boxes"] == ty.Boxes(labels="labels")
    schema = {"image": ty.Image(exif=False), "boxes": ty.Boxes("cxcywh", normalized=True)}
    boxes = ty.pack(source, tmp_path / "b", schema, workers=0)[0]["boxes"]
    torch.testing.assert_close(boxes, torch.tensor([[0.5, 0.5, 0.5, 0.6]]))


def test_whole_numbers_may_be_written_with_a_point(tmp_path, save):
    floats = json.loads(json.dumps(dataset()), parse_int=float)
    clean, other = (
        ty.pack(Coco(save(content), crowds=True), tmp_path / name, workers=0)
        for name, content in [("a", dataset()), ("b", floats)]
    )
    assert same(list(other), list(clean)) and other.metadata["classes"] == clean.metadata["classes"]


@pytest.mark.parametrize(
    ("names", "pairs"),
    [
        (["l_eye", "nose", "r_eye"], ((0, 2),)),
        (["REar", "LEar", "lip"], ((0, 1),)),
        (["rear", "wheel_L", "wheel_R"], ((1, 2),)),
        (["head", "rump", "tail"], ()),
        (["nose", "left_eye", "other_eye"], None),
        (["0", "1", "2"], None),
    ],
)
def test_sides_are_paired_by_their_names_or_refused(tmp_path, save, names, pairs):
    (content := dataset())["categories"][0]["keypoints"] = names
    if pairs is None:
        with pytest.raises(ty.SchemaError, match="flip_pairs="):
            ty.pack(Coco(save(content)), tmp_path / "t")
    else:
        assert ty.pack(Coco(save(content)), tmp_path / "t", workers=0).schema["keypoints"].flip_pairs == pairs


def test_the_original_size_outlives_max_side(tmp_path, save):
    schema = {"image": ty.Image(max_side=20, exif=False), "original_size": ty.Array("int64", 2)}
    table = ty.pack(Coco(save(dataset())), tmp_path / "t", schema, workers=0)
    assert table.take([0, 1])["original_size"].tolist() == [[40, 80], [48, 64]]


def test_map_gets_corners(tmp_path, save):
    def areas(row):
        return {"area": [(right - left) * (bottom - top) for left, top, right, bottom in row["boxes"]]}

    schema = {"area": ty.Array("int64", [None])}
    table = ty.pack(Coco(save(dataset())), tmp_path / "t", schema, map=areas, workers=0)
    assert [record["area"].tolist() for record in table] == [[960], []]


@pytest.mark.parametrize(
    ("entry", "changes", "cause"),
    [
        ("annotations", {"bbox": [50, 8, 40, 24]}, "outside its image"),
        ("annotations", {"bbox": [0.25, 0.2, 0.5, 0.6]}, "fractions"),
        ("annotations", {"bbox": None}, "annotation 1: its bbox"),
        ("annotations", {"category_id": 2}, "category_id 2"),
        ("annotations", {"segmentation": [[0, 0, 1e12, 0, 5, 5]]}, "far outside"),
        ("annotations", {"segmentation": {"size": [40, 80], "counts": [5, 5]}}, "do not add up"),
        ("annotations", {"segmentation": {"size": [80, 40], "counts": [3200]}}, "mask's size"),
        ("images", {"height": 400, "width": 800}, "the JSON says"),
        ("images", {"height": 80, "width": 40}, "exif="),
    ],
)
def test_a_bad_annotation_names_its_image(tmp_path, save, entry, changes, cause):
    (content := dataset())[entry][0] |= changes
    with pytest.raises(ty.SchemaError, match=rf"image 42 \(a.jpg\).*{cause}"):
        ty.pack(Coco(save(content)), tmp_path / "t", workers=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_missing_image_is_a_bad_input(tmp_path, save):
    source = Coco(save(dataset()), tmp_path / "val")
    (tmp_path / "val/a.jpg").unlink()
    with pytest.raises(FileNotFoundError, match="a.jpg"):
        ty.pack(source, tmp_path / "a", workers=0)
    assert [record["image_id"] for record in ty.pack(source, tmp_path / "b", on_error="skip")] == [7]


@pytest.mark.parametrize(
    ("entry", "changes", "cause"),
    [
        ("images", {"id": 7}, "two images have the id 7"),
        ("annotations", {"image_id": 8}, "image 8, which it does not list"),
        ("categories", {"id": None}, "'categories' lacks a valid 'id'"),
    ],
)
def test_a_file_that_contradicts_itself_is_refused(tmp_path, save, entry, changes, cause):
    (content := dataset())[entry][0] |= changes
    with pytest.raises(ty.SchemaError, match=f"instances_val.json.*{cause}"):
        ty.pack(Coco(save(content)), tmp_path / "t")


def test_the_folder_of_images_is_not_guessed_among_several(tmp_path, save):
    (tmp_path / "annotations/a.jpg").write_bytes(encoded(picture()))
    with pytest.raises(FileNotFoundError, match="images="):
        ty.pack(save(dataset()), tmp_path / "t")


@pytest.mark.peers
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_masks_are_those_of_pycocotools():
    from pycocotools import mask as coco

    rng = np.random.default_rng(0)
    for number in range(600):
        height, width = rng.integers(4, 90, 2).tolist()
        polygons = [
            (rng.uniform(-0.2, 1.2, (rng.integers(3, 12), 2)) * (width, height))
            .round(number % 3)
            .ravel()
            .tolist()
            for _ in range(rng.integers(1, 4))
        ]
        polygons[0] += polygons[0][:2] * (number % 2)  # Some tools repeat the first corner.
        packed = coco.merge(coco.frPyObjects(polygons, height, width))
        expected = coco.decode(packed)
        assert np.array_equal(mask_of(polygons, height, width), expected)
        assert np.array_equal(
            mask_of(packed | {"counts": packed["counts"].decode()}, height, width), expected
        )
