"""Fashion-MNIST in shuffled batches of 256, beside FFCV and tensordict."""

import numpy as np
import torch

import tensoryard as ty
from benchmarks.harness import Figure, median_seconds
from benchmarks.peers import WORKERS, drain, ffcv_loader, write_beton
from examples.prepare import fashion_mnist
from tests.samples import table_of

BATCH, EPOCHS = 256, 10


def run(scratch):
    from ffcv.fields import IntField, NDArrayField
    from tensordict import TensorDict

    pixels, labels = fashion_mnist("train")
    schema = {"image": ty.Array("uint8", (28, 28)), "label": ty.Array("int64")}
    table = table_of(schema, [pixels, labels], scratch / "table")
    fields = {"image": NDArrayField(np.dtype("uint8"), (28, 28)), "label": IntField()}
    beton = write_beton(scratch / "small.beton", fields, list(zip(pixels, labels.tolist())))
    mapped = TensorDict(image=torch.tensor(pixels), label=torch.tensor(labels).long(), batch_size=len(labels))
    mapped = mapped.memmap(str(scratch / "tensordict"))
    epoch = {
        "tensoryard": drain(ty.Loader(table, BATCH, "random", workers=WORKERS)),
        "FFCV": drain(ffcv_loader(beton, BATCH, {})),
        "tensordict": lambda: sum(
            mapped[ids] is not None for ids in torch.randperm(len(labels)).split(BATCH)
        ),
    }
    seconds = median_seconds(
        {name: lambda one=one: [one() for _ in range(EPOCHS)] for name, one in epoch.items()}
    )
    yield from (Figure(name, EPOCHS * len(labels) / time / 1e6, "M/s") for name, time in seconds.items())
    yield Figure("to FFCV", seconds["FFCV"] / seconds["tensoryard"], "x", at_least=2)
