"""RankWriter in the mode "resume"."""

import os
import signal
import threading

import numpy as np
import pytest
import torch

import tensoryard as ty
from tensoryard.format import clean
from tensoryard.storage import LocalFolder, open_storage
from tests.launch import run_ranks
from tests.samples import numbers

SCHEMA = {"square": ty.Array("int64")}
SIZE = 403


def resume(path):
    return ty.RankWriter(path, SCHEMA, mode="resume")


def put(writer, *ids):
    writer.put_batch({"square": np.array(ids) ** 2}, ids=ids)


def infer(rank, path, log, delay):
    """Every rank kills itself `delay` seconds after its second flush, unless that is None."""
    dataset = numbers(SIZE)
    with resume(path) as writer, open(log, "a", buffering=1) as flushed:
        remaining = writer.remaining(dataset)
        for step, batch in enumerate(ty.Loader(dataset, 4, "random", indices=remaining, workers=0)):
            writer.put_batch({"square": batch["x"] ** 2}, ids=batch.ids, valid=batch.valid)
            writer.flush()
            flushed.write("".join(f"{sample}\n" for sample in batch.ids[batch.valid].tolist()))
            if delay is not None and step == 1:
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
            if delay is not None and step == 9:
                threading.Event().wait()
        table = writer.gather(dst=1)
    return remaining.tolist(), table and table.take(range(len(table)))["square"].tolist()


def test_a_job_killed_at_any_moment_goes_on_with_any_number_of_ranks(location, tmp_path):
    log = tmp_path / "flushed"
    for ranks, delay in (3, 0.003), (1, 0.011):
        run_ranks(infer, ranks, location, log, delay, may_die=True)
    before = set(map(int, log.read_text().split()))
    clean(open_storage(location))
    (remaining, nothing), (same_remaining, squares) = run_ranks(infer, 2, location, log, None)
    assert len(before) >= 32 and before.isdisjoint(remaining) and remaining == same_remaining
    assert nothing is None and squares == [sample**2 for sample in range(SIZE)]
    assert ty.open(location).ids.tolist() == list(range(SIZE))


def test_flushed_records_stay_and_the_rest_is_done_again(location, small_parts):
    dataset = numbers(6_000)
    with pytest.raises(KeyError), resume(location) as writer:
        put(writer, 5, 1)
        writer.flush()
        put(writer, *range(10, 5_000))  # More than a part.
        raise KeyError
    assert ty.open(location).ids.tolist() == [1, 5] and len(open_storage(location).names()) == 3
    writer = resume(location)
    put(writer, 0)
    remaining = writer.remaining(dataset)
    assert remaining.dtype == torch.int64 and remaining[:4].tolist() == [2, 3, 4, 6]
    assert [int(writer.get(number)["square"]) for number in range(3)] == [25, 1, 0]
    put(writer, *remaining.tolist())
    assert len(dataset.with_columns(writer.gather())) == 6_000
    finished = resume(location)
    assert list(ty.Loader(dataset, 4, indices=finished.remaining(dataset))) == []
    assert len(finished.gather()) == 6_000


@pytest.mark.parametrize("asks", [False, True])
def test_a_sample_that_an_earlier_job_finished_is_refused(tmp_path, asks):
    first = resume(tmp_path)
    put(first, 9, 3)
    first.flush()
    with pytest.raises(FileExistsError, match="'resume'"):
        ty.RankWriter(tmp_path, SCHEMA)
    writer = resume(tmp_path)
    if asks:
        writer.remaining(numbers(10))
    for repeat in lambda: put(writer, 2, 9), lambda: writer.put([9], id=3):
        with pytest.raises(ty.MismatchError, match="sample [39] is already done.*indices="):
            repeat()
    writer.put_batch([[0, 0]], ids=[8, 9], valid=[True, False])
    put(writer, -1, 2, 2, 10)
    assert writer.gather().ids.tolist() == [-1, 2, 2, 3, 8, 9, 10]


def test_remaining_counts_samples_and_nothing_else(tmp_path):
    dataset, writer = numbers(100, tmp_path / "data"), resume(tmp_path / "out")
    for wrong in ty.Loader(dataset, 10), {"train": dataset}, 100:
        with pytest.raises(TypeError, match="whole dataset or its path"):
            writer.remaining(wrong)
    for right in tmp_path / "data", str(tmp_path / "data"), list(range(100)):
        assert writer.remaining(right).tolist() == list(range(100))


class Squares:
    def __len__(self):
        return 4

    def __getitem__(self, number):
        return number**2


@pytest.mark.parametrize(
    "first, same, other, cause",
    [
        (
            (numbers(4), None),
            (numbers(9).select(range(4)), "grown"),
            (numbers(4).select([3, 2, 1, 0]), None),
            "another",
        ),
        ((list("abcd"), None), (list("abcd"), None), (list("abce"), None), "another"),
        ((Squares(), "1"), (Squares(), "1"), (Squares(), "2"), "another"),
        ((Squares(), None), (Squares(), "1"), (Squares(), None), "cannot tell.*version="),
    ],
)
def test_another_dataset_is_refused(tmp_path, first, same, other, cause):
    with resume(tmp_path) as writer:
        writer.remaining(first[0], version=first[1])
        put(writer, 0, 1)
        writer.flush()
    with pytest.raises(ty.MismatchError, match=cause):
        resume(tmp_path).remaining(other[0], version=other[1])
    assert resume(tmp_path).remaining(same[0], version=same[1]).tolist() == [2, 3]


def test_a_job_that_another_has_resumed_cannot_flush(location):
    earlier = resume(location)
    put(earlier, 0)
    later = resume(location)
    with pytest.raises(ty.Error, match="another job has resumed"), earlier:
        earlier.flush()
    assert later.remaining(numbers(2)).tolist() == [0, 1]


def test_a_flush_whose_outcome_is_unknown_is_tried_again_and_counts_once(tmp_path, monkeypatch):
    writer, create = resume(tmp_path), LocalFolder.create

    def fail(*_):
        raise OSError("lost")

    put(writer, 0)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="lost"):
        patch.setattr(LocalFolder, "create", lambda *arguments: create(*arguments) or fail())
        patch.setattr(LocalFolder, "read", fail)
        writer.flush()
    put(writer, 1)
    assert writer.gather().ids.tolist() == [0, 1]


def test_a_flush_after_another_writers_reads_only_what_is_new(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    writers, read, sizes = (
        [ty.TableWriter(tmp_path, SCHEMA, "append") for _ in range(2)],
        LocalFolder.read,
        [],
    )
    monkeypatch.setattr(LocalFolder, "read", lambda *arguments: sizes.append(len(d := read(*arguments))) or d)
    for number in range(300):
        writers[number % 2].put([number])
        writers[number % 2].flush()
    entry_bytes = 200
    assert sum(sizes) / 300 < 30 * entry_bytes  # The whole state has 150 entries on average.


def test_what_cannot_resume_is_refused(tmp_path):
    with pytest.raises(ValueError, match="needs a path"):
        resume(None)
    for call in ty.RankWriter.flush, lambda writer: writer.remaining(numbers(1)):
        with pytest.raises(ValueError, match="mode='resume'"):
            call(ty.RankWriter(None, SCHEMA))
    writer = resume(tmp_path)
    with pytest.raises(ty.SchemaError, match="ids=batch.ids"):
        writer.put([1])
    put(writer, 7)
    with pytest.raises(ty.MismatchError, match="sample 7, and the table has 3"):
        writer.remaining(numbers(3))
    assert len(writer.gather()) == 1
    with pytest.raises(ty.MismatchError, match="schema differs"):
        ty.RankWriter(tmp_path, {"square": ty.Text()}, mode="resume")


def disagree(rank, path):
    ty.table._resumable._LATE_FILE_SECONDS = 0
    with pytest.raises(FileNotFoundError, match="all ranks share"):
        resume(path / str(rank))
    writer = resume(path / "shared")
    with pytest.raises(ty.MismatchError, match="tables of 1 and 2 samples"):
        writer.remaining(numbers(1 + rank))
    with pytest.raises(KeyError if rank else ty.PeerError, match="model"), writer:
        if rank:
            raise KeyError("model")
        writer.gather()


def test_ranks_that_disagree_or_fail_all_learn_why(tmp_path):
    run_ranks(disagree, 2, tmp_path)
