import collections
import gc
import os
import random
import signal
import time

import numpy as np
import PIL.Image
import pytest
import torch

import tensoryard as ty
from tensoryard.storage import open_storage
from tests.samples import chw, encoded, image_folder, images, picture, same


class Computed:
    def __init__(self, length, item):
        self.length, self.item = length, item

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.item(index)


def contents(table):
    return (
        [(part["records"], part["checksum"]) for part in table._records.entries],
        table.schema,
        table.metadata,
    )


def test_a_folder_as_people_keep_it(tmp_path, location):
    kept = [
        "Zebra/a.JPG",
        "a b/10.jpeg",
        "a b/9.png",
        "a b/deep-er/x.jpg",
        "a b/deep/er/y.jpg",
        "a-b/[b]$(x).jpg",
    ]
    kept += ["猫/é.webp", "猫/" + os.fsdecode(b"\xff.jpg")]
    root = image_folder(tmp_path / "photos", [*kept, ".git/a.jpg", "Zebra/.thumbs/a.jpg", "猫/@eaDir/é.jpg"])
    for junk in (".DS_Store", "Zebra/._a.JPG", "Zebra/Thumbs.db", "notes/readme.txt", "__MACOSX/._a.jpg"):
        (root / junk).parent.mkdir(exist_ok=True)
        (root / junk).write_bytes(b"junk")
    (root / "Zebra" / "loop").symlink_to(root)
    table = ty.pack(root, location, classes="sorted")
    assert table.metadata == {"classes": ["Zebra", "a b", "a-b", "猫"]}
    assert table.schema == {"image": ty.Image(size=(48, 64)), "label": ty.Array("int64"), "path": ty.Text()}
    columns = ty.open(location).take(range(len(table)), decode=False)
    assert columns["path"] == kept and columns["label"].tolist() == [0, 1, 1, 1, 1, 2, 3, 3]
    assert columns["image"] == [(root / name).read_bytes() for name in kept]


def test_a_folder_without_classes_has_no_label(tmp_path):
    image_folder(tmp_path, ["a.jpg"])
    (tmp_path / "b.jpg").write_bytes(encoded(picture(), orientation=6))
    table = ty.pack(tmp_path, None)
    assert (table.schema, table.metadata) == ({"image": ty.Image(), "path": ty.Text()}, {})
    assert list(ty.pack(tmp_path, None, {"image": ty.Image(max_side=8)})[0]) == ["image"]
    with pytest.raises(ty.SchemaError, match="gives the fields"):
        ty.pack(tmp_path, None, {"label": ty.Text()})


@pytest.mark.parametrize("workers", [0, 2])
def test_bad_images_are_refused_by_name_or_listed(tmp_path, location, workers):
    root = image_folder(tmp_path / "photos", [f"{'ab'[i % 2]}/{i}.jpg" for i in range(40)])
    (root / "a/x-cut.jpg").write_bytes(encoded(picture())[:-200])
    (root / "a/y-empty.png").touch()
    (root / "a/z-link.jpg").symlink_to("nowhere")
    os.mkfifo(root / "a/z-pipe.jpg")
    with pytest.raises(ty.DecodeError, match="x-cut.jpg"):
        ty.pack(root, location, workers=workers)
    assert open_storage(location).names() == []
    with pytest.warns(UserWarning, match="4 inputs"):
        table = ty.pack(root, location, workers=workers, on_error="skip")
    assert len(table) == 40
    for entry, name in zip(table.metadata["skipped"], ["x-cut", "y-empty", "z-link", "z-pipe"], strict=True):
        assert entry.startswith(f"a/{name}")


def test_sources_with_nothing_to_pack_are_refused(tmp_path):
    with pytest.raises(ValueError, match="no images"):
        ty.pack(tmp_path, None)
    with pytest.raises(FileNotFoundError):
        ty.pack(tmp_path / "typo", None)
    with pytest.raises(ty.SchemaError, match="no records"):
        ty.pack([], None)
    with pytest.raises(ty.SchemaError, match="all 1 inputs"):
        ty.pack([[b""]], None, {"image": ty.Image()}, on_error="skip")
    with pytest.raises(TypeError, match="int"):
        ty.pack(3, None)
    assert len(ty.pack(iter([]), None, {"image": ty.Image()})) == 0


def test_the_result_does_not_depend_on_the_workers(tmp_path):
    def item(i):
        return PIL.Image.fromarray(picture(8, 8, i)), [
            random.random(),
            np.random.rand(),
            torch.rand(1).item(),
        ]

    root = image_folder(tmp_path, [f"{i % 3}/{i}.jpg" for i in range(70)])
    for make in (lambda: root, lambda: Computed(200, item), lambda: ((item(i)[0], i) for i in range(200))):
        results = [contents(ty.pack(make(), None, workers=workers)) for workers in (0, 1, 3)]
        assert results[0] == results[1] == results[2] and len(results[0][0]) > 2
    assert len(ty.pack(Computed(200, item), None).take(range(200))["label"].unique()) == 600


def test_workers_are_other_processes():
    table = ty.pack(Computed(200, lambda i: os.getpid()), None, workers=2)
    assert len(set(table.take(range(200))["data"].tolist()) - {os.getpid()}) == 2


@pytest.mark.parametrize("wrap", [list, iter])
def test_a_schema_is_inferred(wrap):
    def record(i):
        return {
            "image": PIL.Image.new("L", (4, 3 + i % 2)),
            "int": i,
            "number": i or 0.5,
            "flag": i > 2,
            "fixed": torch.zeros(2, 3, dtype=torch.bfloat16),
            "boxes": np.zeros((i, 4), np.float32),
            "tokens": list(range(i)),
            "text": "a",
            "blob": b"a",
            "words": ["a"] * i,
            "meta": {"a": None},
        }

    assert ty.pack(wrap([record(i) for i in range(5)]), None).schema == {
        "image": ty.Image(),
        "int": ty.Array("int64"),
        "number": ty.Array("float64"),
        "flag": ty.Array("bool"),
        "fixed": ty.Array("bfloat16", (2, 3)),
        "boxes": ty.Array("float32", (None, 4)),
        "tokens": ty.Array("int64", (None,)),
        "text": ty.Text(),
        "blob": ty.Bytes(),
        "words": ty.Json(),
        "meta": ty.Json(),
    }


def test_tuples_get_names():
    point = collections.namedtuple("Point", "x y")
    for item, names in [
        ((PIL.Image.new("RGB", (2, 2)), 1), ["image", "label"]),
        (torch.ones(2), ["data"]),
        ((1, 2, 3), ["field0", "field1", "field2"]),
        (point(1, 2), ["x", "y"]),
    ]:
        assert list(ty.pack([item], None, workers=0).schema) == names


@pytest.mark.parametrize("field", [ty.Image(), ty.Array("uint8", (3, 2, 2))])
def test_an_iterable_may_reuse_its_buffer(field):
    buffer = torch.zeros(3, 2, 2, dtype=torch.uint8)
    for schema in ({"data": field}, None):
        table = ty.pack((buffer.fill_(i) for i in range(100)), None, schema)
        assert [record["data"].max() for record in table] == list(range(100))


class Stubborn(Exception):
    def __init__(self, a, b):
        super().__init__(a + b)


def throw(error):
    raise error


@pytest.mark.parametrize(
    ("fail", "error", "cause"),
    [
        (lambda: throw(KeyError("mine")), KeyError, "mine"),
        (lambda: throw(Stubborn("mi", "ne")), ty.Error, "Stubborn: mine"),
        (lambda: os._exit(7), ty.Error, "code 7"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), ty.Error, "SIGKILL"),
        (lambda: "text", ty.SchemaError, "item 98, field 'data'"),
    ],
)
def test_a_failure_reaches_the_caller_and_leaves_no_table(location, fail, error, cause):
    with pytest.raises(error, match=cause):
        ty.pack(Computed(100, lambda i: fail() if i == 98 else i), location, workers=2)
    with pytest.raises(FileNotFoundError):
        ty.open(location)
    # What a dead worker's siblings finished is kept for mode="resume".
    assert bool(open_storage(location).names()) == (cause in ("code 7", "SIGKILL"))


def test_workers_do_not_share_the_position_in_a_datasets_file(tmp_path):
    (tmp_path / "raw").write_bytes(bytes(range(64)))
    with open(tmp_path / "raw", "rb", buffering=0) as file:

        def item(i):
            file.seek(i)
            time.sleep(0.002)
            return file.read(1)[0]

        table = ty.pack(Computed(64, item), None, workers=3)
    assert table.take(range(64))["data"].tolist() == list(range(64))


def test_workers_leave_the_parents_garbage_alone():
    finalized = []

    class Cycle:
        def __del__(self):
            finalized.append(1)

    def item(_):
        gc.collect()
        return len(finalized)

    gc.disable()
    try:
        garbage = Cycle()
        garbage.itself = garbage
        del garbage
        assert ty.pack(Computed(1, item), None, workers=1)[0]["data"] == 0
    finally:
        gc.enable()


def test_items_that_raise_can_be_skipped():
    with pytest.warns(UserWarning, match="item 0: ZeroDivisionError"):
        table = ty.pack(Computed(4, lambda i: 6 // i), None, on_error="skip")
    assert table.take([0, 1, 2])["data"].tolist() == [6, 3, 2]


def test_modes(tmp_path, location):
    root = image_folder(tmp_path / "photos", ["cat/a.jpg", "dog/a.jpg"])
    ty.pack(root, location)
    with pytest.raises(FileExistsError):
        ty.pack(root, location)
    assert len(ty.pack(root, location, mode="append")) == 4
    with pytest.raises(ty.MismatchError, match="ant"):
        ty.pack(image_folder(root, ["ant/a.jpg"]), location, mode="append")
    assert len(ty.pack(root, location, mode="overwrite")) == 3


def test_packing_a_view_keeps_its_files():
    files = [encoded(picture(seed=seed)) for seed in range(3)]
    table = ty.pack(images([*files, picture()]).select([2, 0, 3]), None)
    assert table.take([0, 1], decode=False)["image"] == [files[2], files[0]]
    assert same(table[2]["image"], chw(picture()))


@pytest.mark.parametrize("wrap", [list, iter])
def test_nulls_absent_keys_and_lists_are_inferred(wrap):
    image = PIL.Image.new("RGB", (2, 2))
    records = [
        {"n": 1, "images": [image, image], "rows": [np.zeros(1), np.zeros(2)], "meta": {"a": 1}},
        {"n": None, "images": [], "rows": [np.zeros(1)], "note": "a"},
    ]
    table = ty.pack(wrap(records), None, workers=0)
    assert table.schema == {
        "n": ty.Optional(ty.Array("int64")),
        "images": ty.ListOf(ty.Image()),
        "rows": ty.ListOf(ty.Array("float64", (None,))),
        "meta": ty.Optional(ty.Json()),
        "note": ty.Optional(ty.Text()),
    }
    assert [len(record["images"]) for record in table] == [2, 0] and table[0]["note"] is table[1]["n"] is None


@pytest.mark.parametrize("late", [{"n": None, "m": 1}, {"m": 1}, {"n": 1, "m": 1, "more": 1}])
def test_a_null_after_inference_names_optional(late):
    with pytest.raises(ty.SchemaError, match="^item 100.*ty.Optional"):
        ty.pack(iter([{"n": 1, "m": 1}] * 100 + [late]), None)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_random_transform_is_not_frozen(workers):
    dataset = Computed(4, lambda i: dataset.transform(torch.tensor([i, -1])))
    dataset.transform = lambda item: item.flip(0) if random.random() < 0.5 else item
    for source in dataset, torch.utils.data.Subset(dataset, [0]), torch.utils.data.ConcatDataset([dataset]):
        with pytest.raises(ValueError, match="two reads of item . differ.*transform=None"):
            ty.pack(source, None, {"data": ty.Array("int64", 2)}, workers, on_error="skip")
    assert len(ty.pack((dataset[i] for i in range(4)), None)) == 4
    dataset.transform = torch.neg
    assert ty.pack(dataset, None, workers=workers)[3]["data"].tolist() == [-3, 1]


@pytest.mark.peers
def test_an_image_folder_of_torchvision_gives_its_files(tmp_path):
    from torchvision import datasets, transforms

    names = ["cat/a.jpg", "dog/a.jpg"]
    folder = datasets.ImageFolder(image_folder(tmp_path, names))
    table = ty.pack(folder, None, workers=0)
    assert table.take([0, 1], decode=False)["image"] == [(tmp_path / name).read_bytes() for name in names]
    assert [record["label"] for record in table] == [0, 1] and table.metadata == {"classes": ["cat", "dog"]}
    assert ty.pack(torch.utils.data.Subset(folder, [1]), None, workers=0)[0]["label"] == 1
    small = datasets.ImageFolder(tmp_path, transforms.CenterCrop(4))
    assert ty.pack(small, None, workers=0)[0]["image"].shape == (3, 4, 4)
    with pytest.raises(ValueError, match="two reads"):
        ty.pack(datasets.ImageFolder(tmp_path, transforms.RandomHorizontalFlip()), None, workers=0)


@pytest.mark.peers
@pytest.mark.parametrize("wrap", [list, iter])
def test_annotations_of_torchvision_follow_their_image(wrap):
    from torchvision import tv_tensors

    def record(count):
        stripe = torch.tensor([[1, 0, 0, 0]] * 4, dtype=torch.uint8)
        return {
            "image": PIL.Image.new("RGB", (4, 4)),
            "boxes": tv_tensors.BoundingBoxes([[0, 0, 1, 4]] * count, format="XYWH", canvas_size=(4, 4)),
            "classes": tv_tensors.Mask(stripe[None]),
            "objects": tv_tensors.Mask(stripe.expand(count, 4, 4)),
        }

    table = ty.pack(wrap([record(1), record(1), record(2)]), None, workers=0)
    assert list(table.schema.values())[1:] == [ty.Boxes("xywh"), ty.Mask(), ty.InstanceMasks()]
    mirrored = {"image": [ty.RandomHorizontalFlip(1)]}
    (batch,) = ty.Loader(table.drop(["objects"]), 3, transforms=mirrored)
    assert batch["boxes"][0].tolist() == [[3, 0, 1, 4]] and batch["classes"][0][0].tolist() == [0, 0, 0, 1]
    with pytest.raises(ty.SchemaError, match="field 'points': .*ty.Keypoints"):
        ty.pack(wrap([{"points": tv_tensors.KeyPoints([[1, 2]], canvas_size=(4, 4))}]), None, workers=0)
