"""Documents of about 100 tokens (lognormal) as packed sequences and as padded batches, and mixtures."""

import importlib.util
from functools import partial

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

import tensoryard as ty
from benchmarks.harness import Figure, median_seconds, timed
from benchmarks.peers import WORKERS, drain
from tests.samples import table_of
from tests.text.support import documents, lognormal

NEEDS_PEERS = True
DOCUMENTS, EOS = 300_000, 50256


def nanogpt_epoch(data, length, batch_size, steps):
    """Its get_batch: windows that know no documents. It maps the file anew each time, which we spare it."""
    for _ in range(steps):
        starts = torch.randint(len(data) - length, (batch_size,))
        for shift in 0, 1:
            windows = [data[start + shift : start + shift + length] for start in starts.tolist()]
            torch.stack([torch.from_numpy(window.astype(np.int64)) for window in windows])


def grain_rates(lists, length, batch_size):
    import grain

    lists = [tokens[:length] for tokens in lists]  # Its first fit refuses longer documents.
    source = grain.MapDataset.source([{"tokens": tokens.numpy()} for tokens in lists]).shuffle(0)
    records = source.to_iter_dataset(grain.ReadOptions(0, 0))  # Threads only slow it down here.
    lengths, packers = {"tokens": length}, grain.experimental
    packed = {
        "cut": packers.ConcatThenSplitIterDataset(records, length_struct=lengths),
        "best_fit": packers.FirstFitPackIterDataset(records, length_struct=lengths, num_packing_bins=16),
    }
    tokens = sum(map(len, lists))
    return {method: tokens / timed(drain(rows.batch(batch_size))) for method, rows in packed.items()}


def sequences(scratch, table, tokens, length, batch_size):
    views = {method: ty.sequences(table, length, method=method, eos=EOS) for method in ("cut", "best_fit")}
    loaders = {
        method: ty.Loader(view, batch_size, "random", workers=WORKERS) for method, view in views.items()
    }
    nanogpt = partial(
        nanogpt_epoch,
        np.memmap(scratch / "train.bin", np.uint16, "r"),
        length,
        batch_size,
        len(loaders["cut"]),
    )
    seconds = median_seconds({**{m: drain(each) for m, each in loaders.items()}, "nanoGPT": nanogpt})
    shape = f"{batch_size} x {length}"
    yield from (
        Figure(f"{shape}: {name}", tokens / time / 1e6, "M tokens/s") for name, time in seconds.items()
    )
    for method in views:
        yield Figure(f"{shape}: {method} to nanoGPT", seconds["nanoGPT"] / seconds[method], "x", at_least=1)
    extra = 100 * (len(views["best_fit"]) / len(views["cut"]) - 1)
    yield Figure(f"{shape}: best_fit's extra sequences", extra, "%", at_most=0.5)
    if importlib.util.find_spec("grain"):
        for method, rate in grain_rates(table.take(range(5000))["tokens"], length, batch_size).items():
            yield Figure(f"{shape}: {method} to Grain", tokens / seconds[method] / rate, "x", at_least=50)
    else:
        print("  Grain is not installed, so it is left out")


def padding(table):
    plain = ty.Loader(table, 32, "random", workers=WORKERS)
    lists = [batch["tokens"] for batch in plain]
    contenders = {
        "Pad": drain(ty.Loader(table, 32, "random", transforms={"tokens": [ty.Pad()]}, workers=WORKERS)),
        "the loader's lists, then pad_sequence": lambda: [
            pad_sequence(b["tokens"], True).shape for b in plain
        ],
        "pad_sequence alone, on lists in memory": lambda: [pad_sequence(each, True).shape for each in lists],
    }
    seconds, tokens = median_seconds(contenders, rounds=3), int(table.lengths("tokens").sum())
    yield from (Figure(name, tokens / time / 1e6, "M tokens/s") for name, time in seconds.items())
    for name in list(contenders)[1:]:
        yield Figure(f"Pad to {name}", seconds[name] / seconds["Pad"], "x", at_least=3)


def mixtures(scratch):
    """The same records as 2 sources and as 1,000, each in a folder of its own."""
    contenders = {}
    for count in 2, 1000:
        lengths = np.split(lognormal(200_000), count)
        tables = [documents(each, scratch / f"{count}-{n}", "uint16") for n, each in enumerate(lengths)]
        rows = [np.zeros((20_000 // count, 64), np.int32)]
        sources = {
            "sequences of 1,024": [ty.sequences(table, 1024) for table in tables],
            "rows of 64": [table_of({"x": ty.Array("int32", 64)}, rows) for _ in tables],
        }
        for (kind, views), size in zip(sources.items(), (20_000, 1_000_000)):
            data = ty.mix({str(n): (view, 1 + n % 7) for n, view in enumerate(views)}, size)
            contenders[kind, count] = drain(ty.Loader(data, 32, "random", workers=WORKERS))
    seconds = median_seconds(contenders)
    for kind in sources:
        ratio = seconds[kind, 1000] / seconds[kind, 2]
        yield Figure(f"a mix of {kind}: time with 1,000 sources to 2", ratio, "x", at_most=2)


def run(scratch):
    torch.set_num_threads(1)
    lengths = lognormal(DOCUMENTS)
    table, tokens = documents(lengths, scratch / "table", "uint16"), int(lengths.sum()) + DOCUMENTS
    np.arange(tokens).astype(np.uint16).tofile(scratch / "train.bin")
    yield from sequences(scratch, table, tokens, 1024, 12)
    yield from sequences(scratch, table, tokens, 4096, 8)
    yield from padding(documents(lengths[:100_000], scratch / "short", "int32"))
    yield from mixtures(scratch)
