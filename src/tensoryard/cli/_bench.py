"""tensoryard bench"""

from __future__ import annotations

import itertools
import time
from typing import Any, get_args

import click

import tensoryard as ty
from tensoryard import transforms as T
from tensoryard.cli._pipelines import imported, steps_of, training_transforms, transforms_option
from tensoryard.cli._terminal import json_option, progress_bar, report
from tensoryard.fields import images_followed
from tensoryard.image import kernel_counts
from tensoryard.loader import OrderName
from tensoryard.storage import open_storage

_SECONDS_BETWEEN_DRAWS = 0.2


@click.command()
@click.argument("path")
@click.option("--batch-size", type=click.IntRange(1), default=128)
@click.option("--order", type=click.Choice(get_args(OrderName)), show_default="random; on S3, quasi_random")
@click.option("--workers", type=click.IntRange(0), show_default="as in ty.Loader", help="Threads.")
@click.option(
    "--size",
    type=click.IntRange(0),
    default=224,
    help="Crop images to this size at random; 0 leaves them whole.",
)
@click.option("--seconds", type=click.FloatRange(0), default=5.0, help="How long to run.")
@transforms_option
@json_option
def bench(
    path: str,
    batch_size: int,
    order: OrderName | None,
    workers: int | None,
    size: int,
    seconds: float,
    pipeline: str | None,
    as_json: bool,
) -> None:
    """Measure how many samples a second the loader delivers from a table."""
    steps = imported(pipeline) if pipeline else training_transforms(size) if size else None
    kernels_before, start = kernel_counts(), time.perf_counter()
    table = ty.open(path)
    if not len(table):
        raise ValueError(f"{path} has no records to load")
    order = order or ("quasi_random" if open_storage(path).is_remote else "random")
    images = [name for name, field in table.schema.items() if isinstance(field.leaf, ty.Image)]
    if pipeline and not images and not isinstance(steps, dict):
        raise ValueError(f"{path} has no image field, so {pipeline} must be a dict that names the fields")
    transforms: dict[str, Any] = steps if isinstance(steps, dict) else {}
    staying = _staying(table) if isinstance(steps, list) else {}
    if isinstance(steps, list):
        transforms = {name: T.Views(name, steps) for name in images}
    loader = ty.Loader(
        table, batch_size, order, transforms=staying | transforms, workers=workers, world_size=1
    )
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
        "transforms": {name: list(map(repr, steps_of(entry))) for name, entry in transforms.items()},
        "step_seconds": _step_seconds(loader),
        "kernels": dict(kernel_counts() - kernels_before),
    }
    report(facts, as_json)


def _staying(table: ty.Table) -> dict[str, Any]:
    """A timing needs no answer to what an array, or a mask beside several images, belongs to."""
    unsure = {name for name, images in images_followed(table.schema).items() if len(images) != 1}
    return {
        name: [] for name, field in table.schema.items() if type(field.leaf) is ty.Array or name in unsure
    }


def _step_seconds(loader: ty.Loader) -> dict[str, float]:
    """The workers' time in each step. Native image steps run inside their column's decode."""
    seconds: dict[str, float] = {}
    for step in loader.stats()["steps"]:
        column = "" if step["column"] is None else f"{step['column']}, "
        name = f"{column}{step['name']}{'' if step['native'] else ' (Python)'}"
        seconds[name] = round(seconds.get(name, 0) + step["seconds"], 3)
    return seconds
