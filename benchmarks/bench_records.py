"""Gathering large records from two ranks, and putting and reading tiny ones."""

import io
import statistics
import time

import numpy as np
import torch
import torch.distributed as dist

import tensoryard as ty
from benchmarks.harness import Figure, median_seconds
from tests.launch import run_ranks
from tests.support import memory_mb, reset_peak_memory

LARGE = {"mask": ty.Array("float32", (112, 112)), "labels": ty.Array("int32", (4, 64, 64))}
LARGE_BYTES = 4 * (112 * 112 + 4 * 64 * 64)
LARGE_RECORDS, RECORDS_PAST_2_GB = 5_000, 20_000
TINY = {"box": ty.Array("float32", (4,)), "scores": ty.Array("float32", (6,)), "label": ty.Array("int64")}
TINY_RECORDS, TINY_READS, TINY_BATCH = 500_000, 100_000, 4_096


class StreamStorage:
    """The method of DensePose's tensor storage: fields end to end in a stream, with no checksum."""

    def __init__(self, schema):
        self.stream, self.count = io.BytesIO(), 0
        dtypes = {name: torch.empty(0, dtype=field.dtype).numpy().dtype for name, field in schema.items()}
        self.fields = [
            (name, dtypes[name], field.shape, dtypes[name].itemsize * int(np.prod(field.shape)))
            for name, field in sorted(schema.items())
        ]
        self.record_bytes = sum(size for *_, size in self.fields)

    def put(self, record):
        for name, _, shape, size in self.fields:
            assert record[name].shape == shape
            data = record[name].cpu().numpy().tobytes()
            assert len(data) == size
            self.stream.write(data)
        self.count += 1
        return self.count - 1

    def __getitem__(self, record_id):
        self.stream.seek(record_id * self.record_bytes)
        return {
            name: torch.as_tensor(np.frombuffer(self.stream.read(size), dtype).reshape(shape).copy())
            for name, dtype, shape, size in self.fields
        }


def large_records(count):
    mask, labels = torch.rand(112, 112), torch.randint(25, (4, 64, 64), dtype=torch.int32)
    return ({"mask": mask + number, "labels": labels + number} for number in range(count))


def filled(writer, records):
    for record in records:
        writer.put(record)
    return writer


def gather_once(rank, method, counts, path=None):
    """Seconds, and the MB by which this rank's memory grew at its peak."""
    records = large_records(counts[rank])
    if method == "tensoryard":
        gather = filled(ty.RankWriter(path, LARGE), records).gather
    else:
        own = list(records) if method == "gather_object" else filled(StreamStorage(LARGE), records).stream

        def gather():
            dist.gather_object(own, gathered := None if rank else [None, None])
            return gathered

    dist.barrier()
    reset_peak_memory()
    before, start = memory_mb("VmRSS"), time.perf_counter()
    result = gather()
    seconds, grown = time.perf_counter() - start, memory_mb("VmHWM") - before
    assert rank or len(result) == (sum(counts) if method == "tensoryard" else 2)
    return seconds, grown


def gathers(scratch):
    def growth(megabytes, records):
        return megabytes * 2**20 / (records * LARGE_BYTES)

    methods, counts = ("gather_object", "DensePose's method", "tensoryard"), [LARGE_RECORDS] * 2
    rounds = [{name: run_ranks(gather_once, 2, name, counts)[0] for name in methods} for _ in range(3)]
    seconds = {name: statistics.median(each[name][0] for each in rounds) for name in methods}
    for name in methods:
        yield Figure(f"gather from RAM: {name}", seconds[name], "s")
    yield Figure(
        "gather from RAM: speed / gather_object", seconds[methods[0]] / seconds["tensoryard"], "x", 5
    )
    for name in methods:
        grown = growth(max(each[name][1] for each in rounds), LARGE_RECORDS)
        target = 1.15 if name == "tensoryard" else None
        yield Figure(f"growth of dst / bytes received: {name}", grown, "x", at_most=target)
    _, grown = run_ranks(gather_once, 2, "tensoryard", [0, RECORDS_PAST_2_GB])[0]
    yield Figure(
        "growth of dst / bytes received: 2.3 GB", growth(grown, RECORDS_PAST_2_GB), "x", at_most=1.15
    )
    on_disk, _ = run_ranks(gather_once, 2, "tensoryard", counts, scratch / "shared")[0]
    yield Figure("gather on a shared disk", on_disk, "s")


def tiny_records():
    columns = {"box": torch.rand(TINY_BATCH, 4), "scores": torch.rand(TINY_BATCH, 6)}
    columns["label"] = torch.arange(TINY_BATCH)
    record = {name: column[0].clone() for name, column in columns.items()}
    records, batches = [record] * TINY_RECORDS, 10 * TINY_RECORDS // TINY_BATCH
    order = np.random.default_rng(0).permutation(TINY_RECORDS)[:TINY_READS].tolist()
    peer, table = filled(StreamStorage(TINY), records), filled(ty.RankWriter(None, TINY), records).gather()

    def read(source):
        for record_id in order:
            source[record_id]

    def put_batches():
        writer = ty.RankWriter(None, TINY)
        for _ in range(batches):
            writer.put_batch(columns)
        writer.gather()

    seconds = median_seconds(
        {
            "put: DensePose's method": lambda: filled(StreamStorage(TINY), records),
            "put: tensoryard": lambda: filled(ty.RankWriter(None, TINY), records).gather(),
            "get: DensePose's method": lambda: read(peer),
            "get: tensoryard": lambda: read(table),
            "put_batch": put_batches,
        },
        rounds=3,
    )
    targets = {"put: tensoryard": 200_000, "get: tensoryard": 150_000, "put_batch": 10_000_000}
    counts = {"put": TINY_RECORDS, "get": TINY_READS, "put_batch": batches * TINY_BATCH}
    for name, taken in seconds.items():
        count = counts[name.partition(":")[0]]
        yield Figure(f"tiny records, {name}", count / taken, "records/s", at_least=targets.get(name))


def run(scratch):
    yield from gathers(scratch)
    yield from tiny_records()
