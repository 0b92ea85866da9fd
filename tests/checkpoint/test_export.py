"""Weights to Hugging Face's layout, and tables to Parquet and .npz."""

import io
import json

import numpy as np
import PIL.Image
import pytest
import torch
from safetensors.torch import load as load_safetensors

import tensoryard as ty
from tensoryard.storage import open_storage
from tests.checkpoint.support import assert_same, make_model
from tests.cli.test_cli import facts, run

INDEX = "model.safetensors.index.json"


def test_a_folder_is_sharded_cast_and_holds_tied_tensors_once(location):
    weights = {**make_model(0).state_dict(), "count": torch.tensor(3)}
    ty.save({"model": {**weights, "head": weights["0.weight"], "note": "x"}}, source := f"{location}/run")
    out = open_storage(f"{location}/out")
    for name in ("config.json", "model.safetensors", "model-00009-of-00009.safetensors"):
        out.write(name, [b"{}"], 2)
    result = ty.export(source, out.where(), key="model", dtype="bfloat16", max_shard_size=50)
    assert sorted(out.names()) == ["config.json", *result.files] and result.left_out == ["note"]
    expected = {name: value.bfloat16() if name != "count" else value for name, value in weights.items()}
    listing, found = json.loads(out.read(INDEX)), {}
    for shard in result.files[:-1]:
        tensors = load_safetensors(out.read(shard))
        assert len(tensors) == 1 or sum(tensor.nbytes for tensor in tensors.values()) <= 50
        assert {listing["weight_map"][name] for name in tensors} == {shard}
        found |= tensors
    assert_same(sorted(found.items()), sorted(expected.items()))
    assert listing["metadata"]["total_size"] == sum(tensor.nbytes for tensor in expected.values())
    with pytest.raises(ValueError, match="would replace the files that it reads"):
        ty.export(out.where(), out.where())
    assert facts("export", source, f"{out.where()}/", "--key", "model")["files"] == ["model.safetensors"]
    assert sorted(out.names()) == ["config.json", "model.safetensors"]
    ty.export(out.where(), half := f"{location}/half.safetensors", dtype=torch.float16)
    assert_same(ty.load(half)["0.bias"], weights["0.bias"].half())


def test_an_export_writes_no_folder_named_like_a_pickle(tmp_path):
    ty.save({"small": torch.ones(2)}, tmp_path / "run")
    with pytest.raises(ValueError, match="model.pt, as we write no pickles"):
        ty.export(tmp_path / "run", tmp_path / "model.pt")


def test_an_export_never_replaces_its_source_under_another_name(tmp_path):
    weights = {"a": torch.ones(20), "b": torch.zeros(20)}
    torch.save(weights, pickled := tmp_path / "weights.pt")
    ty.export(pickled, tmp_path / "hub", max_shard_size=80)
    (tmp_path / "link").symlink_to("hub")
    with pytest.raises(ValueError, match="would replace the files that it reads"):
        ty.export(tmp_path / "link", tmp_path / "hub", dtype="float16")
    assert_same([ty.load(tmp_path / "hub"), torch.load(pickled)], [weights, weights])


def test_bad_options_write_nothing(tmp_path):
    ty.save({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, tmp_path / "run")
    for options, cause in (
        ({"dtype": "int8"}, "floating-point"),
        ({"max_shard_size": "big"}, "max_shard_size"),
        ({"max_shard_size": 0}, "max_shard_size"),
        ({}, "two tensors are named 'a.b'"),
    ):
        with pytest.raises(ValueError, match=cause):
            ty.export(tmp_path / "run", tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.fixture
def table(location):
    PIL.Image.new("RGB", (5, 4), "red").save(jpeg := io.BytesIO(), "JPEG")
    schema = {
        "score": ty.Array("bfloat16", (2,)),
        "name": ty.Text(),
        "image": ty.Image(size=(4, 5)),
        "boxes": ty.Array("int16", (None, 2, None)),
        "blob": ty.Bytes(),
        "about": ty.Json(),
    }
    with ty.TableWriter(f"{location}/table", schema) as writer:
        for n in range(7):
            image = jpeg.getvalue() if n % 2 else np.full((4, 5, 3), n, np.uint8)
            boxes = np.arange(n * 2 * (n % 3)).reshape(n, 2, n % 3)
            writer.put(
                {
                    "score": [n, 0.5],
                    "name": "é" * n,
                    "image": image,
                    "boxes": boxes,
                    "blob": bytes(n),
                    "about": {"n": n},
                }
            )
    return ty.open(f"{location}/table")


def test_parquet_holds_every_field(table, location):
    parquet, storage = pytest.importorskip("pyarrow.parquet"), open_storage(location)
    assert facts("export", f"{location}/table", f"{location}/t.parquet")["records"] == 7
    rows = parquet.read_table(io.BytesIO(storage.read("t.parquet"))).to_pylist()
    for row, record in zip(rows, table, strict=True):
        pixels = np.array(PIL.Image.open(io.BytesIO(row.pop("image")["bytes"])))
        assert np.array_equal(pixels, record.pop("image").permute(1, 2, 0))
        lists = {name: record[name].tolist() for name in ("score", "boxes")}
        assert {**row, "about": json.loads(row["about"])} == record | lists
    ty.export(table.select([]), f"{location}/t.parquet")
    assert parquet.read_table(io.BytesIO(storage.read("t.parquet"))).shape == (0, 6)


def test_npz_holds_arrays_of_one_shape_text_and_ids(table, location):
    assert "'boxes'" in run("export", f"{location}/table", f"{location}/t.npz", code=1).stderr
    with pytest.raises(ValueError, match=r"\.parquet or \.npz"):
        ty.export(table, f"{location}/t.csv")
    schema = {name: table.schema[name] for name in ("score", "name", "image")}
    with ty.RankWriter(f"{location}/gathered", schema) as writer:
        writer.put_batch(columns := table.take(range(7), schema), ids=torch.arange(7) * 2)
        writer.gather()
    ty.export(f"{location}/gathered", f"{location}/t.npz")
    found = np.load(io.BytesIO(open_storage(location).read("t.npz")))
    assert found["ids"].tolist() == list(range(0, 14, 2)) and found["name"].tolist() == columns["name"]
    assert_same(found["score"], columns["score"].float().numpy())
    assert_same(found["image"], columns["image"].numpy())
