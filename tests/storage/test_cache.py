"""The cache on a local disk saves downloads, keeps its bound, and can cost nothing else."""

import errno
import os
import pickle
import signal
import threading
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch

import tensoryard as ty
from tensoryard.storage import _cached, _chunk_folder, open_storage
from tests.checkpoint.support import flipped, rewrite
from tests.guides.cluster import write_tars
from tests.launch import run_ranks
from tests.samples import table_of
from tests.support import flip_bit

ROWS = np.arange(64_000).reshape(-1, 64)  # 512 kB
CHUNK = 16 << 10


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(_cached, "CHUNK_BYTES", CHUNK)


@pytest.fixture
def downloads(location, monkeypatch):
    """The bytes that are read from the table at `location`, by file."""

    def read_ranges(storage, ranges):
        for name, _, into in ranges:
            counts[name] += len(into)
        real(storage, ranges)

    table_of({"x": ty.Array("int64", (64,))}, [ROWS], location)
    kind, counts = type(open_storage(location)), Counter()
    real = kind.read_ranges
    monkeypatch.setattr(kind, "read_ranges", read_ranges)
    return counts


def epoch(table, seed=0):
    for batch in ty.Loader(table, 100, "quasi_random", seed=seed, workers=1, rank=0, world_size=1):
        assert torch.equal(batch["x"], torch.from_numpy(ROWS[batch.ids]))


def chunks_in(cache):
    return sorted(cache.glob("*/??/*"))


def test_a_second_epoch_and_a_second_job_download_nothing(location, downloads, tmp_path):
    table = ty.open(location, cache=tmp_path / "cache")
    epoch(table)
    assert downloads.total() >= ROWS.nbytes
    downloads.clear()
    for again in table, ty.open(location, cache=tmp_path / "cache"), pickle.loads(pickle.dumps(table)):
        epoch(again, seed=1)
        assert again[7]["x"].tolist() == ROWS[7].tolist()
    assert not downloads
    table.verify()  # Which is about the table itself.
    assert downloads.total() >= ROWS.nbytes


def test_damage_in_the_cache_costs_a_download_once(location, downloads, tmp_path):
    epoch(ty.open(location, cache=(cache := tmp_path / "cache")))
    for number, chunk in enumerate(chunks_in(cache)):
        [lambda path: flip_bit(path, 9), lambda path: os.truncate(path, 9), os.unlink][number % 3](chunk)
    (cache / "tensoryard-chunks" / "total").write_bytes(b"damaged!" + bytes(8))
    for expected in True, False:
        downloads.clear()
        epoch(ty.open(location, cache=cache))
        assert bool(downloads) == expected


def test_damage_in_the_table_is_named_and_not_kept(location, downloads, tmp_path):
    (part,) = [name for name in open_storage(location).names() if name.endswith(".safetensors")]
    rewrite(location, part, flipped(100_000))
    with pytest.raises(ty.CorruptError, match=part):
        epoch(ty.open(location, cache=tmp_path / "cache"))
    rewrite(location, part, flipped(100_000))
    epoch(ty.open(location, cache=tmp_path / "cache"))
    rewrite(location, part, lambda data: data[:-1])
    with pytest.raises(ty.CorruptError, match=f"{part} is cut short"):
        epoch(ty.open(location, cache=tmp_path / "another cache"))


def test_tars_that_are_indexed_in_place_are_cached_too(location, tmp_path):
    write_tars(tmp_path / "tars")
    shards = open_storage(f"{location}/shards")
    for tar in (tmp_path / "tars").iterdir():
        shards.write(tar.name, [tar.read_bytes()], tar.stat().st_size)
    expected = ty.pack(f"{location}/shards/*.tar", f"{location}/index", workers=0, copy=False).take(range(64))
    for _ in range(2):
        found = ty.open(f"{location}/index", cache=tmp_path / "cache").take(range(64))
        assert torch.equal(found["jpg"], expected["jpg"])
        for name in shards.names():
            shards.delete(name)


def test_a_full_disk_costs_downloads(location, downloads, tmp_path):
    full = OSError(errno.ENOSPC, "No space left on device")
    for call in "replace", "makedirs":
        with mock.patch.object(os, call, side_effect=full), pytest.warns(UserWarning, match="No space"):
            epoch(ty.open(location, cache=tmp_path / "cache"))
    assert [path.name for path in (tmp_path / "cache").rglob("*") if path.is_file()] == ["total"]


def read_and_watch_the_bound(rank, table, cache, bound):
    def store(*arguments, real=_chunk_folder._store):  # Under the lock, so the listing is exact.
        sizes.append(sum(path.stat().st_size for path in chunks_in(cache)))
        real(*arguments)

    _cached.CHUNK_BYTES, _chunk_folder._store, sizes = CHUNK, store, []
    for seed in range(3 if rank else 1000):
        epoch(ty.open(table, cache=cache, cache_bytes=bound), 10 * rank + seed)
        if rank == 0 and seed == 0:
            threading.Timer(0.005, os.kill, (os.getpid(), signal.SIGKILL)).start()
    return max(sizes)


def test_ranks_keep_one_bound_even_if_one_is_killed(tmp_path):
    table_of({"x": ty.Array("int64", (64,))}, [ROWS], tmp_path / "table")
    cache, bound = tmp_path / "cache", 10 * CHUNK
    cache.mkdir()
    (cache / ("0" * 32)).write_text("not ours")
    arguments = tmp_path / "table", cache, bound
    _, *peaks = run_ranks(read_and_watch_the_bound, 3, *arguments, with_group=False, may_die=True)
    assert all(bound / 2 < peak <= bound for peak in peaks) and (cache / ("0" * 32)).exists()
    ty.open(tmp_path / "table", cache=cache, cache_bytes=2 * CHUNK)
    assert sum(path.stat().st_size for path in chunks_in(cache)) <= 2 * CHUNK


def test_a_cache_that_is_too_small_says_so(location, downloads, tmp_path):
    with pytest.warns(UserWarning, match="raise cache_bytes"):
        epoch(ty.open(location, cache=tmp_path / "cache", cache_bytes=2 * CHUNK))


def test_bad_arguments(tmp_path):
    (tmp_path / "file").touch()
    for options, error, cause in (
        ({"cache_bytes": 1 << 30}, ValueError, "pass its folder as cache="),
        ({"cache": tmp_path, "cache_bytes": 500}, ValueError, "counts bytes"),
        ({"cache": "s3://bucket/cache"}, ValueError, "local disk"),
        ({"cache": True}, ValueError, "local disk"),
        ({"cache": tmp_path / "file"}, NotADirectoryError, "file"),
    ):
        with pytest.raises(error, match=cause):
            ty.open(tmp_path, **options)
