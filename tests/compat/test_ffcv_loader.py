import pickle
import threading
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler

import tensoryard as ty
from tensoryard.table import Reader
from tests.compat import ffcv_program as program
from tests.launch import run_ranks
from tests.samples import numbers, table_of

f = program.imported(program.ADAPTER)
RANDOM = f.OrderOption.RANDOM


def values(loader):
    return [value for batch in loader for value in batch[0].flatten().tolist()]


def test_epochs_differ_and_follow_the_seed_and_next_epoch():
    loader, other = (f.Loader(numbers(50), 8, order=RANDOM, seed=1, drop_last=False) for _ in range(2))
    first, second = values(loader), values(loader)
    assert sorted(first) == sorted(second) == list(range(50)) and first != second
    assert (len(loader), loader.next_epoch, loader.reader.num_samples) == (7, 2, 50)
    other.next_epoch = 1
    assert values(other) == second


def test_without_a_seed_numpy_chooses_one():
    orders = []
    for seed in (0, 0, 1):
        np.random.seed(seed)
        orders.append(values(f.Loader(numbers(50), 10, order=RANDOM)))
    assert orders[0] == orders[1] != orders[2]


def test_a_pickled_loader_goes_on_with_the_next_epoch():
    loader = f.Loader(numbers(50), 8, order=RANDOM)
    values(loader)
    assert values(pickle.loads(pickle.dumps(loader))) == values(loader)


def test_batches_may_be_kept():
    kept = list(f.Loader(numbers(600), 2, pipelines={"x": [f.IntDecoder()]}))
    assert np.array_equal([batch for (batch,) in kept], np.arange(600).reshape(300, 2, 1))


def test_closing_an_iterator_ends_its_threads():
    before = set(threading.enumerate())
    batches = iter(f.Loader(numbers(5000), 1, num_workers=2))
    next(batches)
    assert set(threading.enumerate()) - before
    batches.close()
    assert not set(threading.enumerate()) - before


@pytest.mark.parametrize("batch_size", [1, 2, 9])
def test_filter_keeps_record_ids_under_indices(batch_size):
    pipelines = {"x": [f.IntDecoder(), f.ToTensor(), f.Squeeze()]}
    loader = f.Loader(
        numbers(20), batch_size, indices=[19, 4, 7, 4, 12], pipelines=pipelines, drop_last=False
    )
    even = loader.filter("x", lambda x: x % 2 == 0)
    assert values(even) == [4, 4, 12]
    assert values(even.filter("x", lambda x: x > 4)) == [12]
    assert values(even.filter("x", lambda x: False)) == []
    assert values(loader) == [19, 4, 7, 4, 12]


def test_a_traversal_order_of_the_users():
    class Rolled(f.TraversalOrder):
        def __init__(self, loader, step):
            super().__init__(loader)
            self.step = step

        def sample_order(self, epoch):
            return np.roll(self.indices, epoch * self.step)

    loader = f.Loader(numbers(5), 2, order=Rolled, order_kwargs={"step": 2})
    assert (len(loader), values(loader), values(loader)) == (2, [0, 1, 2, 3], [3, 4, 0, 1])
    with pytest.raises(ValueError, match="OrderOption"):
        f.Loader(numbers(5), 2, order="random")


def test_columns_that_ffcv_has_no_field_for_are_lists():
    schema = {"name": ty.Text(), "boxes": ty.Array("int64", (None,))}
    ((names, boxes),) = f.Loader(table_of(schema, {"name": ["a", "b"], "boxes": [[1], [2, 3]]}), 2)
    assert names == ["a", "b"] and [each.tolist() for each in boxes] == [[1], [2, 3]]


def test_fields_that_are_left_out_are_not_read_ahead(tmp_path):
    schema = dict.fromkeys(["kept", "unused"], ty.Array("uint8", (50_000,)))
    ty.pack([dict.fromkeys(schema, np.zeros(50_000, np.uint8))] * 40, tmp_path, schema, workers=0)
    loader = f.Loader(tmp_path, 8, order=f.OrderOption.QUASI_RANDOM, pipelines={"unused": None})
    with mock.patch.object(Reader, "hold", autospec=True, side_effect=Reader.hold) as hold:
        assert len(list(loader)) == 5
    assert {name for call in hold.call_args_list for name in call.args[1]} == {"kept"}


def load_on_rank(rank):
    np.random.seed(rank)
    table, seen = numbers(23), {}
    for order in f.OrderOption:
        for batch_size, drop_last in [(4, True), (5, True), (5, False)]:
            loader = f.Loader(table, batch_size, order=order, distributed=True, drop_last=drop_last)
            assert len(list(loader)) == len(loader)
            seen[order.name, batch_size, drop_last] = len(loader), values(loader)
    odd = f.Loader(table, 1, order=RANDOM, distributed=True).filter("x", lambda x: x % 2)
    return seen, values(odd), values(f.Loader(table, 1))


def test_ranks_take_ffcvs_number_of_steps_in_every_order():
    seen, odd, alone = zip(*run_ranks(load_on_rank, 3))
    for key in seen[0]:
        order, batch_size, drop_last = key
        shares = [list(DistributedSampler(range(23), 3, rank, shuffle=False)) for rank in range(3)]
        steps = len(torch.utils.data.BatchSampler(shares[0], batch_size, drop_last))
        lengths, loaded = zip(*(own[key] for own in seen))
        assert lengths == (steps,) * 3
        assert {len(own) for own in loaded} == {min(8, steps * batch_size)}
        assert len(set(np.ravel(loaded))) == min(23, 3 * steps * batch_size)
        assert (list(loaded) == [share[: steps * batch_size] for share in shares]) == (order == "SEQUENTIAL")
    assert set(np.ravel(odd)) == set(range(1, 23, 2))
    assert alone == (list(range(23)),) * 3


def test_the_length_follows_what_is_assigned():
    loader = f.Loader(numbers(50), 8)
    for name, value, length in [("batch_size", 4, 12), ("indices", np.arange(9), 2), ("drop_last", False, 3)]:
        setattr(loader, name, value)
        assert len(loader) == length == len(list(loader))
