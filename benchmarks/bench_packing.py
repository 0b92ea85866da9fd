"""Packing 200,000 documents of about 100 tokens (lognormal), beside Hugging Face's `datasets`.

Each contender ends with a dataset that it can open. Ours is on the disk by then, and theirs only in the page
cache, so they are also timed with a sync of their files.
"""

import itertools
import os
import shutil
from pathlib import Path

import numpy as np

import tensoryard as ty
from benchmarks.harness import Figure, median_seconds
from benchmarks.peers import WORKERS
from tests.text.support import lognormal

DOCUMENTS = 200_000
NARROW = {"tokens": ty.Array("uint16", (None,))}


def run(scratch):
    os.environ["HF_HUB_OFFLINE"] = "1"
    import datasets
    import pyarrow as pa
    import pyarrow.parquet as pq

    datasets.disable_progress_bars()
    offsets = np.concatenate([[0], np.cumsum(lognormal(DOCUMENTS))])
    tokens = np.random.default_rng(0).integers(50_257, size=offsets[-1], dtype=np.int32)
    column = pa.ListArray.from_arrays(offsets, tokens)
    parquet = str(scratch / "tokens.parquet")
    pq.write_table(pa.table({"tokens": column}), parquet, row_group_size=10_000)
    narrow = datasets.Features({"tokens": datasets.Sequence(datasets.Value("uint16"))})
    numbers = itertools.count()

    def into_a_new_folder(work):
        return lambda: work(str(scratch / "packed" / str(next(numbers))))

    def compare(name, ours, theirs, rounds):
        def synced(folder):
            theirs(folder)
            for path in Path(folder).rglob("*.arrow"):
                with open(path, "rb") as file:
                    os.fsync(file.fileno())

        contenders = {"tensoryard": ours, "datasets": theirs, "datasets, synced": synced}
        seconds = median_seconds({who: into_a_new_folder(work) for who, work in contenders.items()}, rounds)
        shutil.rmtree(scratch / "packed")
        yield from (Figure(f"{name}: {who}", time, "s") for who, time in seconds.items())
        for peer in "datasets", "datasets, synced":
            yield Figure(f"{name}: speed to {peer}", seconds[peer] / seconds["tensoryard"], "x", at_least=1)

    for name, schema, features in [("Parquet", None, None), ("Parquet, to uint16", NARROW, narrow)]:
        yield from compare(
            name,
            lambda folder, schema=schema: ty.pack(parquet, folder, schema, WORKERS),
            lambda folder, features=features: datasets.Dataset.from_parquet(parquet, None, features, folder),
            rounds=5,
        )
    lists = column.to_pylist()
    records = [{"tokens": document} for document in lists]
    yield from compare(
        "Python lists",
        lambda folder: ty.pack(records, folder, NARROW, WORKERS),
        lambda folder: datasets.Dataset.from_dict({"tokens": lists}, narrow).save_to_disk(folder),
        rounds=2,
    )
    yield from compare(
        "a generator of lists",
        lambda folder: ty.pack(iter(records), folder, NARROW, WORKERS),
        # Its fingerprint would otherwise pickle all the records.
        lambda folder: datasets.Dataset.from_generator(records.__iter__, narrow, folder, fingerprint="0"),
        rounds=1,
    )
