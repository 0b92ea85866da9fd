"""Parquet files and Hugging Face Datasets."""

import datetime
import importlib.util
import io
import json
import wave

import numpy as np
import pytest

import tensoryard as ty
from tests.packing.support import JPEGS, columns, pack, pieces, quietly, skipping
from tests.samples import same
from tests.support import flip_bit, require


@pytest.fixture
def pa():
    require(importlib.util.find_spec("pyarrow"), "pip install pyarrow")
    import pyarrow.parquet

    return pyarrow


@pytest.fixture
def write(pa, tmp_path):
    def write(content, name="a.parquet", **options):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        pa.parquet.write_table(pa.table(content), tmp_path / name, **options)
        return tmp_path / name

    return write


@pytest.fixture
def datasets(monkeypatch):
    require(importlib.util.find_spec("datasets"), "pip install datasets")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    import datasets

    return datasets


def test_each_column_type(pa, write):
    cases = {
        "int": ([1, 2], pa.int16(), ty.Array("int16")),
        "flag": ([True, False], pa.bool_(), ty.Array("bool")),
        "text": (["é", ""], pa.large_string(), ty.Text()),
        "coded": (["a", "a"], pa.dictionary(pa.int8(), pa.string()), ty.Text()),
        "blob": ([b"a", b""], pa.binary(), ty.Bytes()),
        "fixed": ([[1.5], [2.5]], pa.list_(pa.float32(), 1), ty.Array("float32", 1)),
        "a.b": ([[1, 2], [3, 4]], None, ty.Array("int64", 2)),
        "tokens": ([[1, 2, 3], []], pa.list_(pa.int32()), ty.Array("int32", (None,))),
        "boxes": ([[], [[1, 2], [3, 4]]], None, ty.Array("int64", (None, 2))),
        "words": ([["a"], []], None, ty.Json()),
        "meta": ([{"a": [1], "b": None}, None], None, ty.Json()),
    }
    content = {name: pa.array(values, kind) for name, (values, kind, _) in cases.items()}
    content["image"] = [{"bytes": jpeg, "path": None} for jpeg in JPEGS[:2]]
    content["day"] = [datetime.date(2024, 1, 2)] * 2
    content["tensor"] = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12).reshape(2, 2, 3))
    packed = columns(table := pack(write(content, row_group_size=2)))
    for name, (values, _, field) in cases.items():
        assert table.schema[name] == field and same(packed[name], values)
    assert table.schema["image"] == ty.Image(size=(16, 16)) and packed["image"] == JPEGS[:2]
    assert packed["day"] == ["2024-01-02"] * 2 and packed["tensor"] == np.arange(12).reshape(2, 2, 3).tolist()


def test_a_list_that_is_longer_only_far_down_is_variable(write):
    table = pack(write({"x": [[1, 2]] * 3000 + [[3]]}, row_group_size=2000))
    assert table.schema == {"x": ty.Array("int64", (None,))} and table[-1]["x"].tolist() == [3]


def test_one_file_is_packed_in_parallel(write, small_pieces):
    path = write({"x": range(1000), "y": [[n] * (n % 3) for n in range(1000)]}, row_group_size=100)
    assert len(pieces(path)) == 10
    assert columns(pack(path, workers=2)) == {
        "x": list(range(1000)),
        "y": [[n] * (n % 3) for n in range(1000)],
    }


def test_a_failure_on_one_thread_leaves_nothing(write, tmp_path, small_pieces):
    path = write({"x": [[1, 2]] * 2500 + [[300]] + [[3]] * 2499}, row_group_size=100)
    with pytest.raises(ty.SchemaError, match="^a.parquet, row 2500, field 'x': the value 300"):
        ty.pack(path, tmp_path / "table", {"x": ty.Array("uint8", (None,))}, workers=4)
    assert list((tmp_path / "table").iterdir()) == []


def test_a_null_is_named_or_skipped(write):
    x, text, lists = [2**60 + n for n in range(500)], ["a"] * 500, [[1, 2]] * 500
    x[123], text[123], text[124], lists[400], lists[499] = None, None, None, [1, None], None
    path = write({"x": x, "text": text, "lists": lists}, row_group_size=100)
    schema = {"x": ty.Array("int64"), "text": ty.Text(), "lists": ty.Array("int64", 2)}
    with pytest.raises(ty.SchemaError, match="^a.parquet, row 123: field 'x' is null.*ty.Optional"):
        pack(path, schema)
    packed, skipped = skipping(path, schema)
    assert packed["x"] == [x[n] for n in range(500) if n not in (123, 124, 400, 499)]
    assert [entry[:18] for entry in skipped] == [f"a.parquet, row {n}" for n in (123, 124, 400, 499)]
    assert columns(pack(path, {"x": ty.Json()})) == {"x": x}


def test_images_with_only_a_path(write, tmp_path):
    (tmp_path / "a.jpg").write_bytes(JPEGS[0])
    files = [
        {"bytes": None, "path": "a.jpg"},
        {"bytes": None, "path": "b.jpg"},
        {"bytes": JPEGS[1], "path": "a.jpg"},
    ]
    path = write({"image": files}, "data/a.parquet")
    with pytest.raises(FileNotFoundError, match="^a.parquet, row 1: .*'b.jpg'"):
        pack(path)
    assert skipping(path)[0] == {"image": JPEGS[:2]}


def test_a_column_that_no_field_holds_can_be_left_out(write):
    path = write({"x": [1], "frames": [{"a": b"a"}]})
    with pytest.raises(ty.SchemaError, match="a.parquet: column 'frames'.*schema="):
        pack(path)
    assert columns(pack(path, {"x": ty.Array("int8")})) == {"x": [1]}


def test_bad_files_are_named_or_skipped(pa, write, tmp_path):
    whole = write({"x": [1]}, "0.parquet").read_bytes()
    (tmp_path / "1.parquet").write_bytes(whole[:-20])
    write({"y": [1]}, "2.parquet")
    write({"x": [1], "y": [1]}, "3.parquet")
    path = write({"x": [2, 3, 4]}, "4.parquet", row_group_size=1, write_page_checksum=True)
    flip_bit(path, pa.parquet.read_metadata(path).row_group(1).column(0).data_page_offset - 1)
    with pytest.raises(ty.CorruptError, match="^1.parquet: .*no Parquet file"):
        pack(tmp_path)
    packed, skipped = skipping(tmp_path)
    assert packed == {"x": [1, 2, 4]}
    places = ["1.parquet", "2.parquet", "3.parquet", "4.parquet, rows 1 to 1"]
    assert [entry.partition(":")[0] for entry in skipped] == places


def pets(datasets, names=("cat", "dog")):
    features = {
        "image": datasets.Image(),
        "label": datasets.ClassLabel(names=list(names)),
        "tokens": datasets.Sequence(datasets.Value("int32")),
        "mask": datasets.Array2D((2, 2), "uint8"),
    }
    content = {
        "image": JPEGS,
        "label": [0, 1] * 3,
        "tokens": [[7] * n for n in range(6)],
        "mask": [[[n, 0], [0, n]] for n in range(6)],
    }
    return datasets.Dataset.from_dict(content, datasets.Features(features)), content


def test_a_hugging_face_dataset(datasets):
    dataset, content = pets(datasets)
    table = pack(dataset.select([5, 0, 3]), workers=2)
    assert columns(table) == {name: [values[n] for n in (5, 0, 3)] for name, values in content.items()}
    assert table.metadata == {"classes": ["cat", "dog"]} and table.schema["mask"] == ty.Array("uint8", (2, 2))
    assert list(pack(dataset.with_format("torch", ["label"])).schema) == ["label"]
    doubled = dataset.with_transform(lambda batch: {"label": [2 * n for n in batch["label"]]})
    assert columns(pack(doubled)) == {"label": [0, 2] * 3}
    with pytest.raises(TypeError, match="one split.*train"):
        pack(datasets.DatasetDict(train=dataset))


def test_a_hugging_face_repository(datasets, tmp_path):
    dataset, content = pets(datasets)
    (tmp_path / "data").mkdir()
    for name in "README.md", ".gitattributes", "teaser.jpg":
        (tmp_path / name).write_bytes(JPEGS[0])
    for n in range(2):
        dataset.shard(2, n, contiguous=True).to_parquet(tmp_path / f"data/train-0000{n}-of-00002.parquet")
    table = pack(tmp_path)
    assert columns(table) == content and table.metadata == {"classes": ["cat", "dog"]}
    pets(datasets, ["dog", "cat"])[0].to_parquet(tmp_path / "data/test-00000-of-00001.parquet")
    with pytest.raises(ValueError, match="more than one split"):
        pack(tmp_path)
    with pytest.raises(ty.MismatchError, match="different classes"):
        pack(tmp_path / "**")
    assert len(pack(tmp_path / "data/train-*")) == 6


def test_hive_partitions_are_fields(pa, tmp_path):
    content = {"x": [1, 2, 3], "label": [0, 2, 10], "code": ["007", "7", "a/é"]}
    pa.parquet.write_to_dataset(pa.table(content), tmp_path, partition_cols=["label", "code"])
    assert columns(pack(tmp_path, workers=2)) == content and len(pieces(tmp_path)) == 3
    assert columns(pack(tmp_path, {"label": ty.Array("int8")})) == {"label": [0, 2, 10]}
    unlabelled = pa.table({"x": [4], "label": pa.array([None], pa.int64()), "code": ["b"]})
    pa.parquet.write_to_dataset(unlabelled, tmp_path, partition_cols=["label", "code"])
    assert columns(pack(tmp_path))["label"] == [0, 2, 10, None]


def test_jagged_lists_are_json(write):
    content = {"polygons": [[[1, 2]], [[1, 2], [3, 4, 5]]], "grids": [[[1], [2]], [[1, 2]]]}
    table = pack(write(content))
    assert table.schema == {"polygons": ty.Json(), "grids": ty.Array("int64", (None, None))}
    assert columns(table) == content
    path = write({"x": [[[1]], [[1, 2]]] * 600 + content["polygons"]})
    with pytest.raises(ty.SchemaError, match="row 1201: the lists in field 'x' differ.*ty.Json"):
        pack(path)


def test_a_null_in_a_list_far_down_names_its_way_out(write):
    path = write({"tokens": [[1, 2, 3]] * 5000 + [[1, None]]})
    with pytest.raises(ty.SchemaError, match=r"row 5000.*null among its numbers.*ty\.Json"):
        pack(path, {"tokens": ty.Array("int64", (None,))})
    assert pack(path, {"tokens": ty.Json()})[5000] == {"tokens": [1, None]}


def test_tables_in_memory_and_saved_datasets_get_a_remedy(pa, datasets, tmp_path):
    table = pa.table({"x": [1, 2], "y": [3, 4]})
    for source in table, table.to_batches()[0], table.to_pandas():
        with pytest.raises(TypeError, match="not the columns.*Parquet"):
            pack(source)
    content = {"polygons": [[[1, 2], [3]]]}
    datasets.Dataset.from_dict(content).save_to_disk(tmp_path)
    with pytest.raises(ValueError, match="load_from_disk"):
        pack(tmp_path)
    assert columns(pack(datasets.load_from_disk(tmp_path))) == content


def test_dates_in_int96_beyond_what_nanoseconds_hold(pa, write):
    days = [datetime.datetime(9999, 12, 31), datetime.datetime(1, 1, 1), None]
    exact = pa.array([1_700_000_000_123_456_789] * 3, pa.timestamp("ns"))
    path = write({"day": days, "exact": exact}, use_deprecated_int96_timestamps=True, row_group_size=2)
    assert columns(pack(path)) == {
        "day": ["9999-12-31 00:00:00.000000", "0001-01-01 00:00:00.000000", None],
        "exact": ["2023-11-14 22:13:20.123456789"] * 3,
    }


def test_nulls_far_down_are_found_by_the_footer(write):
    file = {"bytes": b"a", "path": None}
    content = {"x": [1] * 3000 + [None], "ids": [[1], []] * 1500 + [None], "file": [file] * 3000 + [None]}
    table = pack(write({**content, "whole": [[1], []] * 1500 + [[]]}, row_group_size=1100))
    assert [isinstance(field, ty.Optional) for field in table.schema.values()] == [True, True, True, False]
    assert [table[-1][name] for name in content] == [None] * 3


def test_chats_with_nulls_and_lists_of_images(datasets, tmp_path):
    turn = {"role": datasets.Value("string"), "content": datasets.Value("string")}
    features = {"images": [datasets.Image()], "cover": datasets.Image(), "turns": [turn]}
    features |= {"system": datasets.Value("string"), "score": datasets.Value("float32")}
    content = {
        "images": [JPEGS[:2], [], None],
        "cover": [None, JPEGS[2], None],
        "turns": [[{"role": "user", "content": "Hello"}], [{"role": "user", "content": None}], None],
        "system": [None, "Be brief", None],
        "score": [0.5, None, 1.0],
    }
    dataset = datasets.Dataset.from_dict(content, datasets.Features(features))
    dataset.to_parquet(tmp_path / "chats.parquet")
    for source in dataset, tmp_path / "chats.parquet":
        table = quietly(source)
        assert table.schema["images"] == ty.Optional(ty.ListOf(ty.Image())) and columns(table) == content
        (batch,) = ty.Loader(table, 3)
        assert [image.shape for image in batch["images"][0]] == [(3, 16, 16)] * 2
        assert batch["images"][1:] == [[], None] and batch["system"] == content["system"]
        seen = []
        pack(source, {"n": ty.Array("int64")}, map=lambda row, seen=seen: seen.append(row) or {"n": 0})
        assert seen == [dict(zip(content, row)) for row in zip(*content.values())]


def test_audio_keeps_the_rate_of_its_feature(pa, tmp_path):
    pytest.importorskip("av")
    with wave.open(sound := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(1600))
    info = {"info": {"features": {"audio": {"_type": "Audio", "sampling_rate": 16000}}}}
    table = pa.table({"audio": [{"bytes": sound.getvalue(), "path": None}]})
    pa.parquet.write_table(
        table.replace_schema_metadata({"huggingface": json.dumps(info)}), tmp_path / "a.parquet"
    )
    packed = pack(tmp_path)
    assert packed.schema == {"audio": ty.Audio(rate=16000)} and len(packed[0]["audio"]) == 1600
