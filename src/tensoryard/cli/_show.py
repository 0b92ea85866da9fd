"""tensoryard show"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import click
import numpy as np
import PIL.Image
import torch

import tensoryard as ty
from tensoryard import transforms as T
from tensoryard.cli._pipelines import imported, steps_of, training_transforms, transforms_option
from tensoryard.cli._terminal import printable
from tensoryard.cli._tiles import Tile, sheet_of
from tensoryard.conversion import converted
from tensoryard.fields import Array, Boxes, Field, Image, Keypoints, Nested, images_followed, required

_MOST_TILES = 4096
_FRAMES_SHOWN = 8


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
@click.option("--boxes", show_default='a field named "boxes"', help="An Array of (left, top, right, bottom).")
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
    """Draw a table's images, with their ids, labels, masks, boxes and keypoints, on a contact sheet."""
    table = ty.open(path)
    image_fields = [name for name, kind in table.schema.items() if _has_pictures(kind)]
    field = field or next(iter(image_fields), None)
    if field is None or field not in image_fields:
        raise ValueError(
            f"{path} has no image field{f' {field!r}' if field else ''}; its fields are {table.schema}"
        )
    if augment and pipeline:
        raise ValueError("pass --augment or --transforms, not both")
    if not len(ids := _spread(table, field, count)):
        raise ValueError(f"{path} has no records to show")
    steps = imported(pipeline) if pipeline else training_transforms(size) if augment else []
    if table.schema[field].leaf.needs_clip and not pipeline:
        steps = [T.Clip(_FRAMES_SHOWN, start="center"), *steps]
    given = converted(steps if isinstance(steps, dict) else {field: steps}, table) or {}
    asked = {name: _to_draw(entry) for name, entry in given.items() if not isinstance(entry, T.Measure)}
    if boxes:
        asked[boxes] = [T.BoxesOf(field)]
    used = {entry.field if isinstance(entry, T.Views) else name for name, entry in asked.items()}
    found = [name for name, images in images_followed(table.schema).items() if used.intersection(images)]
    entries = dict(asked)
    if not isinstance(steps, dict) and type(table.schema.get("boxes")) in (Array, ty.Json):
        found.append("boxes")
        entries.setdefault("boxes", [T.BoxesOf(field)])
    try:
        tiles = list(islice(_tiles(table, ids, entries, found, size, seed), _MOST_TILES))
    except ValueError as error:
        if not (unasked := [name for name in found if name not in used]):
            raise
        tiles = list(islice(_tiles(table, ids, asked, [], size, seed), _MOST_TILES))
        warnings.warn(f"{' and '.join(unasked)} could not be drawn: {error}", stacklevel=1)
    if not tiles:
        raise ValueError(f"{pipeline} transforms no image field; those are {image_fields}")
    sheet_of(tiles).save(out, "PNG")
    click.echo(f"Wrote {len(tiles)} images to {printable(out)}")


def _has_pictures(field: Field) -> bool:
    return isinstance(field.leaf.per_frame, Image)


def _spread(table: ty.Table, name: str, count: int) -> np.ndarray:
    """Ids that lie evenly apart among the records that have an image."""
    field = table.schema[name]
    if not isinstance(field, Nested):
        return np.linspace(0, len(table) - 1, min(count, len(table))).round().astype(np.int64)
    amounts = table.sizes(name)[:, 0] if isinstance(required(field), Image) else table.lengths(name)
    ids = np.flatnonzero(amounts)
    return ids[np.linspace(0, len(ids) - 1, min(count, len(ids))).round().astype(np.int64)]


def _to_draw(entry: Any) -> Any:
    """An entry of a loader's `transforms` that leaves boxes in their field's format."""
    steps = [step for step in steps_of(entry) if not isinstance(step, T.ConvertBoundingBoxFormat)]
    return replace(entry, transforms=steps) if isinstance(entry, T.Views) else steps


def _tiles(
    table: ty.Table, ids: np.ndarray, entries: dict[str, Any], annotations: list[str], size: int, seed: int
) -> Iterator[PIL.Image.Image]:
    """One for each image in each column of images."""
    schema, wanted = table.schema, {*entries, *annotations}
    for step in (step for entry in entries.values() for step in steps_of(entry)):
        wanted.update(step.labels if isinstance(step, T.BoxesOf) else ())
    fields = [name for name in schema if name in wanted]
    chains, images = T.Pipeline(schema, fields, entries).chains, images_followed(schema)
    pictures = {
        # On an image that does not move, annotations lie without following.
        picture: [
            chain
            for chain in chains
            if not _has_pictures(chain.field)
            and (
                chain in picture.followers
                or (not picture.moves and images.get(chain.source) == [picture.source])
            )
        ]
        for picture in chains
        if _has_pictures(picture.field)
    }
    for batch in ty.Loader(table, 1, seed=seed, indices=ids, fields=fields, transforms=entries, world_size=1):
        caption = _caption(table, int(batch.ids))
        for picture, others in pictures.items():
            for view, image in enumerate(_images_in(batch[picture.name][0])):
                tile = Tile(_pixels(image, picture.field, picture.steps, picture.name), caption)
                for other in others:
                    value = batch[other.name][0]
                    value = value[view] if other.count and value is not None else value
                    if value is not None:
                        _annotate(tile, value, other.field, other.steps)
                yield tile.drawn(size)


def _images_in(value: Any) -> Iterator[Any]:
    """Through views and lists, and past None."""
    if isinstance(value, list) or (isinstance(value, torch.Tensor) and value.ndim > 3):
        for each in value:
            yield from _images_in(each)
    elif value is not None:
        yield value


def _pixels(image: Any, field: Any, steps: list[Any], name: str) -> np.ndarray:
    """uint8 (H, W, 3), with any Normalize undone."""
    if isinstance(image, PIL.Image.Image):
        return np.array(image.convert("RGB"))
    if isinstance(image, torch.Tensor) and image.ndim == 3 and isinstance(field, Image) and field.keeps_bands:
        return field.picture_of(image if image.dtype == torch.uint8 else image.float())
    if not isinstance(image, torch.Tensor) or image.shape[:-2] not in ((1,), (3,)):
        raise ValueError(
            f"the transforms of {name!r} do not end in (3, H, W) images, so they cannot be drawn"
        )
    pixels = image.expand(3, -1, -1).permute(1, 2, 0).double().numpy()
    for step in reversed(steps):
        if isinstance(step, T.Normalize):
            pixels = pixels * np.ravel(step.std) + np.ravel(step.mean)
    return np.rint(pixels * (255 if image.is_floating_point() else 1)).clip(0, 255).astype(np.uint8)


def _annotate(tile: Tile, value: torch.Tensor, field: Field, steps: list[Any]) -> None:
    if isinstance(field, Keypoints):
        tile.points += value[value[..., 2] > 0][:, :2].tolist()
    elif isinstance(field, Boxes) or any(isinstance(step, T.BoxesOf) for step in steps):
        form = field if isinstance(field, Boxes) else Boxes()
        tile.boxes += form.to_corners(value.double().numpy(), tile.pixels.shape[1::-1]).tolist()
    else:
        tile.tint(value)


def _caption(table: ty.Table, record_id: int) -> str:
    field = table.schema.get("label")
    if not isinstance(field, ty.Array) or field.shape:
        return str(record_id)
    label, classes = table.take([record_id], ["label"])["label"].item(), table.metadata.get("classes")
    named = isinstance(classes, list) and isinstance(label, int) and 0 <= label < len(classes)
    name = printable(classes[label]) if named else ""  # type: ignore[index]
    # The label's number stands in for a name that Pillow's own font cannot draw.
    return f"{record_id}: {name if name and name.isascii() else label}"
