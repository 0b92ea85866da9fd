"""tensoryard show"""

from __future__ import annotations

import math
from typing import Any

import click
import numpy as np
import PIL.Image
import PIL.ImageDraw

import tensoryard as ty
from tensoryard.cli._terminal import printable

_CAPTION_HEIGHT, _GAP = 14, 4


def training_transforms(size: int) -> list[Any]:
    return [ty.RandomResizedCrop(size), ty.RandomHorizontalFlip()]


def _caption(table: ty.Table, record_id: int) -> str:
    field = table.schema.get("label")
    if not isinstance(field, ty.Array) or field.shape:
        return str(record_id)
    label, classes = table.take([record_id], ["label"])["label"].item(), table.metadata.get("classes")
    named = isinstance(classes, list) and isinstance(label, int) and 0 <= label < len(classes)
    name = printable(classes[label]) if named else ""  # type: ignore[index]
    # The label's number stands in for a name that Pillow's own font cannot draw.
    return f"{record_id}: {name if name and name.isascii() else label}"


@click.command()
@click.argument("path")
@click.option("-o", "--out", default="contact-sheet.png", help="The PNG file to write.")
@click.option(
    "--count", type=click.IntRange(1, 1024), default=32, help="Images, spread evenly over the table."
)
@click.option("--size", type=click.IntRange(16, 512), default=160, help="Pixels along a tile's side.")
@click.option("--field", show_default="the first image field", help="The field to show.")
@click.option("--augment", is_flag=True, help="Show random resized crops and flips, as training sees them.")
@click.option("--seed", default=0, help="For --augment.")
def show(path: str, out: str, count: int, size: int, field: str | None, augment: bool, seed: int) -> None:
    """Draw a table's images, with their ids and labels, on a contact sheet."""
    table = ty.open(path)
    image_fields = [name for name, kind in table.schema.items() if kind.is_picture]
    field = field or next(iter(image_fields), None)
    if field is None or field not in image_fields:
        raise ValueError(
            f"{path} has no image field{f' {field!r}' if field else ''}; its fields are {table.schema}"
        )
    if not len(table):
        raise ValueError(f"{path} has no records to show")
    ids = np.linspace(0, len(table) - 1, min(count, len(table))).round().astype(np.int64)
    transforms = {field: training_transforms(size) if augment else []}
    loader = ty.Loader(table, 1, seed=seed, indices=ids, fields=[field], transforms=transforms, world_size=1)
    across = min(len(ids), math.ceil(math.sqrt(2 * len(ids))))
    width, height = size + _GAP, size + _CAPTION_HEIGHT + _GAP
    sheet = PIL.Image.new("RGB", (across * width, math.ceil(len(ids) / across) * height), "white")
    for number, batch in enumerate(loader):
        image = PIL.Image.fromarray(batch[field][0].permute(1, 2, 0).numpy())
        fitted = [max(1, side * size // max(image.size)) for side in image.size]
        tile = PIL.Image.new("RGB", (size, size + _CAPTION_HEIGHT), "white")
        tile.paste(image.resize((fitted[0], fitted[1])), ((size - fitted[0]) // 2, (size - fitted[1]) // 2))
        PIL.ImageDraw.Draw(tile).text((0, size), _caption(table, int(batch.ids)), fill="black")
        sheet.paste(tile, (number % across * width + _GAP // 2, number // across * height + _GAP // 2))
    sheet.save(out, "PNG")
    click.echo(f"Wrote {len(ids)} images to {printable(out)}")
