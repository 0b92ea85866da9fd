import json
import shutil
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import tensoryard as ty
from tests.samples import numbers, table_of


def ids(batches):
    return [record for batch in batches for record in batch.ids.tolist()]


def shuffling(table=None, **options):
    return ty.Loader(numbers(12) if table is None else table, 4, **{"order": "random", **options})


def epochs(count):
    loader = shuffling()
    return [ids(loader) for _ in range(count)]


def state_after(steps):
    loader = shuffling()
    list(islice(loader, steps))
    return loader.state_dict()


def test_each_iterator_starts_the_next_epoch():
    loader, expected = shuffling(), epochs(4)
    assert [loader.epoch for _ in loader] == [0, 0, 0]
    assert loader.epoch == 1
    assert ids(islice(loader, 1)) == expected[1][:4]
    assert loader.epoch == 1
    assert ids(loader) == expected[2]
    loader.set_epoch(1)
    assert (loader.epoch, ids(loader)) == (1, expected[1])


def test_a_state_after_the_last_batch_resumes_at_the_next_epoch():
    loader = shuffling()
    loader.load_state_dict(state_after(3))
    assert (loader.epoch, ids(loader)) == (1, epochs(2)[1])


def test_set_epoch_keeps_a_loaded_position_of_that_epoch_only():
    for epoch, expected in [(0, epochs(1)[0][4:]), (1, epochs(2)[1])]:
        loader = shuffling()
        loader.load_state_dict(state_after(1))
        loader.set_epoch(epoch)
        assert ids(loader) == expected
        assert len(loader) == 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"seed": 1}, "seed=0.*seed=1"),
        ({"order": "quasi_random"}, "order"),
        ({"indices": range(12)[::-1]}, "indices"),
        ({"table": numbers(13)}, "records"),
        ({"table": numbers(12).select(range(12)[::-1])}, "records"),
        ({"table": table_of({"x": ty.Array("int64")}, [[1, 0, *range(2, 12)]])}, "records"),
    ],
)
def test_a_state_of_another_loader_is_refused(options, cause):
    with pytest.raises(ty.MismatchError, match=cause):
        shuffling(**options).load_state_dict(state_after(1))


@pytest.mark.parametrize(
    "change", [{"version": 2}, {"segments": [[4, 3]]}, {"segments": [[4]]}, {"segments": 1}]
)
def test_a_foreign_state_is_refused(change):
    with pytest.raises(ty.MismatchError):
        shuffling().load_state_dict({**state_after(1), **change})


def test_records_are_known_by_content_not_by_path_or_parts(tmp_path):
    with ty.TableWriter(tmp_path / "flushed", {"x": ty.Array("int64")}) as writer:
        for piece in np.split(np.arange(12), [5, 6]):
            writer.put_batch([piece])
            writer.flush()
    shutil.move(tmp_path / "flushed", tmp_path / "moved")
    joined = ty.concat([numbers(5), table_of({"x": ty.Array("int64")}, [range(5, 12)])])
    for table in (tmp_path / "moved", joined):
        loader = shuffling(table)
        loader.load_state_dict(state_after(2))
        assert ids(loader) == epochs(1)[0][8:]


def test_a_table_and_a_mixture_refuse_the_state_of_the_other():
    loaders = ty.Loader(numbers(4), 2, "random"), ty.Loader(ty.mix({"a": (numbers(4), 1)}), 2, "random")
    for loader, other in loaders, loaders[::-1]:
        with pytest.raises(ty.MismatchError, match="must start with a ty.mix of one"):
            loader.load_state_dict(other.state_dict())


@pytest.mark.parametrize("name", ["b3f4abc", "eadea57", "grouped"])
def test_stored_states_go_on_as_they_did(name):
    for case in json.loads((Path(__file__).parent / f"fixtures/states-{name}.json").read_text()):
        data = ty.mix({"a": (numbers(23), 2), "b": (numbers(5), 1)}) if case["mixture"] else numbers(23)
        loader = ty.Loader(data, 3, seed=5, **case["options"])
        loader.load_state_dict(case["state"])
        assert loader.state_dict() == case["state"]
        assert [[x for batch in loader for x in batch["x"].tolist()] for _ in range(2)] == case["rest"]
