"""What FFCV asks of its traversal orders in its own tests, with the imports that they use."""

from collections import Counter

import numpy as np
import pytest

from tensoryard.compat.ffcv import Loader
from tensoryard.compat.ffcv.fields import BytesField, IntField
from tensoryard.compat.ffcv.loader.loader import ORDER_TYPE, OrderOption
from tensoryard.compat.ffcv.traversal_order import QuasiRandom, Random, Sequential
from tensoryard.compat.ffcv.writer import DatasetWriter
from tests.launch import run_ranks
from tests.samples import numbers

COUNT = 601
SUBSET = np.random.default_rng(0).permutation(COUNT)[:299]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("orders") / "dataset.beton")
    samples = [(n, np.array([n / 7]).view(np.uint8)) for n in range(COUNT)]
    DatasetWriter(path, {"index": IntField(), "value": BytesField()}, num_workers=1).from_indexed_dataset(
        samples
    )
    return path


def ids_of(loader):
    return [n for batch in loader for n in batch[0].flatten().tolist()]


def three_epochs(path, order: ORDER_TYPE, indices, distributed):
    loader = Loader(path, 8, 2, order=order, drop_last=False, distributed=distributed, indices=indices)
    announced = [loader.traversal_order.sample_order(epoch).tolist() for epoch in range(3)]
    epochs = [ids_of(loader) for _ in range(3)]
    assert epochs == announced
    return epochs


def all_orders(_rank, path, distributed):
    return {
        (order, indices is not None): three_epochs(path, order, indices, distributed)
        for order in OrderOption
        for indices in (None, SUBSET)
    }


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_the_ranks_together_give_every_sample_in_every_epoch(dataset, ranks):
    seen = run_ranks(all_orders, ranks, dataset, True) if ranks > 1 else [all_orders(0, dataset, False)]
    for order, is_subset in seen[0]:
        wanted = set(SUBSET if is_subset else range(COUNT))
        epochs = [tuple(n for own in seen for n in own[order, is_subset][epoch]) for epoch in range(3)]
        for epoch in epochs:
            counts = Counter(epoch)
            assert set(counts) == wanted and max(counts.values()) <= 2
            assert len(epoch) - len(wanted) == -len(wanted) % ranks
        assert len(set(epochs)) == (1 if order == OrderOption.SEQUENTIAL else 3)


@pytest.mark.parametrize(("option", "kind"), list(zip(OrderOption, [Sequential, Random, QuasiRandom])))
def test_the_classes_are_the_options_and_may_be_derived_from(option, kind):
    class Reversed(kind):
        def sample_order(self, epoch):
            return super().sample_order(epoch)[::-1]

    by_option, by_class, derived = (
        Loader(numbers(50), 5, order=each, seed=1) for each in (option, kind, Reversed)
    )
    assert type(by_option.traversal_order) is kind
    assert ids_of(by_option) == ids_of(by_class) == ids_of(derived)[::-1]


def test_indices_may_be_assigned_to_the_order():
    loader = Loader(numbers(50), 2, order=OrderOption.RANDOM)
    loader.traversal_order.indices = np.array([3, 9, 4, 7])
    assert len(loader) == 2 and sorted(ids_of(loader)) == [3, 4, 7, 9]
