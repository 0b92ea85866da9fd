"""tensoryard bench"""

from __future__ import annotations

import itertools
import time
from typing import get_args

import click

import tensoryard as ty
from tensoryard.cli._show import training_transforms
from tensoryard.cli._terminal import json_option, progress_bar, report
from tensoryard.image import kernel_counts
from tensoryard.loader import OrderName
from tensoryard.storage import open_storage

_SECONDS_BETWEEN_DRAWS = 0.2


@click.command()
@click.argument("path")
@click.option("--batch-size", type=click.IntRange(1), default=128)
@click.option("--order", type=click.Choice(get_args(OrderName)), show_default="random; on S3, quasi_random")
@click.option(
    "--workers", type=click.IntRange(0), show_default="one for each core, up to 16", help="Threads."
)
@click.option(
    "--size",
    type=click.IntRange(0),
    default=224,
    help="Crop images to this size at random; 0 leaves them whole.",
)
@click.option("--seconds", type=click.FloatRange(0), default=5.0, help="How long to run.")
@json_option
def bench(
    path: str,
    batch_size: int,
    order: OrderName | None,
    workers: int | None,
    size: int,
    seconds: float,
    as_json: bool,
) -> None:
    """Measure how many samples a second the loader delivers from a table."""
    kernels_before, start = kernel_counts(), time.perf_counter()
    table = ty.open(path)
    if not len(table):
        raise ValueError(f"{path} has no records to load")
    order = order or ("quasi_random" if open_storage(path).is_remote else "random")
    images = [name for name, field in table.schema.items() if field.is_picture and size]
    transforms = {name: training_transforms(size) for name in images}
    loader = ty.Loader(table, batch_size, order, transforms=transforms, workers=workers, world_size=1)
    samples, first_batch, drawn = 0, 0.0, 0.0
    with progress_bar("Loading (milliseconds)") as progress:
        for batch in (batch for _ in itertools.count() for batch in loader):
            samples += len(batch.ids)
            elapsed = time.perf_counter() - start
            first_batch = first_batch or elapsed
            if elapsed >= seconds:
                break
            if elapsed > drawn + _SECONDS_BETWEEN_DRAWS:
                progress(round((drawn := elapsed) * 1000), round(seconds * 1000))
    facts = {
        "samples_per_second": round(samples / elapsed),
        "first_batch_seconds": round(first_batch, 3),
        "samples": samples,
        "batch_size": batch_size,
        "order": order,
        "workers": loader.workers,
        "transforms": {name: list(map(repr, chain)) for name, chain in transforms.items()},
        "kernels": dict(kernel_counts() - kernels_before),
    }
    report(facts, as_json)
