"""Datasets as their publishers lay them out: the right table, or a refusal with its way out."""

import gzip
import io
import json
import shutil
import tarfile

import numpy as np
import PIL.Image
import pytest
from click.testing import CliRunner

import tensoryard as ty
from tensoryard.cli import main
from tests.packing.support import (
    JPEGS,
    columns,
    mask_file,
    pack,
    pieces,
    quietly,
    refused,
    samples,
    skipping,
    tar,
    write,
)
from tests.samples import encoded, images, picture

MASK = [[0, 1], [2, 3]]


def in_folders(*folders, names=("0.jpg", "1.jpg")):
    return [f"{folder}/{name}" for folder in folders for name in names]


def warned(match, source, schema=None, **options):
    with pytest.warns(UserWarning, match=match):
        return pack(source, schema, **options)


@pytest.fixture
def parquet(tmp_path):
    pq = pytest.importorskip("pyarrow.parquet")
    import pyarrow as pa

    def parquet(name, **content):
        pq.write_table(pa.table({key: pa.array(*given) for key, given in content.items()}), tmp_path / name)
        return tmp_path / name

    return parquet


@pytest.mark.parametrize(
    "names",
    [
        in_folders("cat", "dog"),
        in_folders("bus", "car", "train"),
        in_folders("with_mask", "without_mask"),
        in_folders("n01/images", "n02/images"),
        in_folders(*range(10)),
        in_folders(*"01ABC"),
        in_folders("Model", "Model 3"),
        in_folders("red apple", "green apple", "red pear", "green pear", "pear"),
        in_folders("mask", "no_mask"),
        [f"n{n}/n{n}_name.jpg" for n in range(10, 30)],
        ["a.jpg", "b.jpg"],
        [f"{name}/{n}_{name}.jpg" for name in ("cat", "dog") for n in range(3)],
        [f"{name}/{name}.{n}.jpg" for name in ("class_0", "class_1") for n in range(3)],
        ["cat/1.jpg", "cat/2.jpg", "dog/10.jpg", "dog/20.jpg"],
        [f"{name}/img{n}.jpg" for name, first in (("cat", 0), ("dog", 1)) for n in range(first, 30)],
        ["7_left.jpg", "7_right.jpg", "8_left.jpg", "8_right.jpg"],
    ],
)
def test_a_plain_folder_gets_no_warning(tmp_path, names):
    write(tmp_path, {"README.md": "x", "LICENSE": "x", ".DS_Store": "x", "notes/readme.txt": "x"})
    write(tmp_path, {"Thumbs.db": "x", "download.sh": "x"})
    assert len(quietly(write(tmp_path, names))) == len(names)
    ty.pack(tmp_path, tmp_path / "table", workers=0)
    assert len(quietly(tmp_path)) == len(names)


def test_ordinary_shards_get_no_warning(tmp_path):
    for n in range(2):
        tar(tmp_path / f"shard-{n:06d}.tar", {"README.md": b"x", **samples([2 * n, 2 * n + 1])})
    assert len(quietly(write(tmp_path, {"README.md": "x", "sizes.json": "{}", "_SUCCESS": ""}))) == 4


def test_splits_are_not_classes(tmp_path):
    write(tmp_path, in_folders(*(f"{s}/{c}" for s in ("train", "val", "test") for c in ("cat", "dog"))))
    with pytest.raises(ValueError, match=f"splits, not classes.*{tmp_path}/train"):
        pack(tmp_path)
    assert quietly(tmp_path / "train").metadata == {"classes": ["cat", "dog"]}
    assert len(quietly(tmp_path, classes=["train", "val", "test"])) == 12
    refused("splits, not classes", tmp_path / "*/*/*.jpg")


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (in_folders("Pets/cat", "Pets/dog"), "only one class.*/Pets'"),
        (in_folders("images", "masks"), "same samples.*image and mask"),
        (["photos/a.jpg", "photos/b.jpg", "truth/a.png", "truth/b.png"], "same samples"),
        (
            in_folders("2019/cat", "2019/dog", "2020/cat", "2020/dog"),
            r"several folders, as '2019' does \['cat', 'dog'\]",
        ),
        ([f"case{n}/scan.jpg" for n in range(9)], "each hold one sample"),
        (in_folders("seg_train", "seg_test"), "splits, not classes"),
        ([f"{name}.png" for n in (1, 10) for name in (f"HR/{n}", f"LR/{n}x2")], "same samples"),
        (in_folders("a/abbey", "a/airport", "b/bar"), "several folders, as 'a'"),
        (in_folders("train/cat", "train/dog", "unlabeled"), "several folders"),
        (in_folders("part1", "part2"), "only numbered"),
        (in_folders("input", "target"), "same samples"),
        (in_folders("low", "high"), "same samples"),
        (["scans/0.png", "scans/1.png", "masks/0_mask.png", "masks/1_mask.png"], "same samples"),
        (in_folders("Cat", "cat"), "two classes"),
    ],
)
def test_folders_that_are_not_classes(tmp_path, names, cause):
    refused(cause + ".*classes='sorted'", write(tmp_path, names))
    folders = sorted({name.partition("/")[0] for name in names})
    table = quietly(tmp_path, classes="sorted")
    assert table.metadata == {"classes": folders} and len(table) == len(names)
    assert all(folders[record["label"]] == record["path"].partition("/")[0] for record in table)
    assert len(quietly(tmp_path, fields=["image"])) == len(names)


@pytest.mark.parametrize("has_empty_folder", [False, True])
def test_labels_that_shift_between_folders(tmp_path, has_empty_folder):
    write(tmp_path, in_folders("train/cat", "train/dog", "train/eel", "val/cat", "val/eel", names=["0.jpg"]))
    if has_empty_folder:
        (tmp_path / "val/dog").mkdir()
    train = quietly(tmp_path / "train")
    refused(r"\['dog'\].*classes=", tmp_path / "val")
    assert columns(quietly(tmp_path / "val", classes="sorted"))["label"] == [0, 1 + has_empty_folder]
    for classes in train, ["cat", "dog", "eel"]:
        val = quietly(tmp_path / "val", classes=classes)
        assert columns(val)["label"] == [0, 2] and val.metadata == train.metadata
    assert columns(quietly(tmp_path / "val", {"label": ty.Text()})) == {"label": ["cat", "eel"]}


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("train/images", "val/images"),
        ("Training", "PublicTest"),
    ],
)
def test_labels_that_shift_between_splits_of_other_shapes(tmp_path, train, val):
    write(tmp_path, in_folders(*(f"{train}/{name}" for name in "abc"), f"{val}/a", f"{val}/c"))
    quietly(tmp_path / train)
    refused("'c' would be label 1 here and 2 there", tmp_path / val)


@pytest.mark.parametrize(
    "ends", [(".jpg", ".png"), ("_sat.jpg", "_mask.png"), (".png", "_mask.png"), ("_image.png", "_label.png")]
)
def test_masks_among_the_images(tmp_path, ends):
    write(tmp_path, [f"{n}{end}" for n in range(3) for end in ends])
    refused("files of one sample.*glob", tmp_path)
    assert len(quietly(tmp_path / "*")) == 6


def test_fields_does_not_hide_what_may_be_samples(tmp_path):
    write(write(tmp_path / "a", ["0.jpg"]), {"0.xml": "<a/>", "labels.csv": "x", "1.dcm": "x"})
    warned(r"^not packed: 1 .dcm file[^;]*;[^;]*$", tmp_path / "a", fields=["image"])
    warned("1 tar member", tar(tmp_path / "a.tar", {"labels": b"1", **samples([0])}), fields=["jpg"])
    warned("README_labels.csv", write(tmp_path / "b", {"0.jpg": JPEGS[0], "README_labels.csv": "x"}))


def test_labels_that_shift_between_lists(tmp_path):
    write(write(tmp_path, ["0.jpg"]), {"train.csv": "0.jpg,cat\n0.jpg,dog\n0.jpg,eel\n"})
    write(tmp_path, {"val.csv": "0.jpg,cat\n0.jpg,eel\n", "test.csv": "image\n0.jpg\n"})
    train = quietly(tmp_path / "train.csv")
    refused("'eel' would be label 1 here and 2 there.*classes=", tmp_path / "val.csv")
    assert columns(quietly(tmp_path / "val.csv", classes=train))["label"] == [0, 2]


@pytest.mark.parametrize("numbers", [range(12), range(1, 4)])
def test_numbers_that_get_other_numbers(tmp_path, numbers):
    write(tmp_path, in_folders(*numbers))
    refused("would get the label .*classes='numeric'.*classes='sorted'", tmp_path)
    for classes in range(max(numbers) + 1), "numeric":
        packed = columns(table := quietly(tmp_path, classes=classes))
        assert packed["label"] == [int(path.partition("/")[0]) for path in packed["path"]]
        assert table.metadata == {"classes": [str(n) for n in range(max(numbers) + 1)]}
    assert columns(quietly(tmp_path, classes="sorted"))["label"][::2] == list(range(len(numbers)))


@pytest.mark.parametrize("mode", ["P", "L", "I;16"])
def test_masks_keep_their_numbers_from_every_source(tmp_path, parquet, mode):
    mask = mask_file(MASK, mode)
    write(tmp_path, {"a.jpg": JPEGS[0], "masks/a.png": mask, "a.csv": "image,mask\na.jpg,masks/a.png\n"})
    file_of = lambda data: [[{"bytes": data, "path": None}]]  # noqa: E731
    sources = [
        tmp_path / "a.csv",
        parquet("a.parquet", image=file_of(JPEGS[0]), mask=file_of(mask)),
        [{"image": tmp_path / "a.jpg", "mask": tmp_path / "masks/a.png"}],
        [{"image": tmp_path / "a.jpg", "mask": PIL.Image.open(io.BytesIO(mask))}],
    ]
    pictures = {"image": ty.Image(), "mask": ty.Image()}
    for source in sources:
        refused("field 'mask' are grey or have a palette.*ty.Mask.*ty.Image", source)
        refused("field 'mask' are grey", source, pixels="native")  # Which the other image may need.
        assert quietly(source, pictures, pixels="rgb8")[0]["mask"].shape == (3, 2, 2)
        assert quietly(source, {"image": ty.Image(), "mask": ty.Mask()})[0]["mask"].tolist() == MASK
    from_list = quietly(sources[0], pictures, pixels="rgb8")
    assert quietly(from_list, {"mask": ty.Mask()})[0]["mask"].tolist() == MASK
    shard = tar(tmp_path / "a.tar", {"0.jpg": JPEGS[0], "0.seg.png": mask})
    refused("field 'seg.png' are grey", shard)
    assert quietly(shard, {"seg.png": ty.Mask()})[0]["seg.png"].tolist() == MASK
    assert quietly(tmp_path / "masks", {"image": ty.Mask()})[0]["image"].tolist() == MASK
    with pytest.raises(ty.SchemaError, match="'mask' holds image files.*ty.Mask"):
        pack(sources[0], {"mask": ty.Array("uint8", (None, None))})


def test_grey_images_that_are_no_masks(tmp_path):
    grey, colour = mask_file(MASK, "L"), JPEGS[0]
    assert len(quietly(write(tmp_path / "alone", {"0.png": grey}))) == 1
    quietly(tar(tmp_path / "a.tar", {"0.scan.png": grey, "0.photo.jpg": colour}), {"scan.png": ty.Image()})
    quietly(tar(tmp_path / "b.tar", {"0.left.jpg": colour, "0.right.jpg": colour}))
    refused("field 'b.png'", tar(tmp_path / "c.tar", {"0.a.png": grey, "0.b.png": grey}))
    refused("field 'a.png'", tar(tmp_path / "d.tar", {"0.a.png": grey, "0.b.jpg": colour}))


def test_captions_beside_images(tmp_path):
    write(
        write(tmp_path, ["0.jpg", "1.jpg"]), {"0.txt": "\ufeffa cat\r\n", "1.txt": "un café", "0.xml": "<a/>"}
    )
    warned(r"2 .txt caption.*fields=\['image', 'caption'\].*; 1 .xml file", tmp_path)
    expected = {"image": JPEGS[:2], "caption": ["a cat", "un café"]}
    assert columns(quietly(tmp_path, fields=["image", "caption"])) == expected
    (tmp_path / "1.txt").unlink()
    with pytest.raises(FileNotFoundError, match="^1.jpg: there is no caption 1.txt"):
        pack(tmp_path, fields=["image", "caption"])


@pytest.mark.parametrize("name", ["metadata.jsonl", "metadata.csv"])
@pytest.mark.parametrize("level", ["", "a/"])
def test_hugging_faces_metadata(tmp_path, name, level):
    folder = "" if level else "a/"
    rows = [{"file_name": f"{folder}{n}.jpg", "text": f"photo {n}", "label": "yx"[n]} for n in (1, 0)]
    as_csv = "file_name,text,label\n" + "".join(",".join(row.values()) + "\n" for row in rows)
    content = as_csv if name.endswith("csv") else "\n".join(map(json.dumps, rows))
    write(write(tmp_path, ["a/0.jpg", "a/1.jpg"]), {level + name: content})
    warned(f"1 {name} file.*fields=", tmp_path, classes=["a"])
    table = quietly(tmp_path, fields=["image", "text", "label"])
    assert columns(table) == {"image": JPEGS[:2], "text": ["photo 0", "photo 1"], "label": [1, 0]}
    assert table.metadata == {"classes": ["x", "y"]}
    assert columns(quietly(tmp_path / level / name))["text"] == ["photo 1", "photo 0"]
    with pytest.raises(ty.SchemaError, match="^a/2.jpg: in the metadata it has no row"):
        pack(write(tmp_path, ["a/2.jpg"]), fields=["image", "text"])
    for n in 1, 2:
        (tmp_path / f"a/{n}.jpg").unlink()
    with pytest.raises(FileNotFoundError, match=f"{name}, line .: there is no image 'a/1.jpg'.*skip"):
        pack(tmp_path, fields=["image", "text"])
    assert len(warned("1 input was left out", tmp_path, fields=["image", "text"], on_error="skip")) == 1


def test_members_and_columns_that_are_left_out(tmp_path, parquet):
    warned(
        "1 tar member.*such as labels", tar(tmp_path / "a.tar", {"labels": b"1", **samples([0])}), workers=2
    )
    ty.pack([{"x": 1}], tmp_path / "table", workers=0)
    with pytest.warns(UserWarning, match="column 'y'"):
        ty.pack(parquet("a.parquet", x=[[2]], y=[[3]]), tmp_path / "table", mode="append", workers=0)


def test_tars_that_are_not_webdataset(tmp_path):
    pets = {f"{name}.{n}.jpg": JPEGS[0] for name in ("cat", "dog") for n in range(50)}
    refused("records of 50 .jpg fields.*extract it", tar(tmp_path / "a.tar", pets))
    inner = tar(tmp_path / "inner.tar", samples([0])).read_bytes()
    refused("holds archives.*extract", tar(tmp_path / "b.tar", {"n01.tar": inner, "n02.tar": inner}))
    quietly(tar(tmp_path / "000.tar", {"0007.jpg": JPEGS[0]}))
    np.savez(tmp_path / "c.npz", **{f"sample{n}": np.zeros((4, 4)) for n in range(100)})
    refused("4 records of 100 fields", tmp_path / "c.npz")


@pytest.mark.parametrize("key", ["{}/{}", "./data/{}/cat/{}", "coco_{}2017_{}"])
def test_splits_inside_one_tar(tmp_path, monkeypatch, key):
    def shard(*splits):
        keys = [key.format(split, n) for n, split in enumerate(splits)]
        return tar(tmp_path / "a.tar", {f"{key}.cls": b"1" for key in keys})

    quietly(shard("train", "train", "test_tube", "bus"))
    path = shard(*["train"] * 70, "val")
    refused("more than one split.*train.*val.*__key__", path)
    refused("more than one split", path, map=lambda record: record)
    quietly(path, fields=["cls", "__key__"])
    monkeypatch.setattr("tensoryard.packing.sources._shards.piece_bytes_for", lambda *_: 70 * 1024)
    path.write_bytes(path.read_bytes() + bytes(300 << 10))  # Large enough to be cut, just before val.
    assert len(pieces(path)) == 2
    refused("more than one split", path)


def test_a_parquet_file_beside_each_tar_only_describes_it(tmp_path, parquet):
    tar(tmp_path / "00000.tar", samples([0, 1]))
    parquet("00000.parquet", url=[["a", "b"]])
    assert columns(warned("1 .parquet file", tmp_path))["cls"] == [0, 1]


def test_splits_by_other_names(tmp_path, parquet):
    for stem in "train", "eval":
        parquet(f"{stem}-00000-of-00001.parquet", x=[[1]])
    refused("more than one set.*eval-00000.*glob", tmp_path)
    assert len(quietly(tmp_path / "**")) == 2


@pytest.mark.parametrize(
    ("stems", "cause"),
    [
        (["a-0-of-3", "a-2-of-3"], "2 of the 3 shards"),
        (["a-0-of-1", "a-0-of-2", "a-1-of-2"], "as a set of 1 and as one of 2"),
        (["en/a-0", "de/a-0"], "more than one set"),
        (["a-000", "a-001", "a-003"], "lacks the shard a-002"),
    ],
)
def test_shards_that_are_not_one_whole_set(tmp_path, stems, cause):
    content = tar(tmp_path / ".tar", samples([0])).read_bytes()
    write(tmp_path, {f"{stem}.tar": content for stem in stems})
    refused(cause, tmp_path)
    assert len(quietly(tmp_path / "**")) == len(stems)


def listed(tmp_path, heading, cells):
    rows = "".join(f"0.jpg,{cell}\n" for cell in cells)
    return write(tmp_path, {"0.jpg": JPEGS[0], "a.csv": f"image,{heading}\n{rows}"}) / "a.csv"


@pytest.mark.parametrize(
    ("heading", "cells"),
    [
        ("transcription", ["hello", "world"]),
        ("said", ["the quick brown fox", "over a lazy dog"]),
        ("plate", [f"AB{n}" for n in range(10)]),
    ],
)
def test_a_lone_column_of_free_text_is_text(tmp_path, heading, cells):
    table = quietly(listed(tmp_path, heading, cells))
    assert columns(table)[heading] == cells and table.metadata == {}
    assert columns(quietly(tmp_path / "a.csv", {"label": ty.Text()})) == {"label": cells}


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["16 0", "7", "7 1 2"], "'16 0' holds several labels"),
        (["haze", "road", "haze road"], "several labels"),
        ([f"AB{n}" for n in range(10)], "10 classes for 10 rows"),
        (["Action|Drama", "Comedy|Drama", "Drama"], "several labels"),
        (["haze primary", "clear primary", "clear primary water", "cloudy"], "several labels"),
        (["cat", "cat"], "only the class"),
        ([3, 5, "unsure"], "numbers, but for 'unsure'"),
        ([0, 1, "l", "l", 2], "numbers, but for 'l'"),
        (["cat", "Cat", "None"], "'Cat' and 'cat' would be two classes"),
        (['"[1, 2]"', "[1]"], "several labels"),
        (["train", "test", "train"], "are splits"),
    ],
)
def test_labels_that_are_no_classes(tmp_path, cells, cause):
    refused(cause + ".*classes='sorted'", path := listed(tmp_path, "label", cells))
    names = [str(cell).strip('"') for cell in cells]
    table = quietly(path, classes="sorted")
    assert table.metadata == {"classes": sorted(set(names))}
    assert [table.metadata["classes"][label] for label in columns(table)["label"]] == names


def test_a_list_whose_labels_are_only_in_its_paths(tmp_path):
    write(tmp_path, in_folders("images/pie", "images/ramen", "images/soup"))
    lists = {"train": "soup/0\npie/0\nramen/1\npie/1\n", "test": "pie/1\nsoup/1\n", "one": "pie/0\npie/1\n"}
    meta = write(tmp_path / "meta", {f"{name}.txt": text for name, text in lists.items()})
    assert list(quietly(meta / "train.txt").schema) == ["image", "path"]
    train = quietly(meta / "train.txt", fields=["image", "label", "path"])
    assert columns(train)["label"] == [2, 0, 1, 0] and train.metadata == {"classes": ["pie", "ramen", "soup"]}
    assert columns(quietly(meta / "test.txt", classes=train))["label"] == [0, 2]
    refused("'soup' would be label 1 here and 2 there", meta / "test.txt", fields=["label"])
    quietly(meta / "train.txt", fields=["image", "path"])
    quietly(meta / "one.txt")


def test_a_word_among_many_numbers_is_a_class_if_the_user_says_so(tmp_path):
    path = listed(tmp_path, "label", [3, 5, 3, 5, "unsure"])
    with pytest.raises(ty.SchemaError, match="line 6: .*'unsure'"):
        pack(path)
    for classes in "sorted", ["3", "5", "unsure"]:
        assert columns(quietly(path, classes=classes))["label"] == [0, 1, 0, 1, 2]
    assert columns(warned("left out", path, classes="numeric", on_error="skip"))["label"] == [3, 5, 3, 5]


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("image,mask\nimage.jpg,mask.png\n", ["image", "mask", "path"]),
        ("foto,mask\n0.jpg,mask.png\n", ["image", "mask", "path"]),
        ("id,mask\n0,yes\n", ["image", "label", "path"]),
        ("image,label\n0,1\n", ["image", "label", "path"]),
        ("text,mask\nsome words,yes\n", ["text", "mask"]),
        ("mask,1\n", ["image", "label", "path"]),
    ],
)
def test_a_heading_that_is_also_the_name_of_an_image(tmp_path, text, fields):
    write(write(tmp_path, ["0.jpg", "image.jpg", "mask.png"]), {"a.csv": text})
    table = quietly(tmp_path / "a.csv")
    assert len(table) == 1 and list(table.schema) == fields


def test_row_numbers_are_no_labels(tmp_path):
    refused("'number' would be the label, but it counts the rows", listed(tmp_path, "number", range(1, 9)))
    quietly(listed(tmp_path, "age", range(20, 28)))


def test_an_image_beside_the_class_folders(tmp_path):
    write(tmp_path, ["cover.jpg", *in_folders("cat", "dog")])
    with pytest.raises(ty.SchemaError, match=r"'cover.jpg'.*\*/\*"):
        pack(tmp_path)
    assert len(quietly(tmp_path / "*/*")) == 4
    assert len(warned("cover.jpg", tmp_path, on_error="skip").metadata["skipped"]) == 1


def test_images_beside_labels_in_text_files(tmp_path):
    write(write(tmp_path, in_folders("images")), {"labels/0.txt": "0 .5 .5 1 1", "labels/1.txt": ""})
    refused("only one class.*/images'", tmp_path)


def test_folders_of_other_tools_are_passed_over_or_refused(tmp_path, parquet):
    parquet("part-00000.parquet", x=[[0, 1]])
    (tmp_path / "_temporary/0").mkdir(parents=True)
    parquet("_temporary/0/part-00000.parquet", x=[[0, 1]])
    assert columns(quietly(tmp_path)) == columns(quietly(tmp_path / "**")) == {"x": [0, 1]}
    for log in "_delta_log/0.json", ".hoodie/hoodie.properties":
        write(tmp_path, {log: "{}"})
        for source in tmp_path, tmp_path / "*.parquet":
            refused("Delta Lake.*_delta_log", source)
        assert len(quietly(tmp_path / "part-00000.parquet")) == 2
        shutil.rmtree((tmp_path / log).parent)
    assert len(quietly(write(tmp_path / "pets", in_folders("_background_", "cat")))) == 4


def test_rows_that_describe_other_files(tmp_path):
    write(tmp_path, {"clips/0.xyz": b"1", "metadata.csv": "file_name,transcription\nclips/0.xyz,hello\n"})
    refused("names files such as 'clips/0.xyz'.*fields=", tmp_path / "metadata.csv")
    assert len(pack(tmp_path / "metadata.csv", fields=["file_name", "transcription"])) == 1
    write(tmp_path, {"metadata.csv": "0|what is said in it\n"})
    refused("without the files that it describes, such as clips/0.xyz", tmp_path)


def test_a_misspelt_optional_field(parquet):
    refused("no field 'y'", parquet("a.parquet", x=[[1]]), {"y": ty.Optional(ty.Text())})


@pytest.mark.parametrize("odd", ["n/a", "twelve"])
def test_a_word_among_numbers_in_json_lines_is_a_bad_input(tmp_path, odd):
    rows = [{"image": "0.jpg", "label": 0, "age": age} for age in (1, 2, odd, 4)]
    path = write(tmp_path, {"0.jpg": JPEGS[0], "a.jsonl": "\n".join(map(json.dumps, rows))}) / "a.jsonl"
    with pytest.raises(ty.SchemaError, match="^a.jsonl, line 3: field 'age'"):
        pack(path)
    assert skipping(path)[0]["age"] == [1, 2, 4]


def test_repacking_keeps_files(tmp_path):
    files = [encoded(picture(48, 64), orientation=6), JPEGS[0], encoded(picture(8, 8), "PNG")]
    table = ty.pack(
        [{"image": file, "n": 1} for file in files], None, {"image": ty.Image(), "n": ty.Array("int64")}
    )
    assert columns(pack(table, {"n": ty.Array("int8"), "image": ty.Image()}))["image"] == files
    assert columns(pack(table, fields=["n", "image"])) == {"n": [1] * 3, "image": files}
    assert columns(pack(table, map=lambda record: {"picture": record["image"]})) == {"picture": files}
    small = pack(table, {"image": ty.Image(max_side=32), "n": ty.Array("int64")})
    first, *others = columns(small)["image"]
    assert first.startswith(b"\xff\xd8") and small[0]["image"].shape == (3, 32, 24) and others == files[1:]
    assert pack(images([picture()]), {"image": ty.Image(max_side=32)})[0]["image"].shape == (3, 24, 32)


def test_repacking_keeps_sample_ids(tmp_path):
    writer = ty.RankWriter(tmp_path / "a", {"x": ty.Array("int64")})
    writer.put_batch({"x": [70, 30, 50]}, ids=[7, 3, 5])
    gathered = writer.gather()
    ty.pack(tmp_path / "a", tmp_path / "b", workers=0)
    assert ty.open(tmp_path / "b").ids.tolist() == [3, 5, 7] and columns(ty.open(tmp_path / "b")) == columns(
        gathered
    )
    assert pack(gathered, map=lambda record: record if record["x"] != 50 else None).ids.tolist() == [3, 7]
    assert columns(warned("2 sample id", gathered.select([2, 0]))) == {"x": [70, 30]}


@pytest.mark.parametrize("flags", [[], ["--encode", "raw"], ["--max-side", "20"]])
def test_an_inferred_size_does_not_bind(tmp_path, flags):
    def run(source, table, *more):
        arguments = ["pack", str(tmp_path / source), str(tmp_path / table), "--workers", "0", *more]
        assert CliRunner().invoke(main, arguments, catch_exceptions=False).exit_code == 0
        return ty.open(tmp_path / table)

    write(tmp_path, {"small/0.jpg": encoded(picture(8, 8)), "large/0.jpg": JPEGS[0]})
    small, large = run("small", "a", *flags), run("large", "b", *flags)
    assert small.schema["image"].size == (8, 8) and len(ty.concat([small, large])) == 2
    assert run("b", "shrunk", "--max-side", "4").schema["image"].size == (4, 4)
    run("large", "a", "--mode", "append", *flags)
    run("b", "a", "--mode", "append")
    grown = run("small", "a", "--mode", "append")
    assert [image.shape[1] for image in grown.take(range(4))["image"]] == [8, 16, 16, 8]


def test_shards_that_mix_image_formats(tmp_path):
    png = encoded(picture(16, 16), "PNG")
    tar(tmp_path / "0.tar", {**samples([0, 1]), "x.png": png, "x.cls": b"2"})
    tar(tmp_path / "1.tar", {"y.png": png, "y.cls": b"3"})
    assert columns(quietly(tmp_path)) == {"jpg": [*JPEGS[:2], png, png], "cls": [0, 1, 2, 3]}


def test_nan_and_nulls(tmp_path, parquet):
    shard = tar(tmp_path / "a.tar", {"0.json": b'{"score": NaN, "box": [Infinity, 1]}'})
    assert columns(pack(shard)) == {"json": [{"score": None, "box": [None, 1]}]}
    path = parquet("a.parquet", x=[[1, 2]], note=[[None, None], "string"], meta=[[{"a": np.nan}, {"a": 1.0}]])
    assert columns(pack(path)) == {"x": [1, 2], "note": [None, None], "meta": [{"a": None}, {"a": 1.0}]}


def test_a_list_in_a_txt_file(tmp_path):
    write(write(tmp_path, ["a.jpg", "my cat.jpg"]), {"val.txt": "a.jpg 4\nmy cat.jpg 0\n"})
    assert columns(quietly(tmp_path / "val.txt")) == {
        "image": JPEGS[:2],
        "label": [4, 0],
        "path": ["a.jpg", "my cat.jpg"],
    }


@pytest.mark.parametrize(("name", "step"), [("a.zip", "extract it"), ("a.xlsx", "CSV")])
def test_other_files_get_the_next_step(tmp_path, name, step):
    with pytest.raises(ValueError, match=f"^{name}: .*{step}"):
        pack(write(tmp_path, {name: "{}"}) / name)


def test_a_huge_member_is_refused_before_it_is_read(tmp_path, monkeypatch):
    header = tarfile.TarInfo("0.jpg")
    header.size = 1 << 30
    path = write(tmp_path, {"a.tar.gz": gzip.compress(header.tobuf() + bytes(1 << 20))}) / "a.tar.gz"
    with pytest.raises(ty.SchemaError, match="^a.tar.gz: sample '0': with 0.jpg .*512 MiB"):
        pack(path)  # Reading on would find it cut.
    header.type = tarfile.GNUTYPE_LONGNAME
    with pytest.raises(ty.CorruptError, match="^a.tar.gz: a header .*limit"):
        pack(write(tmp_path, {"a.tar.gz": gzip.compress(header.tobuf())}))
    monkeypatch.setattr("tensoryard.packing.sources._tar_samples.MOST_SAMPLE_BYTES", 5000)
    members = {"x.flv": bytes(1 << 20), "y.flv": b"y"}
    packed, (skipped,) = skipping(tar(tmp_path / "b.tar.gz", members, "w:gz"))
    assert packed["flv"] == [b"y"] and skipped.startswith("b.tar.gz, sample 'x'")
    assert columns(quietly(tar(tmp_path / "b.tar", members)))["flv"] == list(members.values())
    noise = {"x.flv": np.random.default_rng(0).bytes(9000)}
    assert columns(quietly(tar(tmp_path / "c.tar.gz", noise, "w:gz")))["flv"] == list(noise.values())
