"""tensoryard show"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from typing import Any

import click
import numpy as np
import PIL.Image
import PIL.ImageDraw
import torch

import tensoryard as ty
from tensoryard import transforms as T
from tensoryard.cli._pipelines import imported, steps_of, training_transforms, transforms_option
from tensoryard.cli._terminal import printable

_CAPTION_HEIGHT, _GAP = 14, 4
_BOX_COLOUR = (255, 255, 0)
_CLASS_COLOURS = (np.arange(256)[:, None] * [157, 59, 211] + [70, 0, 30]) % 256  # Neighbours differ a lot.


@click.command()
@click.argument("path")
@click.option("-o", "--out", default="contact-sheet.png", help="The PNG file to write.")
@click.option(
    "--count", type=click.IntRange(1, 1024), default=32, help="Images, spread evenly over the table."
)
@click.option("--size", type=click.IntRange(16, 512), default=160, help="Pixels along a tile's side.")
@click.option("--field", show_default="the first image field", help="The field to show.")
@click.option("--augment", is_flag=True, help="Show random resized crops and flips, as training sees them.")
@click.option("--seed", default=0, help="For --augment and --transforms.")
@click.option("--boxes", show_default='a field named "boxes"', help="A field of (left, top, right, bottom).")
@transforms_option
def show(
    path: str,
    out: str,
    count: int,
    size: int,
    field: str | None,
    augment: bool,
    seed: int,
    boxes: str | None,
    pipeline: str | None,
) -> None:
    """Draw a table's images, with their ids, labels, masks and boxes, on a contact sheet."""
    table = ty.open(path)
    image_fields = [name for name, kind in table.schema.items() if kind.is_picture]
    field = field or next(iter(image_fields), None)
    if field is None or field not in image_fields:
        raise ValueError(
            f"{path} has no image field{f' {field!r}' if field else ''}; its fields are {table.schema}"
        )
    if not len(table):
        raise ValueError(f"{path} has no records to show")
    if augment and pipeline:
        raise ValueError("pass --augment or --transforms, not both")
    ids = np.linspace(0, len(table) - 1, min(count, len(table))).round().astype(np.int64)
    steps = imported(pipeline) if pipeline else training_transforms(size) if augment else []
    asked = steps if isinstance(steps, dict) else {field: steps}
    if boxes:
        asked = {**asked, boxes: [T.BoxesOf(field)]}
    guessed = _annotations(table, field)
    if isinstance(steps, dict):  # It says itself what follows the image.
        used = {entry.field if isinstance(entry, T.Views) else name for name, entry in asked.items()}
        if left_out := [name for name in guessed if name not in used]:
            warnings.warn(f"{pipeline} does not move {' and '.join(left_out)} with the image", stacklevel=1)
        guessed = {}
    try:
        tiles = list(_tiles(table, ids, guessed | asked, size, seed))
    except ValueError as error:
        if not guessed:
            raise
        tiles = list(_tiles(table, ids, asked, size, seed))
        warnings.warn(f"{' and '.join(guessed)} could not be drawn: {error}", stacklevel=1)
    if not tiles:
        raise ValueError(f"{pipeline} transforms no image field; those are {image_fields}")

    across = min(len(tiles), math.ceil(math.sqrt(2 * len(tiles))))
    width, height = size + _GAP, size + _CAPTION_HEIGHT + _GAP
    sheet = PIL.Image.new("RGB", (across * width, math.ceil(len(tiles) / across) * height), "white")
    for number, tile in enumerate(tiles):
        sheet.paste(tile, (number % across * width + _GAP // 2, number // across * height + _GAP // 2))
    sheet.save(out, "PNG")
    click.echo(f"Wrote {len(tiles)} images to {printable(out)}")


def _annotations(table: ty.Table, image: str) -> dict[str, Any]:
    """Transforms for the fields that seem to be the masks and boxes of `image`."""
    masks = [name for name, kind in table.schema.items() if isinstance(kind, ty.Mask)]
    transforms: dict[str, Any] = {name: [T.GeometryOf(image)] for name in masks}
    return transforms | ({"boxes": [T.BoxesOf(image)]} if "boxes" in table.schema else {})


def _tiles(
    table: ty.Table, ids: np.ndarray, transforms: dict[str, Any], size: int, seed: int
) -> Iterator[PIL.Image.Image]:
    """One for each view in each column of images."""
    chains = {name: steps_of(entry) for name, entry in transforms.items()}
    entries = {
        name: each if isinstance(each, T.Views) else T.Views(name, each) for name, each in transforms.items()
    }
    labels = [name for steps in chains.values() for step in steps for name in step.companions("")]
    fields = [name for name in table.schema if name in labels]
    loader = ty.Loader(table, 1, seed=seed, indices=ids, fields=fields, transforms=entries, world_size=1)
    pictures = [name for name, views in entries.items() if table.schema[views.field].is_picture]
    for batch in loader:
        caption = _caption(table, int(batch.ids))
        views = {name: batch[name][0] if each.count else batch[name] for name, each in entries.items()}
        for name in pictures:
            followers = [(other, step) for other in chains for step in chains[other] if step.leader == name]
            for number, image in enumerate(views[name]):
                pixels, boxes = _pixels(image, chains[name], name), []
                for other, step in followers:
                    if isinstance(step, T.BoxesOf):
                        boxes += views[other][number].tolist()
                    elif other not in pictures:
                        _tint(pixels, views[other][number])
                yield _tile(pixels, boxes, caption, size)


def _pixels(image: Any, steps: list[T.Transform], name: str) -> np.ndarray:
    """uint8 (H, W, 3), with any Normalize undone."""
    if isinstance(image, PIL.Image.Image):
        return np.array(image.convert("RGB"))
    if not isinstance(image, torch.Tensor) or image.shape[:-2] not in ((1,), (3,)):
        raise ValueError(
            f"the transforms of {name!r} do not end in (3, H, W) images, so they cannot be drawn"
        )
    pixels = image.expand(3, -1, -1).permute(1, 2, 0).double().numpy()
    for step in reversed(steps):
        if isinstance(step, T.Normalize):
            pixels = pixels * np.ravel(step.std) + np.ravel(step.mean)
    return np.rint(pixels * (255 if image.is_floating_point() else 1)).clip(0, 255).astype(np.uint8)


def _tint(pixels: np.ndarray, mask: torch.Tensor) -> None:
    """Blend in a colour for each class but 0. Of a stack of masks, each layer counts as a class."""
    if mask.is_floating_point() or mask.shape[-2:] != pixels.shape[:2]:
        return
    for number, layer in enumerate(mask.numpy().reshape(-1, *pixels.shape[:2])):
        classes = layer[layer != 0].astype(np.int64) + number
        pixels[layer != 0] = (pixels[layer != 0] + _CLASS_COLOURS[classes % 256]) // 2


def _tile(pixels: np.ndarray, boxes: list[list[float]], caption: str, size: int) -> PIL.Image.Image:
    image = PIL.Image.fromarray(pixels)
    width, height = (max(1, side * size // max(image.size)) for side in image.size)
    fitted, scale = image.resize((width, height)), size / max(image.size)
    for box in boxes:
        left, top, right, bottom = (round(edge * scale) for edge in box)
        PIL.ImageDraw.Draw(fitted).rectangle(
            (left, top, max(left, right - 1), max(top, bottom - 1)), outline=_BOX_COLOUR
        )
    tile = PIL.Image.new("RGB", (size, size + _CAPTION_HEIGHT), "white")
    tile.paste(fitted, ((size - width) // 2, (size - height) // 2))
    PIL.ImageDraw.Draw(tile).text((0, size), caption, fill="black")
    return tile


def _caption(table: ty.Table, record_id: int) -> str:
    field = table.schema.get("label")
    if not isinstance(field, ty.Array) or field.shape:
        return str(record_id)
    label, classes = table.take([record_id], ["label"])["label"].item(), table.metadata.get("classes")
    named = isinstance(classes, list) and isinstance(label, int) and 0 <= label < len(classes)
    name = printable(classes[label]) if named else ""  # type: ignore[index]
    # The label's number stands in for a name that Pillow's own font cannot draw.
    return f"{record_id}: {name if name and name.isascii() else label}"
