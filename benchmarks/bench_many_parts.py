"""Opening a table of 100,000 parts and getting its first batch. The parts are links to one real file."""

import os

import numpy as np

import tensoryard as ty
from benchmarks.harness import Figure, median_seconds
from tensoryard.format import Change, Manifest, commit, new_writer_id, part_name, read_manifest
from tensoryard.storage import open_storage
from tests.samples import table_of

FEW, MANY = 10_000, 100_000
_LINKS_TO_A_FILE = 10_000  # File systems limit them.


def table_with(count, scratch):
    path, writer, parts = scratch / str(count), new_writer_id(), []
    path.mkdir()
    for number in range(count):
        if number % _LINKS_TO_A_FILE == 0:
            original = scratch / f"{count}-{number}"
            table_of({"tokens": ty.Array("int32", (1024,))}, [np.zeros((256, 1024), np.int32)], original)
            manifest = read_manifest(open_storage(original))
            (entry,) = manifest.parts
        parts.append({**entry, "name": part_name(writer, number)})
        os.link(original / entry["name"], path / parts[-1]["name"])
    commit(open_storage(path), Manifest(), lambda _: Change("table", manifest.content, parts))
    return path


def run(scratch):
    paths = {count: table_with(count, scratch) for count in (FEW, MANY)}
    for name, work in {
        "opening": ty.open,
        "opening and the first batch": lambda path: next(iter(ty.Loader(path, 64, "quasi_random"))),
    }.items():
        seconds = median_seconds({n: lambda w=work, p=path: w(p) for n, path in paths.items()}, rounds=3)
        yield Figure(f"{name}: {MANY:,} parts", seconds[MANY], "s", at_most=3)
        growth = seconds[MANY] / MANY / (seconds[FEW] / FEW)
        yield Figure(f"{name}: time for each part, to that of {FEW:,}", growth, "x", at_most=1.5)
