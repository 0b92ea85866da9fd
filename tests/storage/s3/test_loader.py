"""What the loader and a table ask of S3."""

import subprocess
import sys
import uuid
from itertools import islice
from unittest import mock

import numpy as np
import pytest

import tensoryard as ty
from tests.samples import table_of
from tests.storage.s3.server import BUCKET, point_at, shared_port

SIZE, MEAN_BYTES = 6000, 8000


def blob_of(number):
    return bytes([number % 251]) * (MEAN_BYTES // 2 + number * 37 % MEAN_BYTES)


@pytest.fixture(scope="module")
def url():
    url = f"s3://{BUCKET}/{uuid.uuid4().hex}"
    with pytest.MonkeyPatch.context() as monkeypatch:
        point_at(shared_port(), monkeypatch)
        monkeypatch.setattr("tensoryard.table._part_writer.PART_BYTES", 8 << 20)
        columns = [[blob_of(i) for i in range(SIZE)], np.arange(SIZE)]
        table_of({"blob": ty.Bytes(), "label": ty.Array("int64")}, columns, url)
    return url


def served(batches):
    ids = []
    for batch in batches:
        assert batch["label"].tolist() == batch.ids.tolist()
        assert batch["blob"] == [blob_of(i) for i in batch.ids.tolist()]
        ids += batch.ids[batch.valid].tolist()
    return ids


def ranks_of(url, proxy, world_size, batch_size, state=None):
    """The ids that all ranks serve. None may download much more than its share of those."""
    ids = []
    for rank in range(world_size):
        proxy.seen.clear()
        loader = ty.Loader(url, batch_size, "quasi_random", rank=rank, world_size=world_size)
        if state:
            loader.load_state_dict(state)
        own = served(loader)
        assert 0.9 < proxy.downloaded() / (len(own) * MEAN_BYTES) <= 1.25
        assert len(proxy.seen) < len(own) / 5
        ids += own
    return ids


def test_a_rank_downloads_little_more_than_its_share(url, proxy):
    assert sorted(ranks_of(url, proxy, 4, 2)) == list(range(SIZE))


@pytest.mark.parametrize("world_size, batch_size", [(3, 2), (5, 3), (2, 4)])
def test_also_after_a_resume_on_another_world_size(url, proxy, world_size, batch_size):
    first = ty.Loader(url, 8, "quasi_random", read_ahead=0, workers=0, fields=["label"])
    ids = [number for batch in islice(first, 180) for number in batch.ids.tolist()]
    ids += ranks_of(url, proxy, world_size, batch_size, first.state_dict())
    assert sorted(ids) == list(range(SIZE))


def test_worker_processes_need_no_connection_of_their_own(url, proxy):
    loader = ty.Loader(url, 64, "quasi_random", processes=2)
    assert sorted(served(loader)) == list(range(SIZE))
    assert proxy.downloaded() < 1.25 * SIZE * MEAN_BYTES


def test_random_order_works_and_names_the_better_one(url, bucket):
    with pytest.warns(UserWarning, match='order="quasi_random"'):
        loader = ty.Loader(url, 16, "random", indices=range(0, SIZE, 40))
    assert sorted(served(loader)) == list(range(0, SIZE, 40))


def test_sequential_order_reads_in_large_requests(url, proxy):
    assert served(ty.Loader(url, 16)) == list(range(SIZE))
    assert proxy.downloaded() < 1.05 * SIZE * MEAN_BYTES and len(proxy.seen) < 100


def test_labels_and_offsets_are_downloaded_once(url, proxy):
    table = ty.open(url)
    assert table[5] == {"blob": blob_of(5), "label": 5}
    proxy.seen.clear()
    assert table[6] == {"blob": blob_of(6), "label": 6}
    assert table.take([7, 2], ["label"])["label"].tolist() == [7, 2]
    assert len(proxy.seen) == 1


def test_a_portion_takes_three_rounds_of_requests(url, bucket):
    table = ty.open(url)
    storage = table._records.storage
    with mock.patch.object(storage, "read_ranges", wraps=storage.read_ranges) as read_ranges:
        served(ty.Loader(table, 4, "quasi_random", rank=1, world_size=4))
    assert read_ranges.call_count == 3


def test_a_script_may_end_in_the_middle_of_reading(url, proxy):
    proxy.delay = 0.05
    script = f"import tensoryard as ty; batches = iter(ty.Loader({url!r}, 1, 'quasi_random')); next(batches)"
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (0, "")
