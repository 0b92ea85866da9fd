"""Batches that a PartWriter keeps without a copy."""

import numpy as np
import pytest

import tensoryard as ty
from tensoryard.fields import Ragged
from tensoryard.format import new_writer_id
from tensoryard.storage import open_storage
from tensoryard.table import PartWriter, _part_writer

SCHEMA = {"tokens": ty.Array("int32", (None,)), "pair": ty.Array("int16", (2,))}


def written(counts, keep):
    """Batches of these sizes, where 1 is a single record. Returns each part's entry and bytes."""
    rng, storage = np.random.default_rng(0), open_storage(None)
    writer = PartWriter(storage, SCHEMA, new_writer_id(), 0)
    for count in counts:
        offsets = np.cumsum(rng.integers(0, 200, count + 1))
        tokens = Ragged(rng.integers(0, 50_000, offsets[-1], np.int32), offsets)
        pairs = rng.integers(0, 100, (count, 2), np.int16)
        writer.put((tokens[0], pairs[0])) if count == 1 else writer.put_batch((tokens, pairs), keep)
    assert writer.get(writer.next_id - 1)["tokens"].tolist() == tokens[count - 1].tolist()
    return [({**part, "name": None}, storage.read(part["name"])) for part in writer.spill()]


@pytest.mark.parametrize(
    "counts",
    [[1000], [900, 1000, 800], [1, 1000, 1], [20, 1000, 1000, 20, 1000], [1000, 1, 1000], [9000, 1000]],
)
def test_the_parts_are_those_that_copying_gives(counts, monkeypatch):
    monkeypatch.setattr(_part_writer, "PART_BYTES", 2 << 20)
    assert written(counts, keep=True) == written(counts, keep=False)
