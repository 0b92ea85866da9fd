"""Geometry. A box is a block of a tensor: its offsets and its sizes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product

Shape = tuple[int, ...]
Box = tuple[Shape, Shape]


def origin(shape: Sequence[int]) -> Shape:
    return (0,) * len(shape)


def slabs(offsets: Shape, sizes: Shape, most_elements: int) -> Iterator[Box]:
    """Cut a box into boxes of bounded size that follow each other in row-major order."""
    if math.prod(sizes) <= max(most_elements, 1):
        yield offsets, sizes
        return
    rows = most_elements // math.prod(sizes[1:])
    if rows == 0:
        for row in range(offsets[0], offsets[0] + sizes[0]):
            for inner_offsets, inner_sizes in slabs(offsets[1:], sizes[1:], most_elements):
                yield (row, *inner_offsets), (1, *inner_sizes)
        return
    for row in range(0, sizes[0], rows):
        yield (offsets[0] + row, *offsets[1:]), (min(rows, sizes[0] - row), *sizes[1:])


def cover_fault(shape: Shape, boxes: Sequence[Box]) -> str | None:
    """What keeps non-empty `boxes` from holding each element of a tensor exactly once, if anything does."""
    if len(boxes) == 1 and boxes[0] == (origin(shape), shape):
        return None
    if any(len(offsets) != len(shape) or len(sizes) != len(shape) for offsets, sizes in boxes):
        return "a chunk has another number of dimensions"
    held, needed = sum(math.prod(sizes) for _, sizes in boxes), math.prod(shape)
    if held != needed:
        return f"its chunks hold {held:,} of {needed:,} elements"
    if not boxes:
        return None
    # A sum of boxes is fixed by its corners, signed alternately. So those of a tiling cancel against the
    # whole tensor's, which takes linear time where comparing pairs would not.
    edges = [
        [*((offsets[dim], offsets[dim] + sizes[dim]) for offsets, sizes in boxes), (0, length)]
        for dim, length in enumerate(shape)
    ]
    cut_edges = [of_dim for of_dim in edges if len(set(of_dim)) > 1]
    corners: dict[Shape, int] = defaultdict(int)
    for sides in product((0, 1), repeat=len(cut_edges)):
        sign = (-1) ** sum(sides)
        points = list(zip(*([edge[side] for edge in of_dim] for of_dim, side in zip(cut_edges, sides))))
        for point, weight in zip(points, [sign] * len(boxes) + [-sign]):
            corners[point] += weight
    return "its chunks overlap or lie outside it" if any(corners.values()) else None
