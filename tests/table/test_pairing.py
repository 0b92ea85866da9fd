"""with_columns beside tables that several ranks wrote."""

import pytest

import tensoryard as ty
from tests.launch import run_ranks
from tests.samples import numbers


def predict(rank, folder):
    for name, with_ids in [("a", False), ("b", False), ("identified", True)]:
        writer = ty.RankWriter(folder / name, {name: ty.Array("int64")})
        for batch in ty.Loader(numbers(8), 2):
            writer.put_batch({name: batch["x"]}, ids=batch.ids if with_ids else None)
        writer.gather()


def test_records_in_the_order_of_their_ranks_are_not_paired_with_a_dataset(tmp_path):
    run_ranks(predict, 2, tmp_path)
    dataset, (a, b, identified) = numbers(8), (ty.open(tmp_path / name) for name in ("a", "b", "identified"))
    for one, other in [
        (dataset, a),
        (a, dataset),
        (identified, a),
        (dataset, a.rename({"a": "c"})),
        (dataset, ty.concat([a])),
        (a.with_columns(b).drop(["a"]), dataset),
    ]:
        with pytest.raises(ty.MismatchError, match="ids=batch.ids"):
            one.with_columns(other)
    in_order = a.select(a.take(range(8))["a"].argsort())
    for pairs in (a.with_columns(b), dataset.with_columns(identified), dataset.with_columns(in_order)):
        first, second = pairs.take(range(8)).values()
        assert first.tolist() == second.tolist()
