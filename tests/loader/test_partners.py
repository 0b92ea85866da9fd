"""The other samples that a step such as Mosaic gets."""

from itertools import islice

import numpy as np
import pytest

import tensoryard as ty
import tensoryard.transforms as T
from tests.loader.test_read_ahead import Reads
from tests.samples import images

SIZE = 250


def flat_images(location=None, side=8):
    """Every pixel of a record is its id."""
    return images([np.full((side, side, 3), n, np.uint8) for n in range(SIZE)], location, encode="raw")


def mosaics(table, batch_size, *args, **options):
    return ty.Loader(table, batch_size, *args, transforms={"image": [T.Mosaic(8, fill=255)]}, **options)


def shown(batches):
    """Each sample's id, and the ids in its mosaic."""
    return [
        (record, sorted(set(image.unique().tolist()) - {255}))
        for batch in batches
        for record, image in zip(batch.ids.tolist(), batch["image"])
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"order": "sequential"},
        {"order": "random", "bucket_by": range(100), "repeats": 2},
        {"order": "random", "weights": [1] * 50 + [0] * 50},
        {"order": "quasi_random"},
    ],
)
def test_partners_depend_on_seed_epoch_and_position_only(options):
    table, options = flat_images(), {**options, "indices": range(0, 200, 2)}
    loader = mosaics(table, 4, **options)
    first, second = shown(loader), shown(loader)
    assert first != second and all(record in ids for record, ids in first)
    assert np.mean([len(ids) for _, ids in first]) > 3.4
    assert {n for _, ids in first for n in ids} <= set(range(0, 100 if "weights" in options else 200, 2))

    ranks = [mosaics(table, 2, rank=rank, world_size=2, processes=rank, **options) for rank in range(2)]
    for each in ranks:
        each.skip(3)
    assert shown(batch for step in zip(*ranks, strict=True) for batch in step) == first[12:]


def test_a_resume_with_another_batch_size_finds_partners_too():
    before, after = (mosaics(flat_images(), size, "quasi_random", rank=1, world_size=3) for size in (1, 2))
    list(islice(before, 5))
    after.load_state_dict(before.state_dict())
    assert np.mean([len(ids) for _, ids in shown(after)]) > 3.4


@pytest.mark.parametrize(
    ("order", "batch_size"), [("quasi_random", 2), ("quasi_random", 32), ("sequential", 2)]
)
def test_partners_are_read_ahead(order, batch_size, location):
    options = {"rank": 1, "world_size": 2}
    expected = shown(mosaics(flat_images(side=128), batch_size, order, **options))
    flat_images(location, side=128)
    with Reads() as reads:
        assert shown(mosaics(location, batch_size, order, read_ahead=1 << 28, **options)) == expected
    assert reads.on_demand < 100_000 < reads.ahead
    if (order, batch_size) == ("quasi_random", 2):  # They lie in the runs that the rank reads anyway.
        assert reads.ahead < 1.5 * SIZE / 2 * 128 * 128 * 3
