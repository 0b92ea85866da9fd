"""`compat.torch.DataLoader` beside torch's own, on datasets that have no native path."""

import itertools
import json
import multiprocessing
import random
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.utils import data

import tensoryard as ty
from tensoryard.compat.torch import DataLoader
from tests.samples import same

pytestmark = pytest.mark.filterwarnings("ignore:this DataLoader runs at torch's speed")
Point = namedtuple("Point", "x y")


class Records(data.Dataset):
    def __len__(self):
        return 11

    def __getitem__(self, index):
        return {
            "id": index,
            "text": f"n{index}",
            "pair": (np.full(2, index), 0.5),
            "point": Point(index, -index),
        }


class Noisy(data.Dataset):
    def __init__(self, size=23):
        self.size, self.own = size, np.random.default_rng()

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        draws = [random.random(), np.random.rand(), torch.rand((), dtype=torch.double), self.own.random()]
        return index, torch.tensor(draws, dtype=torch.double)


class Endless(data.Sampler):
    def __iter__(self):
        while True:
            yield from np.random.permutation(11).tolist()


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def seed_all(seed):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)


def ids_of(batches):
    return [index for batch in batches for index in batch[0].tolist()]


ARGUMENTS = {
    "plain": lambda: {"batch_size": 4},
    "drop_last": lambda: {"batch_size": 4, "drop_last": True, "shuffle": True},
    "generator": lambda: {"batch_size": 3, "shuffle": True, "generator": seeded()},
    "workers": lambda: {"batch_size": 3, "shuffle": True, "num_workers": 2},
    "weights": lambda: {"batch_size": 5, "sampler": data.WeightedRandomSampler(range(1, 12), 20)},
    "list": lambda: {"batch_size": 2, "sampler": [7, 7, 1]},
    "endless": lambda: {"batch_size": 4, "sampler": Endless()},
    "batch_sampler": lambda: {"batch_sampler": [[0, 5, 2], [9], [3, 4]]},
    "collate_fn": lambda: {"batch_size": 4, "collate_fn": lambda records: [each["text"] for each in records]},
    "shards": lambda: {"batch_size": 2, "sampler": data.DistributedSampler(Records(), 3, 2, seed=5)},
    "even shards": lambda: {
        "batch_size": 2,
        "drop_last": True,
        "sampler": data.DistributedSampler(Records(), 3, 1, drop_last=True),
    },
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_it_gives_torchs_batches_and_leaves_torchs_generator_as_torch_does(name):
    def run(kind):
        seed_all(0)
        loader = kind(Records(), **ARGUMENTS[name]())
        epochs = [list(itertools.islice(loader, 9)) for _ in range(2)]
        return repr(epochs), None if "shards" in name else torch.rand(()).item()

    assert run(DataLoader) == run(data.DataLoader)


def test_subsets_concatenations_and_tensors():
    tensors = data.TensorDataset(torch.arange(9), torch.eye(9))
    for dataset in (tensors, data.ConcatDataset([data.Subset(tensors, [8, 1]), tensors])):
        ours, theirs = DataLoader(dataset, 4), data.DataLoader(dataset, 4)
        assert same(list(ours), list(theirs)) and len(ours) == len(iter(ours)) == len(theirs)


class Opened(data.Dataset):
    handle = None

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.handle, data.get_worker_info().num_workers


def open_in_worker(number):
    data.get_worker_info().dataset.handle = 10 + number


@pytest.mark.parametrize("persistent", [False, True])
def test_worker_init_fn_gets_the_dataset_itself(persistent):
    options = {"num_workers": 2, "worker_init_fn": open_in_worker, "persistent_workers": persistent}
    ours, theirs = DataLoader(Opened(), 2, **options), data.DataLoader(Opened(), 2, **options)
    next(iter(ours))
    assert same([list(ours), list(ours)], [list(theirs)] * 2)


def test_each_samples_draws_are_its_own_with_any_workers():
    def draws(**options):
        loader = DataLoader(Noisy(), 4, generator=seeded(), **options)
        return torch.cat([batch[1] for _ in range(2) for batch in loader])

    alone = draws()
    assert len(alone.unique()) == alone.numel()
    assert same(alone, draws(num_workers=3, persistent_workers=True))


ORDERS = {
    "shuffle": lambda: {"batch_size": 4, "shuffle": True},
    "generator": lambda: {"batch_size": 4, "shuffle": True, "generator": seeded(), "num_workers": 2},
    "weights": lambda: {
        "batch_size": 4,
        "sampler": data.WeightedRandomSampler([1] * 23, 23, generator=seeded()),
    },
    "shards": lambda: {"batch_size": 2, "sampler": data.DistributedSampler(Noisy(), 2, 1)},
}


@pytest.mark.parametrize("name", ORDERS)
def test_a_resume_at_any_step_gives_the_same_batches(name):
    def train(loader, first_epoch):
        for epoch in range(first_epoch, 2):
            getattr(loader.sampler, "set_epoch", int)(epoch)
            for batch in loader:
                yield epoch, batch
            yield epoch + 1, None

    seed_all(0)
    loader, run = DataLoader(Noisy(), **ORDERS[name]()), []
    for epoch, batch in train(loader, 0):
        run.append((epoch, batch, json.dumps(loader.state_dict()), torch.get_rng_state()))
    for step in (0, 2, 5, 6, 8):
        epoch, _, state, rng = run[step]
        seed_all(99)
        loader = DataLoader(Noisy(), **ORDERS[name]())
        loader.load_state_dict(json.loads(state))
        if step == 2:
            next(iter(loader))  # A peek.
        torch.set_rng_state(rng)
        assert same([batch for _, batch in train(loader, epoch)], [each[1] for each in run[step + 1 :]]), step


@pytest.mark.parametrize(("before", "after"), [(2, 3), (4, 1), (1, 4)])
def test_a_resume_on_other_ranks_loses_and_repeats_nothing(before, after):
    def loaders(ranks):
        dataset = Noisy(12 * 3 + 2 * 3 * before)
        samplers = [data.DistributedSampler(dataset, ranks, rank) for rank in range(ranks)]
        return [DataLoader(dataset, 3, sampler=sampler) for sampler in samplers]

    old, new, seen = loaders(before), loaders(after), []
    for loader in old:
        loader.sampler.set_epoch(4)
        seen += ids_of(itertools.islice(loader, 2))
    assert all(loader.state_dict() == old[0].state_dict() for loader in old)
    for loader in new:
        loader.load_state_dict(old[0].state_dict())
        seen += ids_of(loader)
    assert sorted(seen) == list(range(len(old[0].dataset)))


def test_a_checkpoint_keeps_the_position(tmp_path):
    old, new = (DataLoader(Noisy(), 4, shuffle=True) for _ in range(2))
    batches = iter(old)
    next(batches)
    ty.save({"loader": old}, tmp_path / "step")
    ty.load(tmp_path / "step", into={"loader": new})
    assert same(list(new), list(batches))


def test_a_state_that_cannot_be_followed_is_refused():
    class Unrepeatable(data.Sampler):
        def __iter__(self):
            return iter(np.random.default_rng().permutation(23).tolist())

    def resumed(old, new):
        list(itertools.islice(old, 3))
        new.load_state_dict(old.state_dict())
        return new

    def sharded(**options):
        return DataLoader(Noisy(), 2, sampler=data.DistributedSampler(Noisy(), 2, 0, **options))

    cases = {
        "does not give the 3 batches": [DataLoader(Noisy(), 4, sampler=Unrepeatable()) for _ in range(2)],
        "the same batch size": [DataLoader(Noisy(), size) for size in (4, 5)],
        "23 samples, and this has 9": [DataLoader(Noisy(size), 4) for size in (23, 9)],
        "seed=0.*seed=1": [sharded(), sharded(seed=1)],
        "has a DistributedSampler": [sharded(), DataLoader(Noisy(), 2)],
    }
    for message, (old, new) in cases.items():
        with pytest.raises(ty.MismatchError, match=message):
            list(resumed(old, new))
    old = sharded()
    old.sampler.set_epoch(3)
    new = resumed(old, sharded())
    new.sampler.set_epoch(0)
    with pytest.raises(ty.MismatchError, match="in epoch 3.*set to epoch 0"):
        list(new)
    new.sampler.set_epoch(4)
    assert len(list(new)) == len(new)


def test_what_it_cannot_do_is_refused_by_name():
    with pytest.raises(TypeError, match="IterableDataset"):
        DataLoader(data.ChainDataset([]))
    with pytest.raises(ValueError, match="batch_size=None"):
        DataLoader(Records(), None)
    with pytest.raises(ValueError, match="in_order"):
        DataLoader(Records(), in_order=False)


def test_it_says_once_why_it_is_not_native():
    loader = DataLoader(Records(), 4)
    with pytest.warns(UserWarning, match="a Records is not an ImageFolder") as caught:
        list(loader), list(loader)
    assert len(caught) == 1 and caught[0].filename == __file__


def test_a_peek_or_a_whole_pass_inside_the_loop_leaves_the_position():
    old, new = (DataLoader(Noisy(), 4, shuffle=True) for _ in range(2))
    batches = iter(old)
    next(batches), next(batches), next(iter(old)), list(old)
    new.load_state_dict(old.state_dict())
    assert same(list(new), list(batches))


def test_only_one_peek_after_loading_is_free():
    old, new = (DataLoader(Noisy(), 4, shuffle=True) for _ in range(2))
    next(iter(old))
    new.load_state_dict(old.state_dict())
    first, second, third = (next(iter(new)) for _ in range(3))
    assert same(first, second) and not same(second, third)


def test_the_state_of_an_ended_epoch_gives_the_next_without_the_global_generators():
    seed_all(0)
    old, new = (DataLoader(Noisy(), 4, shuffle=True) for _ in range(2))
    list(old)
    state, second = old.state_dict(), list(old)
    seed_all(0)
    new.load_state_dict(state)
    assert same(list(new), second)


def test_lasting_workers_end_with_their_loader():
    before = set(multiprocessing.active_children())
    loader = DataLoader[int](range(6), 2, num_workers=1, persistent_workers=True)
    assert len(list(loader)) == 3 and set(multiprocessing.active_children()) > before
    del loader
    assert set(multiprocessing.active_children()) <= before


def test_a_loop_that_sets_no_epoch_and_leaves_early_gets_new_draws():
    loader = DataLoader(Noisy(), 2, sampler=data.DistributedSampler(Noisy(), 2, 0))
    first, second = (list(itertools.islice(loader, 3)) for _ in range(2))
    assert ids_of(first) == ids_of(second) and not same(first[0][1], second[0][1])
