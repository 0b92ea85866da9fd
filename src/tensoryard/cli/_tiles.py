"""Drawing an image with its annotations, and a sheet of such tiles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import PIL.Image
import PIL.ImageDraw
import torch

_CAPTION_HEIGHT, _GAP, _POINT_RADIUS = 14, 4, 1
_BOX_COLOUR, _POINT_COLOUR = (255, 255, 0), (0, 255, 255)
_CLASS_COLOURS = (np.arange(256)[:, None] * [157, 59, 211] + [70, 0, 30]) % 256  # Neighbours differ a lot.


@dataclass
class Tile:
    """`pixels` are uint8 (H, W, 3). Boxes and points are drawn after those are scaled, to stay sharp."""

    pixels: np.ndarray
    caption: str
    boxes: list[list[float]] = field(default_factory=list)
    points: list[list[float]] = field(default_factory=list)

    def tint(self, mask: torch.Tensor) -> None:
        """Blend in a colour for each class but 0. Of a stack of masks, each layer counts as a class."""
        if mask.is_floating_point() or mask.shape[-2:] != self.pixels.shape[:2]:
            return
        for number, layer in enumerate(mask.numpy().reshape(-1, *self.pixels.shape[:2])):
            classes = layer[layer != 0].astype(np.int64) + number
            self.pixels[layer != 0] = (self.pixels[layer != 0] + _CLASS_COLOURS[classes % 256]) // 2

    def drawn(self, size: int) -> PIL.Image.Image:
        image = PIL.Image.fromarray(self.pixels)
        width, height = (max(1, side * size // max(image.size)) for side in image.size)
        fitted, scale = image.resize((width, height)), size / max(image.size)
        pen = PIL.ImageDraw.Draw(fitted)
        for box in self.boxes:
            left, top, right, bottom = (round(edge * scale) for edge in box)
            pen.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), outline=_BOX_COLOUR)
        for point in self.points:
            x, y = (math.floor((each + 0.5) * scale) for each in point)
            corners = x - _POINT_RADIUS, y - _POINT_RADIUS, x + _POINT_RADIUS, y + _POINT_RADIUS
            pen.rectangle(corners, fill=_POINT_COLOUR)
        tile = PIL.Image.new("RGB", (size, size + _CAPTION_HEIGHT), "white")
        tile.paste(fitted, ((size - width) // 2, (size - height) // 2))
        PIL.ImageDraw.Draw(tile).text((0, size), self.caption, fill="black")
        return tile


def sheet_of(tiles: Sequence[PIL.Image.Image]) -> PIL.Image.Image:
    across = min(len(tiles), math.ceil(math.sqrt(2 * len(tiles))))
    width, height = (side + _GAP for side in tiles[0].size)
    sheet = PIL.Image.new("RGB", (across * width, math.ceil(len(tiles) / across) * height), "white")
    for number, tile in enumerate(tiles):
        sheet.paste(tile, (number % across * width + _GAP // 2, number // across * height + _GAP // 2))
    return sheet
