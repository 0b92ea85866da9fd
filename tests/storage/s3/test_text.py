"""Sequences and mixtures whose documents are on S3."""

import uuid

import numpy as np
import pytest

import tensoryard as ty
from tests.samples import same
from tests.storage.s3.server import BUCKET, point_at, shared_port
from tests.text.support import documents, lognormal

LENGTHS = np.append(lognormal(80_000), 4_000_000)  # The last is a book, of which a rank needs only pieces.
RANKS = 8


@pytest.fixture(scope="module")
def url():
    url = f"s3://{BUCKET}/{uuid.uuid4().hex}"
    with pytest.MonkeyPatch.context() as monkeypatch:
        point_at(shared_port(), monkeypatch)
        monkeypatch.setattr("tensoryard.table._part_writer.PART_BYTES", 8 << 20)
        documents(LENGTHS, url, "uint16")
    return url


@pytest.fixture(scope="module")
def in_ram():
    return documents(LENGTHS, dtype="uint16")


@pytest.mark.parametrize("method", ["cut", "best_fit"])
def test_a_rank_downloads_at_most_twice_its_share(url, in_ram, proxy, method):
    rows, expected = (ty.sequences(table, 2048, method=method, eos=0) for table in (ty.open(url), in_ram))
    count = 0
    for batch in ty.Loader(rows, 2, "quasi_random", rank=3, world_size=RANKS):
        columns = expected.take(batch.ids)
        assert same({name: batch[name] for name in columns}, columns)
        count += len(batch.ids)
    assert 0.9 < proxy.downloaded() / (2 * LENGTHS.sum() / RANKS) <= 2
    assert len(proxy.seen) < count / 2


def test_a_mixture_reads_from_s3_and_from_ram_alike(url, in_ram, proxy):
    def batches(table):
        data = ty.mix({"far": (ty.sequences(table, 64), 2), "near": (ty.sequences(in_ram, 64), 1)}, size=24)
        return [dict(batch) for batch in ty.Loader(data, 8, "random")]

    assert same(batches(ty.open(url)), batches(in_ram))
