"""RankWriter in a single process."""

import pickle

import numpy as np
import pytest
import torch

import tensoryard as ty
from tensoryard.ranks import Agreement

SCHEMA = {"x": ty.Array("int64"), "name": ty.Text()}


def batch(*values):
    return {"x": torch.tensor(values, dtype=torch.int64), "name": list(map(str, values))}


def xs(table):
    return [int(record["x"]) for record in table]


def test_records_are_sorted_by_sample_and_kept_in_order_by_rank(tmp_path):
    writer = ty.RankWriter(tmp_path, SCHEMA)
    assert writer.put((0, "0"), id=torch.tensor(7)) == 0
    assert writer.put_batch(batch(1, 2, 3), ids=[7, 9, 2], valid=torch.tensor([True, False, True])) == range(
        1, 3
    )
    assert writer.put_batch(batch(4), ids=np.array([1]), valid=[False]) == range(3, 3)
    assert writer.get(-1) == {"x": 3, "name": "3"}
    gathered = writer.gather()
    for table in gathered, ty.open(tmp_path), pickle.loads(pickle.dumps(gathered)):
        assert (xs(table), table.ids.tolist(), xs(table.of_rank(0))) == ([3, 0, 1], [2, 7, 7], [0, 1, 3])
        assert table.schema == SCHEMA and table.ids.dtype == torch.int64
    assert writer.get(0)["name"] == "0"
    with pytest.raises(ValueError, match="closed"):
        writer.put((0, "0"), id=0)


def test_records_find_their_samples_from_either_side():
    def gathered(*ids):
        writer = ty.RankWriter(None, SCHEMA)
        writer.put_batch(batch(*ids), ids=ids)
        return writer.gather()

    writer = ty.TableWriter(None, {"sample": ty.Array("int64")})
    writer.put_batch({"sample": range(3)})
    dataset, own = writer.close(), gathered(2, 0, 1).of_rank(0)
    assert own.ids.tolist() == [2, 0, 1] and xs(dataset.with_columns(own)) == [0, 1, 2]
    for table in gathered(2, 0, 0), gathered(1), own:
        joined = table.with_columns(dataset)
        assert [record["sample"] for record in joined] == xs(joined) == joined.ids.tolist()
    with pytest.raises(ty.MismatchError, match=r"out of range for 3 samples: \[-1, 3\]"):
        gathered(-1, 0, 3).with_columns(dataset)


def test_bad_input_leaves_nothing_behind():
    writer = ty.RankWriter(None, SCHEMA)
    for put, cause in [
        (lambda: writer.put((0.5, "0")), "record 0, field 'x'"),
        (lambda: writer.put((0, "0"), id=1.5), "sample id is a 64-bit integer, not 1.5"),
        (lambda: writer.put((0, "0"), id=2**63), "64-bit"),
        (lambda: writer.put_batch(batch(1, 2), ids=[1]), r"ids: the shape is \(1,\).* 2 rows"),
        (lambda: writer.put_batch(batch(1, 2), valid=[0, 2]), "valid: the value 2"),
        (lambda: writer.put_batch({"x": [1, 2], "name": ["1"]}, valid=[True, False]), "'name': 1"),
    ]:
        with pytest.raises(ty.SchemaError, match=cause):
            put()
    writer.put((5, "5"), id=0)
    with pytest.raises(ty.SchemaError, match="record 1 has no sample id"):
        writer.put_batch(batch(1))
    with pytest.raises(ValueError, match="dst is 1"):
        writer.gather(dst=1)
    assert xs(writer.gather()) == [5]


def test_modes(tmp_path):
    def gathered(mode, value, id):
        writer = ty.RankWriter(tmp_path, SCHEMA, mode)
        record_id = writer.put((value, ""), id)
        assert writer.get(record_id)["x"] == value
        table = writer.gather()
        assert table.of_rank(0)[record_id]["x"] == value and table.of_rank(0)[0] == writer.get(0)
        return xs(table)

    assert gathered("create", 1, id=5) == [1]
    with pytest.raises(FileExistsError):
        ty.RankWriter(tmp_path, SCHEMA)
    assert gathered("append", 2, id=3) == [2, 1]
    with pytest.raises(ty.SchemaError, match="no sample id"):
        gathered("append", 3, id=None)
    assert gathered("overwrite", 4, id=None) == [4]


@pytest.mark.parametrize("mode", ["create", "append"])
def test_a_gather_that_fails_after_its_commit_repeats_nothing(tmp_path, monkeypatch, mode):
    writer = ty.RankWriter(tmp_path, SCHEMA, mode)
    writer.put((1, ""))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Agreement, "end", lambda *_: 1 / 0)
        writer.gather()
    assert xs(writer.gather()) == [1]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "uint64", "float32", "bfloat16", "complex64"])
def test_shortcuts_for_plain_values_change_no_outcome(dtype):
    def outcome(encode, value):
        try:
            return encode(value)
        except ty.SchemaError as error:
            return str(error)

    square = torch.arange(4).reshape(2, 2).to(getattr(torch, dtype))
    values = [True, 1, -1, 256, 2**63, 2**64, 0.1, 1e300, float("nan"), np.ones((2, 2), ">f4")]
    values += [square, square.T, square[1, 1], square.conj(), square.to("meta"), np.ones((2, 2), "uint16")]
    values += [torch.eye(2).to_sparse(), torch.tensor(1j).conj().imag, torch.ones((), requires_grad=True)]
    for shape in (), (2, 2):
        field = ty.Array(dtype, shape)
        quick, slow = field.encoder(), field.to_cells
        assert [outcome(quick, value) for value in values] == [outcome(slow, value) for value in values]
