"""The first rank's plan for many simulated ranks, against what counting element by element gives."""

import math
import random
from itertools import pairwise, product

import numpy as np
import pytest

import tensoryard as ty
from tensoryard.checkpoint.save._describe import describe
from tensoryard.checkpoint.save._orders import read_orders
from tensoryard.checkpoint.save._plan import make_plan
from tests.checkpoint.simulated import Mesh, Shard, State, regions, rows_of, whole


def planned(items_by_rank, chunk_bytes=16 << 20):
    """The layout, and each chunk as its rank, the shard there, its tensor and its box."""
    states = [State(items) for items in items_by_rank]
    descriptions = [describe(state, range(len(states))) for state in states]
    plan = make_plan(descriptions, chunk_bytes)
    ordered = [
        (rank, state.shards[shard], (offsets, sizes))
        for rank, state in enumerate(states)
        for shard, _, offsets, sizes in read_orders(state, plan.orders[rank])
    ]
    in_index = [ordered[place] for place in plan.chunks.sorted(np.arange(len(ordered)))]
    assert [number for *_, box in in_index for number in sum(box, ())] == plan.chunks.boxes.tolist()
    chunks = [(rank, shard, tensor, box) for (rank, shard, box), tensor in zip(in_index, plan.chunks.tensors)]
    return plan.layout(descriptions), chunks


def variants(layout, key):
    return [(sorted(variant.holders), variant.detail) for variant in layout.variants(layout.find(key, ""))]


def loads(chunks, ranks):
    return np.bincount(
        [chunk[0] for chunk in chunks], [4 * math.prod(chunk[3][1]) for chunk in chunks], ranks
    )


def random_dtensor(rng, ranks, content, scale):
    """A grid of boxes, dealt to the ranks at random: some get several or none, and some boxes have copies."""
    shape, mesh = tuple(rng.randint(1, 6 * scale) for _ in range(rng.randint(0, 3))), Mesh(ranks)
    cuts = [pairwise(sorted({0, length, *rng.choices(range(length), k=2)})) for length in shape]
    held = {rank: [] for rank in ranks}
    for sides in product(*cuts):
        for rank in rng.sample(ranks, rng.randint(1, min(2, len(ranks)))):
            held[rank].append((tuple(a for a, _ in sides), tuple(b - a for a, b in sides)))
    return {rank: Shard(shape, regions(*boxes), mesh, content) for rank, boxes in held.items()}


def random_states(rng, scale=1):
    states = [{} for _ in range(rng.randint(1, 9))]
    for key in range(rng.randint(0, 12)):
        ranks = sorted(rng.sample(range(len(states)), rng.randint(1, len(states))))
        shape = tuple(rng.randint(0, 6 * scale) for _ in range(rng.randint(0, 3)))
        kind = rng.choice(["value", "whole", "sharded", "two meshes", "tied"])
        if kind == "value":
            items = {rank: rng.randint(0, 1) for rank in ranks}
        elif kind == "whole":
            items = {rank: whole(shape, 100 * key + rng.randint(0, 1)) for rank in ranks}
        elif kind == "tied":
            items = {
                rank: state[f"k{key - 1}"] for rank, state in enumerate(states) if f"k{key - 1}" in state
            }
        else:
            groups = [ranks] if kind == "sharded" else filter(None, [ranks[::2], ranks[1::2]])
            items = {}
            for number, group in enumerate(groups):
                items |= random_dtensor(rng, group, 100 * key + number, scale)
        for rank, item in items.items():
            states[rank][f"k{key}"] = item
    return states


def within(box):
    return tuple(slice(start, start + size) for start, size in zip(*box))


@pytest.mark.parametrize("seed", range(60))
def test_each_element_is_written_once_by_a_rank_that_has_it(seed):
    rng = random.Random(seed)
    states, chunk_bytes = random_states(rng), rng.choice([4, 40, 1000])
    layout, chunks = planned(states, chunk_bytes)
    counts, contents = [np.zeros(tensor.shape, int) for tensor in layout.tensors], {}
    for _, shard, tensor, box in chunks:
        held = np.zeros(shard.shape, bool)
        for region in shard.regions:
            held[within(region[:2])] = True
        assert held[within(box)].all() and 4 * math.prod(box[1]) <= chunk_bytes
        assert contents.setdefault(tensor, shard.content) == shard.content
        counts[tensor][within(box)] += 1
    assert all((count == 1).all() for count in counts)
    for rank, state in enumerate(states):
        for key, item in state.items():
            (detail,) = [detail for holders, detail in variants(layout, key) if rank in holders]
            if isinstance(item, Shard):
                assert layout.tensors[detail].shape == item.shape
                assert 0 in item.shape or contents[detail] == item.content
            else:
                assert detail == item


def test_dtensors_on_separate_meshes_are_one_only_if_every_shard_is_equal():
    contents = [(1, 2), (2, 1), (1, 2), (1, 3)]  # The second mesh has the first one's shards, swapped.
    meshes = [Mesh([2 * n, 2 * n + 1]) for n in range(4)]
    shards = [
        rows_of((4, 3), meshes[n], place, 2, content=contents[n][place]) for n in range(4) for place in (0, 1)
    ]
    layout, chunks = planned([{"w": shard} for shard in shards])
    assert variants(layout, "w") == [([0, 1, 4, 5], 0), ([2, 3], 1), ([6, 7], 2)]
    assert len(chunks) == 6


def test_dtensors_are_tied_only_if_they_are_on_every_rank():
    mesh = Mesh([0, 1])
    first, second = (rows_of((4,), mesh, place, 2) for place in (0, 1))
    layout, _ = planned(
        [{"a": first, "b": first, "c": first}, {"a": second, "b": second, "c": second._replace()}]
    )
    assert [variants(layout, key) for key in "abc"] == [[([0, 1], 0)], [([0, 1], 0)], [([0, 1], 1)]]


def test_replicas_are_spread_evenly_and_small_ones_stay_together():
    mesh, small = Mesh(range(32)), {f"small{n}": whole((4,), n) for n in range(100)}
    states = [
        {"w": rows_of((4096, 4096), mesh, rank % 4, 4, has_replicas=True), **small} for rank in range(32)
    ]
    states[0]["own"] = whole((1 << 17,))
    _, chunks = planned(states)
    assert loads(chunks, 32).max() <= 1.08 * loads(chunks, 32).mean()
    assert len({rank for rank, shard, *_ in chunks if shard.shape == (4,)}) == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda shard: shard._replace(content=2), "'w': ranks 1 and 33 should hold replicas"),
        (lambda shard: shard._replace(regions=regions(((1,), (1,)))), "'w' of shape .64,.: .* 65 of 64"),
        (lambda shard: shard._replace(shape=(65,)), "'w' of shape .65,.: .* 2 of 65"),
    ],
)
def test_one_odd_rank_among_many_is_refused(change, cause):
    mesh = Mesh(range(64))
    states = [{"w": rows_of((64,), mesh, rank % 32, 32, has_replicas=True)} for rank in range(64)]
    states[33]["w"] = change(states[33]["w"])
    with pytest.raises(ty.MismatchError, match=cause):
        planned(states)


def test_keys_that_read_alike_stay_apart():
    keys = ["1", 1, "a\tb", "a\nb", '"1"']
    layout, _ = planned([{key: number for number, key in enumerate(keys)}, {1: 1}])
    assert [(entry.key, len(entry.variants[0].holders)) for entry in layout.entries[1:]] == [
        (key, 2 if key == 1 else 1) for key in keys
    ]
