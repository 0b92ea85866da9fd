"""All that the first rank computes in a save of 1,000 sharded tensors by many simulated ranks.

That is decoding their messages, planning, encoding their orders, and making the index from their reports.
It leaves out the way of the messages through the store, and the index's way to the disk.
"""

from functools import cache

import numpy as np

from benchmarks.harness import Figure, in_fresh_process, timed
from tensoryard.checkpoint import CHUNK_BYTES, Written
from tensoryard.checkpoint._collector import collector_paused
from tensoryard.checkpoint._index import write_index
from tensoryard.checkpoint.save._describe import Description, describe
from tensoryard.checkpoint.save._plan_cache import plan_for
from tensoryard.format import decode, encode
from tensoryard.storage import open_storage
from tests.checkpoint.simulated import Mesh, State, rows_of, whole
from tests.support import memory_mb, reset_peak_memory

TENSORS, LAYER = 1000, 10  # A layer's tensors have shapes of their own.
mesh_of = cache(Mesh)


def model(ranks, mesh, place, shards, replicated=False):
    layer = [
        rows_of((8 * ranks, 1024 + n), mesh, place, shards, has_replicas=replicated) for n in range(LAYER)
    ]
    return {f"model.layers.{n}.weight": layer[n % LAYER]._replace(content=place + n) for n in range(TENSORS)}


def fully_sharded(rank, ranks):
    return model(ranks, mesh_of(range(ranks)), rank, ranks)


def with_own_state(rank, ranks):
    own = {f"loader of rank {rank}": whole((5000 + rank,)), "generator": whole((5056,), content=rank)}
    return fully_sharded(rank, ranks) | own


def hybrid(rank, ranks):
    return model(ranks, mesh_of(range(ranks)), rank % (ranks // 8), ranks // 8, replicated=True)


def on_separate_meshes(rank, ranks):
    first = rank - rank % 8
    return model(ranks, mesh_of(range(first, first + 8)), rank % 8, 8)


def messages_of(layout, ranks):
    states = (State({"step": 100, **layout(rank, ranks)}) for rank in range(ranks))
    return [encode(tuple(describe(state, range(ranks)))) for state in states]


@collector_paused()  # As in a save.
def plan_and_deal(messages):
    descriptions = [Description(*decode(message)) for message in messages]
    plan = plan_for(descriptions, CHUNK_BYTES)
    return plan, plan.layout(descriptions), [encode(orders) for orders in plan.orders]


def seconds_of_a_save(messages):
    planned = []
    seconds = timed(lambda: planned.extend(plan_and_deal(messages)))
    plan, layout, _ = planned
    places = np.array_split(np.zeros((len(plan.chunks.tensors), 2), np.int64), len(messages))
    reports = [encode(([], own)) for own in places]

    def make_index():
        written = Written.by_all(Written(*decode(report)) for report in reports)
        write_index(open_storage(None), "index.safetensors", layout, plan.chunks, written.places)

    return seconds + timed(make_index)


def measure(layout, ranks):
    """The seconds of the first save and of the next, and the megabytes that they take."""
    messages = messages_of(layout, ranks)
    reset_peak_memory()
    before = memory_mb("VmRSS")
    return seconds_of_a_save(messages), seconds_of_a_save(messages), memory_mb("VmHWM") - before


def run(scratch):
    first, again, memory = in_fresh_process(measure, fully_sharded, 1024)
    yield Figure("1,024 ranks, fully sharded: the first plan", first, "s", at_most=1)
    yield Figure("  each later plan", again, "s")
    yield Figure("  memory", memory, "MB")
    for name, layout in [
        ("with keys and values of each rank's own", with_own_state),
        ("8 replicas of each shard", hybrid),
        ("equal on 128 meshes of 8", on_separate_meshes),
    ]:
        yield Figure(f"  {name}: the first plan", in_fresh_process(measure, layout, 1024)[0], "s", at_most=1)
    first, again, memory = in_fresh_process(measure, fully_sharded, 10_000)
    yield Figure("10,000 ranks, fully sharded: the first plan", first, "s", at_most=10)
    yield Figure("  each later plan", again, "s")
    yield Figure("  memory", memory, "MB")
