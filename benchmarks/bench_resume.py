"""Inference that resumes: a flush into an empty table and into one of 10 million records, on two ranks.

The large table is 10,000 earlier flushes, whose parts are links to one real file.
"""

import os
import statistics

import numpy as np
import torch
import torch.distributed as dist

import tensoryard as ty
from benchmarks.harness import Figure, timed
from tensoryard.format import Change, commit, new_writer_id, part_name, read_manifest
from tensoryard.storage import open_storage
from tests.launch import run_ranks

SCHEMA = {"logits": ty.Array("float32", (10,))}
RECORDS, FLUSHED, ROUNDS = 10_000_000, 1000, 100
BATCH = {"logits": torch.ones(FLUSHED, 10)}


def write_large(path):
    writer = ty.RankWriter(path, SCHEMA, mode="resume")
    writer.put_batch(BATCH, ids=np.arange(FLUSHED))
    writer.gather()
    head, writer_id = read_manifest(open_storage(path)), new_writer_id()
    parts = [{**head.parts[0], "name": part_name(writer_id, n)} for n in range(1, RECORDS // FLUSHED)]
    for part in parts:
        os.link(path / head.parts[0]["name"], path / part["name"])
    commit(open_storage(path), head, lambda _: Change("table", head.content, parts, append=True))


def save_durably(path):
    with open(path, "wb") as file:
        torch.save({**BATCH, "ids": torch.arange(FLUSHED)}, file)
        file.flush()
        os.fsync(file.fileno())


def measure(rank, scratch):
    """The ranks take turns, so each flush must first catch up with the other rank's."""
    writers = {name: ty.RankWriter(scratch / name, SCHEMA, mode="resume") for name in ("empty", "large")}
    times = {"remaining": [timed(lambda: writers["large"].remaining(range(2 * RECORDS)))]}
    for turn in range(ROUNDS):
        dist.barrier()
        if turn % 2 == rank:
            for name, writer in writers.items():
                writer.put_batch(BATCH, ids=np.arange(FLUSHED) + RECORDS + turn * FLUSHED)
                times.setdefault(name, []).append(timed(writer.flush))
            times.setdefault("save", []).append(timed(lambda turn=turn: save_durably(scratch / f"{turn}.pt")))
    times["gather"] = [timed(writers["large"].gather)]
    return {name: statistics.mean(seconds) for name, seconds in times.items()}


def run(scratch):
    write_large(scratch / "large")
    seconds = run_ranks(measure, 2, scratch)[0]
    yield Figure(f"torch.save and fsync of {FLUSHED:,} records", seconds["save"] * 1000, "ms")
    yield Figure(f"flush of {FLUSHED:,} records, into an empty table", seconds["empty"] * 1000, "ms")
    yield Figure(f"flush of {FLUSHED:,} records, after {RECORDS:,}", seconds["large"] * 1000, "ms")
    yield Figure("flush: large table / empty", seconds["large"] / seconds["empty"], "x", at_most=1.5)
    yield Figure(
        f"remaining, of {RECORDS:,} records in {RECORDS // FLUSHED:,} parts", seconds["remaining"], "s"
    )
    yield Figure("gather", seconds["gather"], "s")
