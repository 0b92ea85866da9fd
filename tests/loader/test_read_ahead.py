import gc
import threading
import time
import weakref
from dataclasses import replace
from functools import cache, reduce
from itertools import islice
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensoryard as ty
from tensoryard.format import _part_set
from tensoryard.format._blocks import BlockCache, Extents
from tensoryard.format._part_set import PartSet, RecentParts
from tensoryard.loader._plan import EpochPlan
from tensoryard.runtime import aligned, usable_memory
from tensoryard.storage import LocalFolder, Range
from tests.samples import table_of
from tests.support import flip_bit

SIZE = 1500
ROW = 4096


class Reads:
    """Watches what is read into memory, by a process that has too little of it for any table."""

    def __init__(self):
        self.ahead = self.on_demand = self.most_ahead = 0
        self.alive = weakref.WeakKeyDictionary()

    def __enter__(self):
        original, lock = PartSet._download, threading.Lock()

        def watched(parts, numbers, blocks=None, *rest):
            extents = original(parts, numbers, blocks, *rest)
            with lock:
                if blocks is None:
                    self.on_demand += extents.owner.nbytes
                else:
                    self.ahead += extents.owner.nbytes
                    self.alive[blocks] = self.alive.get(blocks, 0) + extents.owner.nbytes
                    self.most_ahead = max(self.most_ahead, sum(self.alive.values()))
            return extents

        self._patches = [
            mock.patch.object(PartSet, "_download", watched),
            mock.patch("tensoryard.loader._loader.usable_memory", return_value=1),
            mock.patch("tensoryard.loader._read_ahead._LEAST_BYTES", 1 << 20),
        ]
        for patch in self._patches:
            patch.start()
        return self

    def __exit__(self, *_):
        for patch in self._patches:
            patch.stop()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, ids = tmp_path_factory.mktemp("tables"), np.arange(SIZE)
    rows = ids.astype(np.int32).repeat(ROW // 4).reshape(SIZE, -1)
    with mock.patch("tensoryard.table._part_writer.PART_BYTES", 500_000):
        table_of(
            {"id": ty.Array("int64"), "row": ty.Array("int32", (ROW // 4,))}, [ids, rows], folder / "rows"
        )
        table_of({"text": ty.Text()}, [[text_of(i) for i in ids]], folder / "texts")
    return folder


@cache
def text_of(number):
    return str(number) * (number % 7 * 100)


def view_of(folder, view):
    table = ty.open(folder / "rows").with_columns(ty.open(folder / "texts"))
    if view == "concat":
        return ty.concat([table.select(range(700, SIZE)), table.select([]), table, table.select(range(90))])
    return table.select(np.random.default_rng(0).integers(SIZE, size=900)) if view == "select" else table


@settings(max_examples=30)
@given(
    view=st.sampled_from(["plain", "concat", "select"]),
    order=st.sampled_from(["quasi_random"] * 3 + ["sequential", "random"]),
    some_indices=st.booleans(),
    workers=st.integers(0, 2),
    drop_last=st.booleans(),
    seed=st.integers(0, 9),
    jobs=st.lists(
        st.tuples(st.sampled_from([4, 6]), st.integers(1, 3), st.integers(1, 12)), min_size=1, max_size=3
    ),
)
def test_all_that_batches_need_was_read_ahead(
    folder, view, order, some_indices, workers, drop_last, seed, jobs
):
    indices = np.arange(800) * 7 % 600 if some_indices else None
    options = {"drop_last": drop_last, "indices": indices, "workers": workers, "read_ahead": 1 << 30}
    state, originals = None, view_of(folder, view).take(range(len(view_of(folder, view))), ["id"])["id"]
    for number, (batch_size, world_size, steps) in enumerate(jobs):
        with Reads() as reads:
            place = {"rank": seed % world_size, "world_size": world_size}
            loader = ty.Loader(view_of(folder, view), batch_size, order, seed, **options, **place)
            if state:
                loader.load_state_dict(state)
            for batch in islice(loader, steps if number + 1 < len(jobs) else None):
                ids = originals[batch.ids].tolist()
                assert (
                    batch["id"].tolist() == batch["row"][:, 0].tolist() == batch["row"][:, -1].tolist() == ids
                )
                assert batch["text"] == [text_of(i) for i in ids]
            state = loader.state_dict()
        assert reads.ahead and not reads.on_demand


def epoch_of(path, **options):
    loader = ty.Loader(path, 2, "quasi_random", **options)
    return sorted(number for batch in loader for number in batch["row"][batch.valid, 9].tolist())


@pytest.mark.parametrize("workers", [0, 3])
def test_each_byte_is_read_about_once_within_the_budget(folder, workers):
    with Reads() as reads:
        assert epoch_of(folder / "rows", fields=["row"], workers=workers, read_ahead=4 << 20) == list(
            range(SIZE)
        )
    assert reads.most_ahead <= 4 << 20 < SIZE * ROW <= reads.ahead < 1.1 * SIZE * ROW
    assert not reads.on_demand and not reads.alive


def test_too_small_a_budget_is_kept_and_the_warning_names_one_that_fits(folder, recwarn):
    with Reads() as reads:
        assert epoch_of(folder / "rows", read_ahead=1 << 20) == list(range(SIZE))
    assert reads.most_ahead <= 1 << 20 and not reads.on_demand
    needs = {int(str(warning.message).split("read_ahead=")[1].split(",")[0]) for warning in recwarn}
    assert len(needs) == 1
    recwarn.clear()
    with Reads():
        epoch_of(folder / "rows", read_ahead=needs.pop())
    assert not recwarn


def test_records_far_above_the_mean_size_do_not_break_the_budget(tmp_path):
    blobs = [bytes([i % 256]) * (100_000 if i < 40 else 10) for i in range(4000)]
    table_of({"blob": ty.Bytes()}, [blobs], tmp_path)
    with Reads() as reads, mock.patch.object(LocalFolder, "map", return_value=None):
        loader = ty.Loader(tmp_path, 2, workers=0, read_ahead=1 << 20)
        assert [blob for batch in loader for blob in batch["blob"]] == blobs
    assert reads.on_demand > 3_000_000 and reads.most_ahead <= 1 << 20


def test_reads_are_long_enough_to_keep_all_workers_busy(folder):
    everyone = threading.Barrier(12)

    def meet(batch, rng):
        everyone.wait(60)
        return batch

    options = {"indices": range(1440), "fields": ["row"], "workers": 12, "read_ahead": 1 << 30}
    with Reads(), mock.patch("tensoryard.loader._read_ahead._LEAST_BYTES", 1):
        assert (
            len(list(ty.Loader(folder / "rows", 60, batch_transforms=[meet], processes=0, **options))) == 24
        )


def test_a_budget_of_zero_turns_it_off(folder):
    with Reads() as reads:
        assert epoch_of(folder / "rows", fields=["row"], read_ahead=0) == list(range(SIZE))
    assert not reads.ahead
    with pytest.raises(ValueError, match="read_ahead must be an integer from 0 up"):
        ty.Loader(folder / "rows", 2, read_ahead="1GB")


def test_a_table_that_fits_in_memory_is_checked_ahead_in_place(folder):
    table = ty.open(folder / "rows")
    with mock.patch.object(PartSet, "_download", side_effect=AssertionError("a copy")):
        next(iter(ty.Loader(table, 16, "quasi_random")))
    assert table._records.parts.all_checked


def test_damage_met_while_reading_ahead_reaches_the_caller(tmp_path):
    table_of({"row": ty.Array("uint8", (ROW,))}, [np.zeros((SIZE, ROW), np.uint8)], tmp_path)
    flip_bit(part := next(tmp_path.glob("*.safetensors")), 3_000_000)
    with Reads(), pytest.raises(ty.CorruptError, match=part.name):
        epoch_of(tmp_path, read_ahead=4 << 20)


def test_a_dropped_iterator_frees_its_threads_and_memory(folder):
    before = set(threading.enumerate())
    gc.disable()
    try:
        with Reads() as reads:
            next(iter(ty.Loader(folder / "rows", 2, "quasi_random", workers=2, read_ahead=4 << 20)))
            deadline = time.monotonic() + 60
            while set(threading.enumerate()) - before or reads.alive:
                assert time.monotonic() < deadline
                time.sleep(0.01)
    finally:
        gc.enable()
    assert reads.ahead


def test_unmapped_parts_are_closed_again(folder, monkeypatch):
    monkeypatch.setattr(LocalFolder, "map", lambda self, name: None)
    monkeypatch.setattr(_part_set, "_recent_parts", RecentParts(6000))
    monkeypatch.setattr(_part_set, "_PARTS_AT_ONCE", 5)
    table = ty.open(folder / "rows")
    for _ in range(2):
        assert table.take(range(SIZE))["id"].tolist() == list(range(SIZE))
        assert table[3]["row"][0] == 3
        assert len(table._records.parts._unmapped) <= 2 < 10 < len(table._records.entries)


def extent(start, size, address):
    return Extents(np.array([start]), np.array([start + size]), np.array([address]), None)


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 12)), min_size=1, max_size=6))
def test_a_span_is_found_in_any_extent_that_holds_it(stretches):
    pieces = [extent(start, size, 1000 * n) for n, (start, size) in enumerate(stretches, 1)]
    for start, address in enumerate(reduce(Extents.merged, pieces).find(np.arange(45), 3)):
        holders = [each for each in pieces if each.starts[0] <= start <= each.stops[0] - 3]
        assert address in ([each.addresses[0] + start - each.starts[0] for each in holders] or [0])


def test_the_cache_stays_within_its_limit():
    cache = BlockCache(100_000)
    for number in range(50):
        cache.add("table", extent(number * 10_000, 8192, 1))
        held = cache.extents["table"]
        assert held.starts[-1] == number * 10_000 and (held.stops - held.starts).sum() <= 100_000


@pytest.mark.parametrize("workers, ranks", [(2, 1), (128, 1), (128, 4)])
def test_all_records_checked_ahead_fit_in_a_ranks_share_of_memory(monkeypatch, workers, ranks):
    memory, found = 8 << 20, []
    make_plan, samples = ty.Loader._plan, EpochPlan.samples
    monkeypatch.setattr("tensoryard.loader._loader.usable_memory", lambda: memory)
    monkeypatch.setattr("tensoryard.loader._loader.local_ranks", lambda: ranks)
    monkeypatch.setattr("tensoryard.loader._plan._CHUNK_STEPS", 1)
    # Planned for many workers, but made on this thread, so that nothing depends on timing.
    monkeypatch.setattr(ty.Loader, "_plan", lambda *given: replace(make_plan(*given), workers=workers))
    monkeypatch.setattr(EpochPlan, "samples", lambda plan, steps: found.extend(steps) or samples(plan, steps))
    table = table_of({"row": ty.Array("uint8", (ROW,))}, [np.zeros((SIZE, ROW), np.uint8)])
    ahead = [len(found) - step for step, _ in enumerate(ty.Loader(table, 2, workers=0))]
    budget = memory // 16 // ranks
    assert budget // 2 < max(ahead) * 2 * ROW <= budget


@pytest.mark.parametrize("in_step", [False, True])
def test_uncached_reads_at_any_offset_and_past_the_end(tmp_path, in_step):
    data = np.random.default_rng(0).bytes(3_000_001)
    (tmp_path / "file").write_bytes(data)
    storage, spans = (
        LocalFolder(str(tmp_path)).uncached(),
        [(0, 1), (4095, 2), (77, 2_500_000), (8192, 8192), (2_999_000, 1001)],
    )
    ranges = [
        Range("file", start, aligned(start + size)[start * in_step :][:size].data) for start, size in spans
    ]
    storage.read_ranges(ranges)
    assert [bytes(each.into) for each in ranges] == [data[start : start + size] for start, size in spans]
    with pytest.raises(EOFError):
        storage.read_ranges([Range("file", 2_999_000, memoryview(bytearray(1002)))])


@pytest.mark.parametrize(
    "line, folder, name",
    [("0::/job/step", "", "memory.max"), ("4:memory:/job/step", "memory", "memory.limit_in_bytes")],
)
def test_the_limit_of_an_enclosing_control_group_counts(tmp_path, line, folder, name):
    files = {
        "proc/self/cgroup": f"3:cpu:/\n{line}\n",
        f"sys/fs/cgroup/{folder}/job/step/{name}": "max\n",
        f"sys/fs/cgroup/{folder}/job/{name}": "123456\n",
    }
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    assert usable_memory(str(tmp_path)) == 123456
