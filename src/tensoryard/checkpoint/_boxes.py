"""Geometry. A box is a block of a tensor: its offsets and its sizes. Many are an array (boxes, 2, ndim)."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tensoryard.checkpoint._grouping import sorted_rows
from tensoryard.format import counted_from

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


def cut_into_slabs(boxes: np.ndarray, most_elements: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`slabs` of many boxes, each with its own bound. Also gives, for each slab, the box that it is from."""
    sources = np.arange(len(boxes))
    for dim in range(boxes.shape[2]):
        lengths = boxes[:, 1, dim]
        steps = np.clip(most_elements[sources] // boxes[:, 1, dim + 1 :].prod(1), 1, lengths)
        counts = -(-lengths // steps)
        boxes, sources, steps = (np.repeat(array, counts, axis=0) for array in (boxes, sources, steps))
        skipped = counted_from(np.zeros_like(counts), counts) * steps
        boxes[:, 0, dim] += skipped
        boxes[:, 1, dim] = np.minimum(steps, boxes[:, 1, dim] - skipped)
    return boxes, sources


def cover_fault(shape: Shape, boxes: np.ndarray) -> str | None:
    """What keeps non-empty `boxes` from holding each element of a tensor exactly once, if anything does."""
    held, needed = int(boxes[:, 1].prod(1).sum()), math.prod(shape)
    if held != needed:
        return f"its chunks hold {held:,} of {needed:,} elements"
    if not held:
        return None
    # A sum of boxes is fixed by its corners, signed alternately. So those of a tiling cancel against the
    # whole tensor's, which takes a sort where comparing pairs would take quadratic time.
    boxes = np.concatenate([boxes, np.array([(origin(shape), shape)], np.int64)])
    signs = np.append(np.ones(len(boxes) - 1, np.int64), -1)
    is_cut = [(boxes[:, :, dim] != boxes[-1, :, dim]).any() for dim in range(len(shape))]
    corners, sizes = boxes[:, 0, is_cut], boxes[:, 1, is_cut]
    for dim in range(sum(is_cut)):
        opposite = corners.copy()
        opposite[:, dim] += sizes[:, dim]
        corners, sizes = np.concatenate([corners, opposite]), np.concatenate([sizes, sizes])
        signs = np.concatenate([signs, -signs])
    order, starts = sorted_rows(corners)
    return "its chunks overlap or lie outside it" if np.add.reduceat(signs[order], starts).any() else None
