"""`fields`, `classes`, `map`, `metadata`, `progress` and `sources.List`, from Python and the command line."""

import json
import os
import random
import struct
import zlib

import numpy as np
import pytest
from click.testing import CliRunner

import tensoryard as ty
from tensoryard import sources
from tensoryard.cli import main
from tests.packing.support import (
    JPEGS,
    columns,
    mask_file,
    npy,
    pack,
    quietly,
    refused,
    samples,
    skipping,
    tar,
    write,
)
from tests.samples import same

TEXTS = [{"id": n, "text": "word " * (n % 5)} for n in range(100)]


def run(*arguments, code=0):
    result = CliRunner().invoke(main, ["pack", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def tokenise(record):
    return {"tokens": [len(word) for word in record["text"].split()]} if record["text"] else None


def test_fields_choose_and_order_columns(tmp_path):
    np.savez(tmp_path / "a.npz", x=[1, 2], odd=np.ones(3), y=[3, 4])
    records = [{"x": 1, "odd": object(), "y": 3}, {"x": 2, "y": 4}]
    for source in tmp_path / "a.npz", records, iter(records), pack(records, fields=["x", "y"]):
        assert list(columns(quietly(source, fields=["y", "x"])).items()) == [("y", [3, 4]), ("x", [1, 2])]
    table = pack(tmp_path / "a.npz", {"x": ty.Array("int8")}, fields=["y", "x"])
    assert table.schema == {"y": ty.Array("int64"), "x": ty.Array("int8")}
    assert columns(pack([(1.5, 7)], fields="label")) == {"label": [7]}
    shard = tar(tmp_path / "a.tar", samples([3]))
    assert columns(pack(shard, fields=["__key__", "cls"])) == {"__key__": ["0003"], "cls": [3]}
    with pytest.raises(ty.SchemaError, match=r"no field 'label'; its fields are \['jpg', 'cls'\]"):
        pack(shard, fields=["label"])


def test_classes_number_the_labels_of_any_source(tmp_path):
    shard = tar(tmp_path / "a.tar", {"0.cls": b"eel", "1.cls": b"cat"})
    named = pack([{"label": 1}, {"label": 0}], metadata={"classes": ["cat", "eel"]})
    for source in shard, named, [(0.5, "eel"), (0.5, "cat")], iter([{"label": 2}, {"label": 0}]):
        table = pack(source, classes=["cat", "dog", "eel"], workers=1)
        assert list(columns(table).values())[-1] == [2, 0] and table.metadata["classes"] == [
            "cat",
            "dog",
            "eel",
        ]
    made = pack(["eel"], map=lambda name: {"label": [name, "cat"]}, classes=["cat", "eel"])
    assert columns(made) == {"label": [[1, 0]]}


def test_a_text_label_gets_the_name_of_its_class():
    class Pets(list):
        classes = ("cat", "dog")

    schema = {"x": ty.Array("int64"), "label": ty.Text()}
    for source in Pets([(5, 1)]), pack(Pets([{"x": 5, "label": 1}])):
        assert columns(pack(source, schema)) == {"x": [5], "label": ["dog"]}


def test_an_unknown_class_is_a_bad_input(tmp_path):
    write(tmp_path, ["cat/a.jpg", "dog/a.jpg"])
    with pytest.raises(ty.SchemaError, match="^cat/a.jpg: the label 'cat' is not among"):
        pack(tmp_path, classes=["ant", "dog"])
    with pytest.warns(UserWarning, match="1 input was left out"):
        assert columns(pack(tmp_path, classes=["dog"], on_error="skip"))["label"] == [0]


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"classes": ["a", "a"]}, ValueError, "'a' 2 times"),
        ({"encoding": "klingon"}, ValueError, "name of one"),
        ({"pixels": "raw"}, ty.SchemaError, "native"),
        ({"classes": "a,b"}, TypeError, "list of names"),
        ({"classes": ["a"]}, ty.SchemaError, "numbers the field 'label'"),
        ({"fields": []}, ValueError, "fields is empty"),
        ({"fields": ["id"], "schema": {"text": ty.Text()}}, ty.SchemaError, "fields leaves them out"),
        ({"map": "lower"}, TypeError, "function of one record"),
        ({"map": lambda record: None}, ty.SchemaError, "None for all the first"),
        ({"map": lambda record: [record, record]}, ty.SchemaError, "^item 0: .*one record.*not a list"),
        ({"map": lambda record: iter([record])}, ty.SchemaError, "one record"),
        ({"map": lambda record: {"t": []}}, ty.SchemaError, "'t' is an empty list.*schema"),
        ({"metadata": {"a": object()}}, ty.SchemaError, "metadata"),
    ],
)
def test_bad_options_are_named(options, error, cause):
    with pytest.raises(error, match=cause):
        pack(TEXTS, **options)


def test_map_runs_on_the_workers_and_may_drop(tmp_path, small_pieces):
    path = write(tmp_path, {"a.jsonl": "\n".join(map(json.dumps, TEXTS))}) / "a.jsonl"
    expected = {"tokens": [[4] * (n % 5) for n in range(100) if n % 5]}
    for source in path, TEXTS, iter(TEXTS), pack(TEXTS):
        assert columns(pack(source, map=tokenise, workers=2)) == expected
    narrow = {"tokens": ty.Array("uint16", (None,))}
    assert pack(path, narrow, map=tokenise, fields=["text"]).schema == narrow
    for source in path, iter(TEXTS):
        assert os.getpid() not in columns(pack(source, map=lambda _: os.getpid(), workers=1))["data"]


def test_the_ids_of_texts_are_not_taken_for_images_nearby(tmp_path):
    write(write(tmp_path, ["images/1.jpg"]), {"a.jsonl": "\n".join(map(json.dumps, TEXTS))})
    assert len(quietly(tmp_path / "a.jsonl", map=tokenise)) == 80


def test_no_records_never_replace_a_table(tmp_path):
    ty.pack(TEXTS, tmp_path, workers=0)
    schema = {"id": ty.Array("int64")}
    with pytest.raises(ty.SchemaError, match="None for all 100 inputs"):
        ty.pack(TEXTS, tmp_path, schema, 0, "overwrite", map=lambda record: None)
    with pytest.raises(ty.SchemaError, match="no records, and would replace"):
        ty.pack(iter([]), tmp_path, schema, 0, "overwrite")
    assert len(ty.open(tmp_path)) == 100


def test_map_gets_the_same_plain_values_from_every_format(tmp_path):
    pa, pq, datasets = map(pytest.importorskip, ["pyarrow", "pyarrow.parquet", "datasets"])
    row = {"ids": [10, 11, 12], "n": 1, "w": [[0.5], [1.5]]}
    arrays = {"ids": np.array([row["ids"]], np.int32), "n": [1], "w": np.array([row["w"]], np.float32)}
    np.savez(tmp_path / "a.npz", **arrays)
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    members = {f"0.{name}.npy": npy(np.array(value)) for name, value in row.items()}
    write(tmp_path, {"a.jsonl": json.dumps(row)})
    dataset = datasets.Dataset.from_list([row])
    files = [tmp_path / name for name in ("a.jsonl", "a.parquet", "a.npz")]
    for source in (
        *files,
        tar(tmp_path / "a.tar", members),
        dataset,
        dataset.with_format("torch"),
        pack([row]),
    ):
        table = pack(source, map=lambda record: {"seen": repr(list(record.values()))})
        assert table[0]["seen"] == repr(list(row.values()))
    assert columns(pack(files[1], map=lambda r: {"tokens": r["ids"] + [2]})) == {"tokens": [[10, 11, 12, 2]]}
    assert pack(files[2], map=lambda record: record).schema == pack(files[2]).schema
    wider = pack(files[2], map=lambda r: {"ids": [2**40], "w": [[0.1]]}).schema
    assert wider == {"ids": ty.Array("int64", 1), "w": ty.Array("float64", (1, 1))}


def test_map_gets_nulls_from_every_format(tmp_path):
    pa, pq = map(pytest.importorskip, ["pyarrow", "pyarrow.parquet"])
    rows = [{"text": "a b c d", "n": 1}, {"text": "e f g h", "n": None}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    write(tmp_path, {"a.jsonl": "\n".join(map(json.dumps, rows)), "a.csv": "text,n\na b c d,1\ne f g h,\n"})
    for source in *tmp_path.iterdir(), pack(rows):
        assert columns(quietly(source, map=lambda row: {"n": row["n"] or 0})) == {"n": [1, 0]}
        assert columns(quietly(source)) == {"text": ["a b c d", "e f g h"], "n": [1, None]}


def test_sorted_and_numeric_classes_from_any_source(tmp_path):
    shard = tar(tmp_path / "a.tar", {"0.cls": b"10", "1.cls": b"9"})
    for source in shard, [(0.5, "10"), (0.5, "9")], pack([{"label": "10"}, {"label": "9"}]):
        table = quietly(source, classes="sorted")
        assert list(columns(table).values())[-1] == [0, 1] and table.metadata == {"classes": ["10", "9"]}
        assert list(columns(quietly(source, classes="numeric")).values())[-1] == [10, 9]
    with pytest.raises(ValueError, match="read only once"):
        pack(iter([{"label": "a"}]), classes="sorted")


def test_a_random_map_does_not_depend_on_the_workers():
    one, other = (columns(pack(pack(TEXTS), map=lambda _: random.random(), workers=n)) for n in (0, 2))
    assert one == other and len(set(one["data"])) == 100


def test_map_gets_images_as_files_and_they_stay_so(tmp_path):
    write(tmp_path, ["cat/a.jpg", "dog/a.jpg"])
    table = pack(tmp_path, map=lambda record: {**record, "size": len(record["image"])})
    assert columns(table)["image"] == JPEGS[:2] and columns(table)["size"] == [len(f) for f in JPEGS[:2]]
    assert table.schema["image"] == ty.Image(size=(16, 16)) and table.metadata == {"classes": ["cat", "dog"]}


def test_an_error_in_map_is_a_bad_input():
    with pytest.warns(UserWarning, match="item 0: ZeroDivisionError"):
        assert len(pack(TEXTS, map=lambda record: 1 / record["id"], on_error="skip")) == 99
    assert len(pack(iter(range(500)), map=lambda n: n if n > 400 else None)) == 99


def test_metadata_and_progress(capsys):
    seen = []
    table = pack(
        TEXTS, map=tokenise, metadata={"tokenizer": "gpt2"}, progress=lambda *both: seen.append(both)
    )
    assert table.metadata == {"tokenizer": "gpt2"} and (seen[0], seen[-1]) == ((0, 100), (100, 100))
    assert capsys.readouterr().err == ""
    pack(TEXTS, progress=True)
    assert "#] 100/100" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "text", "image", "label"),
    [
        ("a.txt", "1.jpg 7\n0.jpg 3\n", 0, 1),
        ("a.txt", "7\t1\t0\n3\t0\t1\n", 1, 0),
        ("a.csv", "Title\nx,y,label,z\n0,1,a,7\n1,0,b,3\n", "y", "z"),
        ("a.csv", "x,y,label,z\n0,1,a,7\n1,0,b,3\n", 1, -1),
        ("a.jsonl", '{"x": 0, "y": 1, "z": 7}\n{"x": 1, "y": 0, "z": 3}', "y", 2),
    ],
)
def test_a_list_as_the_user_describes_it(tmp_path, name, text, image, label):
    write(write(tmp_path, ["b/c/d/0.jpg", "b/c/d/1.jpg", "0.jpg", "1.jpg"]), {name: text})
    packed = columns(quietly(sources.List(tmp_path / name, image=image, label=label, root="b/c/d")))
    assert (packed["image"], packed["label"]) == (JPEGS[1::-1], [7, 3])


def test_a_wrong_description_of_a_list_is_named(tmp_path):
    path = write(tmp_path, {"0.jpg": JPEGS[0], "a.csv": "file,kind\n0.jpg,a\n"}) / "a.csv"
    for options, error, cause in [
        ({"image": "photo"}, ty.SchemaError, "no column 'photo'"),
        ({"label": 2}, ty.SchemaError, r"no column 2; its columns are \['file', 'kind'\]"),
        ({"root": "elsewhere"}, FileNotFoundError, "such as '0.jpg', is in .*elsewhere"),
        ({"image": "kind"}, FileNotFoundError, "such as 'a'"),
    ]:
        with pytest.raises(error, match=cause):
            pack(sources.List(path, **options))


def test_the_command_line_has_the_same_options(tmp_path):
    write(
        tmp_path, {"x/y/0.jpg": JPEGS[0], "a.txt": "0.jpg eel 5\n", "names.txt": "cat\r\nbig dog\r\neel\r\n"}
    )
    for number, classes in enumerate(["cat,big dog,eel", tmp_path / "names.txt", tmp_path / "0"]):
        flags = ["--image", 0, "--label", 1, "--root", "x/y", "--fields", "label,image", "--workers", 0]
        run(
            tmp_path / "a.txt", tmp_path / str(number), *flags, "--classes", classes, "--metadata", '{"a": 1}'
        )
        table = ty.open(tmp_path / str(number))
        assert columns(table) == {"label": [2], "image": JPEGS[:1]}
        assert table.metadata == {"classes": ["cat", "big dog", "eel"], "a": 1}
    assert "no JSON object" in run(tmp_path, tmp_path / "b", "--metadata", "a=1", code=2).stderr
    assert "Missing argument 'DST'" in run(tmp_path, code=2).stderr


def test_masks_from_the_command_line(tmp_path):
    write(
        tmp_path,
        {"a.jpg": JPEGS[0], "m.png": mask_file([[0, 3] * 8] * 16), "a.csv": "image,seg\na.jpg,m.png\n"},
    )
    for mode in "create", "append":
        result = run(tmp_path / "a.csv", tmp_path / "t", "--mask", "seg", "--mode", mode, "--workers", 0)
        assert result.stderr == "" and ty.open(tmp_path / "t")[-1]["seg"].tolist() == [[0, 3] * 8] * 16
    write(tmp_path, {"m.png": mask_file(np.full((16, 16), 3))})
    run(tmp_path / "a.csv", tmp_path / "small", "--mask", "seg", "--max-side", 2, "--workers", 0)
    assert ty.open(tmp_path / "small")[0]["seg"].tolist() == [[3, 3], [3, 3]]
    assert "--picture seg" in run(tmp_path / "a.csv", "--dry-run", code=1).stderr
    assert "seg: Image()" in run(tmp_path / "a.csv", "--dry-run", "--picture", "seg").stdout
    assert "no field 'mask'" in run(tmp_path / "a.csv", "--dry-run", "--mask", "mask", code=1).stderr


def test_a_dry_run_tells_how_the_source_is_understood(tmp_path):
    root = write(
        tmp_path / "pets", {"1/a.jpg": JPEGS[0], "1/a.txt": "x", "2/a.jpg": JPEGS[1], "2/b.jpg": "?"}
    )
    assert "--classes numeric" in run(root, "--dry-run", code=1).stderr
    facts = json.loads(run(root, tmp_path / "table", "--dry-run", "--json", "--classes", "sorted").stdout)
    assert (facts["format"], facts["inputs"], facts["classes"]) == ("images", 3, ["1", "2"])
    assert facts["fields"] == {"image": "Image()", "label": "Array('int64')", "path": "Text()"}
    assert facts["records"]["2/a.jpg"] == {"image": "16 x 16 pixels", "label": 1, "path": "2/a.jpg"}
    assert [entry[:9] for entry in facts["left out"]] == ["1 .txt ca", "2/b.jpg, "]
    assert os.listdir(tmp_path) == ["pets"]
    assert "format: images" in run(root, "--dry-run", "--classes", "numeric").stdout


def test_a_dry_run_looks_only_at_a_part_of_a_large_source(tmp_path, monkeypatch):
    monkeypatch.setattr("tensoryard.packing._preview.MOST_INPUTS", 10)
    write(tmp_path, [f"images/{name}/{n}.jpg" for name in "abc" for n in range(12)])
    write(tmp_path, {"a.csv": "a/0.jpg,x\nb/0.jpg,y\n" * 150 + '"'})
    for source, classes in ("images", ["a", "b", "c"]), ("a.csv", ["x", "y"]):
        facts = json.loads(run(tmp_path / source, "--dry-run", "--json").stdout)
        assert facts["classes"] == classes and "only a part" in facts["inputs"]
    facts = json.loads(run(tmp_path / "images/*/*.jpg", "--dry-run", "--json").stdout)
    assert len(facts["classes"]) == 1 and "only a part" in facts["inputs"]


def test_coco_from_its_path_and_through_map(tmp_path):
    square = {"category_id": 3, "bbox": [1, 2, 3, 4], "segmentation": [[1, 2, 4, 2, 4, 6, 1, 6]]}
    coco = {
        "images": [{"id": n, "file_name": f"{n}.jpg", "height": 16, "width": 16} for n in range(2)],
        "categories": [{"id": 3, "name": "cat"}],
        "annotations": [{"image_id": 1, "iscrowd": crowd, **square} for crowd in (0, 1)],
    }
    path = write(write(tmp_path / "a", ["0.jpg", "1.jpg"]), {"_annotations.coco.json": json.dumps(coco)})
    refused("COCO's layout; pack .*_annotations.coco.json", path)
    path /= "_annotations.coco.json"
    table = quietly(path)
    assert columns(table)["labels"] == [[], [3]]
    assert same(list(quietly(path, copy=False)), list(table))
    mapped = quietly(sources.Coco(path), map=lambda record: record)
    assert mapped.schema == table.schema and same(list(mapped), list(table))
    run(path, tmp_path / "b", "--images", path.parent, "--crowds", "--workers", 0)
    assert ty.open(tmp_path / "b")[1]["labels"].tolist() == [3, 3]


def test_native_pixels_from_every_source(tmp_path):
    pa, pq = map(pytest.importorskip, ["pyarrow", "pyarrow.parquet"])
    numbers = np.arange(64).reshape(8, 8) * 250
    png = mask_file(numbers, "I;16")
    write(tmp_path, {"scans/0.png": png, "a.csv": "image\nscans/0.png\n"})
    pq.write_table(pa.table({"image": [{"bytes": png, "path": None}]}), tmp_path / "a.parquet")
    paths = [tmp_path / name for name in ("scans", "a.csv", "a.parquet")]
    for source in *paths, tar(tmp_path / "a.tar", {"0.png": png}), [tmp_path / "scans/0.png"]:
        with pytest.raises(ty.SchemaError, match="pixels="):
            pack(source)
        assert next(iter(quietly(source, pixels="native")[0].values())).tolist() == [numbers.tolist()]
    assert "pixels" in run(paths[0], tmp_path / "table", code=1).stderr
    run(paths[0], tmp_path / "table", "--pixels", "native", "--workers", 0)
    assert ty.open(tmp_path / "table")[0]["image"].tolist() == [numbers.tolist()]


def test_an_image_of_one_endless_column_is_a_bad_input(tmp_path):
    header = struct.pack(">4sIIBBBBB", b"IHDR", 1, 2**27, 1, 0, 0, 0, 0)
    png = mask_file([[0]], "L")
    png = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    _, (skipped,) = skipping(write(tmp_path, {"long.png": png, "0.jpg": JPEGS[0]}))
    assert skipped.startswith("long.png, field 'image'")
