"""Clips as the images of a canvas, so that steps draw once for all frames of each."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, cast

import numpy as np
import torch

from tensoryard.errors import DecodeError
from tensoryard.image._batch import ImageBatch
from tensoryard.image._render import Allocate, Column, Program, UnreadableSample
from tensoryard.image._steps import Encoding, Step


class ClipBatch(ImageBatch):
    """Clips of `frames` RGB frames, which come out as (frames, 3, H, W). `shapes` has upright (H, W).

    `frames_of(number)` is called as each clip is rendered, so only one is held at its full size.
    `addresses` only tell these clips from others.
    """

    def __init__(
        self, addresses: np.ndarray, shapes: np.ndarray, frames: int, frames_of: Callable[[int], ImageBatch]
    ) -> None:
        info = np.column_stack([shapes, np.tile([1, Encoding.OTHER], (len(shapes), 1))])
        super().__init__(addresses, 0, info, None, (np.arange(len(shapes)), 0))
        self._frames, self._frames_of = frames, frames_of

    def joined(self, tiles: int, steps: Sequence[Step], ids: np.ndarray) -> ImageBatch:
        raise ValueError("a Mosaic takes images, and not clips")

    def run(self, programs: Sequence[Program], allocate: Allocate | None = None) -> list[Column]:
        if not len(self):
            return [[] for _ in programs]
        allocate = allocate or partial(np.empty, dtype=np.uint8)
        rooms = [self._bytes_of_results(program) for program in programs]
        blocks = [allocate(int(sizes.sum()))[: sizes.sum()] for sizes in rooms]
        places = [iter(np.split(block, sizes.cumsum()[:-1])) for block, sizes in zip(blocks, rooms)]
        views = [len(program.sizes) // len(self) for program in programs]
        results: list[list[Any]] = [[] for _ in programs]
        for row, number in enumerate(self.sources["index"].tolist()):
            its_programs = [
                self._for_frames(program, row * count + view)
                for program, count in zip(programs, views)
                for view in range(count)
            ]
            its_places = iter([place for each, count in zip(places, views) for place in islice(each, count)])
            try:
                clips = iter(self._frames_of(number).run(its_programs, partial(_next_place, its_places)))
            except DecodeError as error:
                raise UnreadableSample(row, str(error)) from None
            for result, count in zip(results, views):
                result += islice(clips, count)
        return [
            _stacked(block, clips) if program.size else clips
            for program, block, clips in zip(programs, blocks, results)
        ]

    def _bytes_of_results(self, program: Program) -> np.ndarray:
        itemsize = program.numbers.dtype.itemsize if program.numbers else 1
        return program.sizes.prod(1) * (self._frames * 3 * itemsize)

    def _for_frames(self, program: Program, row: int) -> Program:
        """What a program does to one clip, with a row for each frame."""
        each = np.full(self._frames, row)
        steps = [Step(kind, rows[program.first_row + each]) for kind, rows in program.steps]
        width, height = program.sizes[row].tolist()
        return program._replace(steps=steps, sizes=program.sizes[each], size=(height, width), first_row=0)


def _next_place(places: Iterator[np.ndarray], size: int) -> np.ndarray:
    return next(places)


def _stacked(block: np.ndarray, clips: Sequence[Column]) -> torch.Tensor:
    """The clips, which lie in `block` one after the other, as one tensor."""
    first = cast(torch.Tensor, clips[0])
    numbers = torch.from_numpy(block).view(first.dtype)
    return numbers.as_strided((len(clips), *first.shape), (math.prod(first.shape), *first.stride()))
