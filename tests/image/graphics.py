"""Pictures that are not photos: text, lines and tiles in pure colours, where conversions and filters clip."""

import numpy as np
import PIL.Image
import PIL.ImageDraw

PURE = [(r, g, b) for r in (0, 255) for g in (0, 255) for b in (0, 255)]


def text(rng, draw, size, ink):
    for top in range(0, size[1], int(rng.integers(10, 20))):
        draw.text((2, top), "".join(rng.choice(list("abcdefgHIJKLMN 0123"), size[0] // 5)), ink)


def rules(rng, draw, size, ink):
    gap, width, upright = int(rng.choice([2, 3, 4, 8, 16, 32])), int(rng.integers(1, 3)), rng.random() < 0.5
    for at in range(int(rng.integers(gap)), max(size), max(gap, width + 1)):
        draw.line((at, 0, at, size[1]) if upright else (0, at, size[0], at), ink, width)


def curves(rng, draw, size, _):
    for _ in range(rng.integers(2, 30)):
        points = np.c_[np.linspace(0, size[0], 20), rng.uniform(0, size[1], 20)]
        draw.line(points.ravel().tolist(), PURE[rng.integers(8)], int(rng.integers(1, 4)))


def tiles(rng, draw, size, ink):
    side = int(rng.choice([2, 3, 5, 8, 16]))
    for row, column in np.argwhere(rng.random((size[1] // side, size[0] // side)) < 0.5).tolist():
        draw.rectangle((column * side, row * side, (column + 1) * side - 1, (row + 1) * side - 1), ink)


def graphic(rng, size):
    paper, ink = (PURE[each] for each in rng.choice(8, 2, replace=False))
    image = PIL.Image.new("RGB", size, paper)
    rng.choice([text, rules, curves, tiles])(rng, PIL.ImageDraw.Draw(image), size, ink)
    return np.asarray(image)
