"""Random rows of a large table, beside torch's own indexing."""

import os
import statistics
from itertools import cycle

import torch

import tensoryard as ty
from benchmarks.harness import Figure, median_seconds, timed

TABLE_ROWS, ROWS = 1_000_000, 100_000
ROUNDS = 9
CALLS = 8  # Timed together, as a training loop makes them.
PAUSE = 0.03  # torch's threads spin for milliseconds after a call, which would slow the next contender.
SCATTER_TARGETS = {16: 1.3, 128: 1.3, 1024: None}  # By the floats in a row.
GATHERED_BYTES = [16, 64, 128, 256, 400, 512, 1024, 4096, 16_384]  # Of a row.
LARGEST_GATHERED_TABLE = 1 << 30


def share_spent_in_call(start):
    shares = []
    for _ in range(ROUNDS):
        handles = []
        call = timed(lambda: handles.append(start()))  # noqa: B023
        shares.append(call / (call + timed(handles[0].wait)))
    return statistics.median(shares)


def seconds_per_call(contenders):
    repeated = {name: lambda work=work: [work() for _ in range(CALLS)] for name, work in contenders.items()}
    return {name: seconds / CALLS for name, seconds in median_seconds(repeated, ROUNDS, PAUSE).items()}


def fresh_indices(table_rows=TABLE_ROWS):
    """Another index for every call, or the rows of the narrow table would come from the cache."""
    return cycle(
        [torch.randperm(table_rows)[: table_rows * ROWS // TABLE_ROWS].clone() for _ in range(CALLS)]
    )


def compared(name, nbytes, ours, peer_name, peer, target):
    seconds = seconds_per_call({"ours": lambda: ours().wait(), "peer": peer})
    yield Figure(name, nbytes / seconds["ours"] / 1e9, "GB/s")
    yield Figure(f"{name}, to {peer_name}", seconds["peer"] / seconds["ours"], "x", target)


def gathering(row_bytes):
    table = torch.ones(min(TABLE_ROWS, LARGEST_GATHERED_TABLE // row_bytes), row_bytes // 4)
    indices = fresh_indices(len(table))
    values = table[next(indices)]
    return compared(
        f"gather, {row_bytes}-byte rows",
        values.nbytes,
        lambda: ty.async_read(table, values, next(indices)),
        "index_select",
        lambda: torch.index_select(table, 0, next(indices), out=values),
        1.3,
    )


def on_cpu(width, scatter_target):
    table, values = torch.ones(TABLE_ROWS, width), torch.ones(ROWS, width)
    indices, name = fresh_indices(), f"{4 * width}-byte rows"

    def read():
        return ty.async_read(table, values, next(indices))

    def write():
        return ty.async_write(values, table, index=next(indices))

    def peer():
        table.index_copy_(0, next(indices), values)

    yield from compared(f"scatter, {name}", values.nbytes, write, "index_copy_", peer, scatter_target)
    if width >= 128:
        for call, start in {"async_read": read, "async_write": write}.items():
            yield Figure(f"time in {call}, of the copy's, {name}", share_spent_in_call(start), at_most=0.1)


def adding(width, dtype=torch.float32):
    rows, values = ty.HostRows((TABLE_ROWS, width), dtype), torch.ones(ROWS, width, dtype=dtype)
    table, indices = rows.state_dict()["rows"].fill_(1), fresh_indices()
    seconds = seconds_per_call(
        {
            "ours": lambda: rows.add(values, next(indices)).wait(),
            "peer": lambda: table.index_add_(0, next(indices), values),
        }
    )
    name = f"add, {values[0].nbytes}-byte rows of {dtype}, to index_add_"
    yield Figure(name, seconds["peer"] / seconds["ours"], "x", 1)


def from_disk(path):
    shape, index = (TABLE_ROWS, 128), torch.randperm(TABLE_ROWS)[: ROWS // 50]
    ty.HostRows(shape, path=path).load_state_dict({"rows": torch.ones(shape)})

    def cold_seconds(read):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        rows = ty.HostRows(shape, path=path)
        return timed(lambda: read(rows))

    reads = [lambda rows: rows.pull(index).wait(), lambda rows: rows.state_dict()["rows"][index]]
    ours, peer = map(statistics.median, zip(*([cold_seconds(read) for read in reads] for _ in range(3))))
    yield Figure("pull from a file not in memory, 512-byte rows", len(index) / ours, "rows/s")
    yield Figure("pull from a file not in memory, to indexing its mapping", peer / ours, "x")


def run(scratch):
    for row_bytes in GATHERED_BYTES:
        yield from gathering(row_bytes)
    for width, target in SCATTER_TARGETS.items():
        yield from on_cpu(width, target)
        yield from adding(width)
    for dtype in torch.float16, torch.bfloat16:
        yield from adding(256, dtype)
    yield from from_disk(scratch / "rows.safetensors")
