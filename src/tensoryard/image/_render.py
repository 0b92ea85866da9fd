"""The one way from stored images to pixels: memory for the results, and the call of the kernels."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import repeat
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple

import numpy as np
import torch

from tensoryard._native import images, memory
from tensoryard.errors import CorruptError, DecodeError
from tensoryard.format import UINT8, DType, address_of, bytes_of, dtype_of, host_array
from tensoryard.image._steps import DTYPES, NUMBER_TYPES, Content, Encoding, Step

Column = torch.Tensor | list[Any]
Allocate = Callable[[int], np.ndarray]  # From a number of bytes to a uint8 array.
Read = Callable[[bytes], np.ndarray]  # From a file to its raw pixels.

_ALIGNMENT, _BLOCK_BYTES = 64, 128 << 20

_pillow_counts: Counter[str] = Counter()


def kernel_counts() -> Counter[str]:
    """How many images each kernel has handled in this process."""
    return Counter(images.kernel_counts()) + _pillow_counts


class UnreadableSample(DecodeError):
    """Carries the place in the batch to the caller, who knows which record that is."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row

    def of_record(self, field: str, ids: Sequence[int] | np.ndarray) -> DecodeError:
        return DecodeError(f"record {ids[self.row]}, field {field!r}: {self}")


class Lookup:
    """What to write for each channel and level, from a (3, 256) tensor of the output's dtype.

    If the table is (level / 255 - mean) / std, give those too: in float32, computing is faster.
    """

    def __init__(self, table: torch.Tensor, mean: Any = 0, std: Any = 1) -> None:
        self.dtype = dtype_of(table.dtype)
        number_type = NUMBER_TYPES.get(table.dtype, 0)
        self.is_float = number_type != 0 and table.is_floating_point()  # Of a kind that the kernels write.
        statistics = np.empty((2, 3, 1), np.float32)
        statistics[0], statistics[1] = np.reshape(mean, (-1, 1)), np.reshape(std, (-1, 1))
        computed = torch.from_numpy((np.arange(256, dtype=np.float32) / 255 - statistics[0]) / statistics[1])
        exact = table.dtype == torch.float32 and torch.equal(computed, table)
        items = np.frombuffer(bytes_of(host_array(table)), np.uint8).reshape(3, 256, -1)
        self.arguments = items, number_type, statistics if exact else statistics[:0]


_LEVELS = Lookup(torch.arange(256, dtype=torch.uint8, device="cpu").expand(3, 256))


class Statistics(NamedTuple):
    """What a NORMALIZE step makes of planes."""

    rows: np.ndarray  # Of float64 (mean, std): one for all channels, or one for each.
    dtype: DType

    @property
    def arguments(self) -> tuple[np.ndarray, int]:
        return self.rows, NUMBER_TYPES[self.dtype.in_torch]


class Program(NamedTuple):
    """How to make one column from a batch. It has as many rows for each image, one after the other."""

    steps: Sequence[Step]
    sizes: np.ndarray  # Each result's (width, height).
    size: tuple[int, int] | None  # (height, width), if the results are to be stacked.
    numbers: Lookup | Statistics | None = None
    first_row: int = 0  # Of the steps, which may have been recorded for a larger batch.
    planar: bool = False  # Whether RGB is written plane by plane, and not channels last.

    @property
    def is_copy(self) -> bool:
        """Whether RGB comes out as it is decoded."""
        return not (self.steps or self.numbers or self.planar)


class Tiles(NamedTuple):
    """How neighbouring sources make one image."""

    each: int = 1
    steps: Sequence[Step] = ()  # With a row for each source. The last is a PAD to the whole mosaic.
    ids: np.ndarray | None = None

    def of_sources(self, rows: slice) -> Tiles:
        steps = [Step(kind, its_rows[rows]) for kind, its_rows in self.steps]
        return Tiles(self.each, steps, None if self.ids is None else self.ids[rows])


def render(
    sources: np.ndarray,
    tiles: Tiles,
    read: Read | None,
    programs: Sequence[Program],
    allocate: Allocate | None,
) -> list[Column]:
    """Make the columns on this thread, without the GIL, decoding each image once."""
    columns, jobs = [], []
    numbers: tuple[Any, ...] | None
    for program in programs:
        if len(sources) and int(sources["content"][0]) != Content.RGB:
            column, arrays = _new_planes(sources, tiles.each, program, allocate)
            numbers = program.numbers.arguments if program.numbers else None
        else:
            column, arrays = _new_rgb(program, allocate)
            numbers = _rgb_numbers(program)
        columns.append(column)
        jobs.append(_Jobs(program.steps, program.first_row, arrays, numbers))
    failures = images.render(sources, jobs, tiles.each, list(tiles.steps))
    if failures:
        _check_promised_sizes(programs)
        _retry_each(sources, tiles, read, jobs, failures)
    return columns


class Stacker:
    """`render` for any neighbouring rows of one program that stacks RGB, with all else worked out once.

    A render pushes Python out of the CPU's caches, so each call between two renders is dear.
    """

    def __init__(self, sources: np.ndarray, read: Read | None, program: Program) -> None:
        assert program.size and len(program.sizes) == len(sources)
        self._sources, self._read, self._program = sources, read, program
        self._steps, self._first_row, self._numbers = program.steps, program.first_row, _rgb_numbers(program)
        self._dtype, stored, self._shown = _rgb_layout(program)
        self._shape = itemgetter(*stored)((1, *program.size, 3))[1:]
        self._image_bytes = math.prod(self._shape) * self._dtype.itemsize

    def batches(self, start: int, stop: int, batch_size: int, allocate: Allocate) -> list[torch.Tensor]:
        """These rows in one buffer. Each batch has its own storage and version counter, as if made alone."""
        sources, dtype, count = self._sources[start:stop], self._dtype, stop - start
        stack = np.ndarray((count, *self._shape), dtype.carrier, allocate(count * self._image_bytes))
        job = self._steps, self._first_row + start, [stack], self._numbers
        if failures := images.render(sources, [job], 1, []):
            _check_promised_sizes([self._program._replace(sizes=self._program.sizes[start:stop])])
            _retry_each(sources, Tiles(), self._read, [_Jobs(*job)], failures)
        shown = stack.transpose(self._shown)
        if count <= batch_size:
            return [dtype.tensor(shown)]
        return [dtype.tensor(shown[first : first + batch_size]) for first in range(0, count, batch_size)]


def _rgb_layout(program: Program) -> tuple[DType, tuple[int, ...], tuple[int, ...]]:
    """The dtype, the axes of (N, H, W, 3) in their stored order, and those that show that as (N, 3, H, W)."""
    dtype = program.numbers.dtype if program.numbers else UINT8
    return (dtype, (0, 3, 1, 2), (0, 1, 2, 3)) if program.planar else (dtype, (0, 1, 2, 3), (0, 3, 1, 2))


def _rgb_numbers(program: Program) -> tuple[Any, ...] | None:
    lookup = program.numbers or (_LEVELS if program.planar else None)
    return (*lookup.arguments, program.planar) if lookup else None


def _retry_each(
    sources: np.ndarray, tiles: Tiles, read: Read | None, jobs: list[_Jobs], failures: list[tuple[int, str]]
) -> None:
    for row, cause in failures:  # One by one, since each is held at its full size.
        image = row // tiles.each
        rows = slice(image * tiles.each, (image + 1) * tiles.each)
        its_jobs = [each.of_image(image, len(sources) // tiles.each) for each in jobs]
        failure = _retry(
            sources[rows].copy(), tiles.of_sources(rows), read, its_jobs, (row % tiles.each, cause)
        )
        if failure and tiles.ids is not None:
            raise UnreadableSample(image, f"record {tiles.ids[rows][failure[0]]} of its mosaic: {failure[1]}")
        if failure:
            raise UnreadableSample(image, failure[1])


def _retry(
    sources: np.ndarray, tiles: Tiles, read: Read | None, jobs: list[_Jobs], failure: tuple[int, str]
) -> tuple[int, str] | None:
    """Render one image, with `read` for the files that the kernels do not know. Returns what still fails."""
    held = []
    while read and sources["info"][failure[0], 3] == Encoding.OTHER:
        row = failure[0]
        try:
            pixels = read(bytes(memory.view(int(sources["data"][row]), int(sources["data_size"][row]))))
        except DecodeError as error:
            return row, str(error)
        _pillow_counts["Pillow decode"] += 1
        held.append(np.ascontiguousarray(pixels))
        sources["data"][row], sources["data_size"][row] = address_of(held[-1]), pixels.nbytes
        sources["info"][row, 3] = Encoding.RAW
        failures = images.render(sources, jobs, tiles.each, list(tiles.steps))
        if not failures:
            return None
        failure = failures[0]
    return failure


class _Jobs(NamedTuple):
    """A column as the native `render` takes it."""

    steps: Sequence[Step]
    first_row: int
    arrays: list[np.ndarray]  # To fill: one stack of all the results, or a stack of one for each.
    numbers: tuple[Any, ...] | None

    def of_image(self, row: int, images: int) -> _Jobs:
        stacked = len(self.arrays) == 1
        views = len(self.arrays[0] if stacked else self.arrays) // images
        rows = slice(row * views, (row + 1) * views)
        arrays = [self.arrays[0][rows]] if stacked else self.arrays[rows]
        return self._replace(first_row=self.first_row + rows.start, arrays=arrays)


# In the next two, each `map` is of a C function, so no Python runs for each image.
def _new_rgb(program: Program, allocate: Allocate | None) -> tuple[Column, list[np.ndarray]]:
    """Tensors that are still to be filled, and the arrays behind them."""
    dtype, stored, shown = _rgb_layout(program)
    if program.size:
        stack = _new_stack(itemgetter(*stored)((len(program.sizes), *program.size, 3)), dtype, allocate)
        return dtype.tensor(stack.transpose(shown)), [stack]
    shapes = np.tile([1, 0, 0, 3], (len(program.sizes), 1))
    shapes[:, 1:3] = program.sizes[:, ::-1]
    arrays = _new_arrays(shapes[:, stored], dtype, allocate)
    return _tensors(map(itemgetter(0), map(methodcaller("transpose", shown), arrays)), dtype), arrays


def _new_planes(
    sources: np.ndarray, tiles: int, program: Program, allocate: Allocate | None
) -> tuple[Column, list[np.ndarray]]:
    content, firsts = Content(int(sources["content"][0])), sources[::tiles]
    views = len(program.sizes) // len(firsts)
    planes = sources["planes"].reshape(-1, tiles).sum(1) if content == Content.INSTANCES else firsts["planes"]
    types = np.full(len(firsts), program.numbers.arguments[1]) if program.numbers else firsts["type"]
    shapes = np.column_stack([np.ones(len(program.sizes), int), planes.repeat(views), program.sizes[:, ::-1]])
    if content == Content.CLASSES:
        shapes = shapes[:, [0, 2, 3]]
    dtype = DTYPES[types[0]]
    if program.size and content != Content.INSTANCES:
        for row in np.flatnonzero((planes != planes[0]) | (types != types[0])):
            raise UnreadableSample(
                int(row),
                f"its {planes[row]} channels of {DTYPES[types[row]].name} cannot be stacked with another "
                f'record\'s {planes[0]} of {dtype.name}; store them alike, or with pixels="rgb8"',
            )
        stack = _new_stack((len(shapes), *shapes[0, 1:-2].tolist(), *program.size), dtype, allocate)
        return dtype.tensor(stack), [stack]
    if content == Content.INSTANCES:  # Only the rows that an object covers are written, so few pages are.
        arrays = list(map(partial(np.zeros, dtype=np.bool_), shapes.tolist()))
        return _tensors(map(itemgetter(0), arrays), dtype), arrays
    if (types == types[0]).all():
        arrays = _new_arrays(shapes, dtype, allocate)
        return _tensors(map(itemgetter(0), arrays), dtype), arrays
    dtypes = [DTYPES[number] for number in types.repeat(views)]
    arrays = [np.empty(shape, each.carrier) for shape, each in zip(shapes, dtypes)]
    return [each.tensor(array[0]) for array, each in zip(arrays, dtypes)], arrays


def _new_stack(shape: tuple[int, ...], dtype: DType, allocate: Allocate | None) -> np.ndarray:
    return np.ndarray(shape, dtype.carrier, allocate(math.prod(shape) * dtype.itemsize) if allocate else None)


def _new_arrays(shapes: np.ndarray, dtype: DType, allocate: Allocate | None) -> list[np.ndarray]:
    """In blocks that `allocate` recycles: fresh pages would cost more than filling them."""
    if allocate is None:
        return list(map(partial(np.empty, dtype=dtype.carrier), shapes.tolist()))
    sizes = -(-shapes.prod(1) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
    ends = sizes.cumsum()
    starts = ends - sizes
    arrays: list[np.ndarray] = []
    view: Callable[..., np.ndarray] = np.ndarray
    while (first := len(arrays)) < len(sizes):
        # A pool finds a used block only if it is asked for few different sizes.
        wanted = int(max(min(ends[-1], _BLOCK_BYTES), sizes[first], 1))
        block = allocate(1 << (wanted - 1).bit_length() if wanted <= _BLOCK_BYTES else wanted)
        rows = slice(first, ends.searchsorted(starts[first] + len(block), "right"))
        offsets = (starts[rows] - starts[first]).tolist()
        arrays += map(view, shapes[rows].tolist(), repeat(dtype.carrier), repeat(block), offsets)
    return arrays


def _tensors(arrays: Iterable[np.ndarray], dtype: DType) -> list[torch.Tensor]:
    tensors = map(torch.from_numpy, arrays)
    return list(tensors if dtype.in_numpy else map(methodcaller("view", dtype.in_torch), tensors))


def _check_promised_sizes(programs: Sequence[Program]) -> None:
    for program in programs:
        if program.size and (program.sizes != program.size[::-1]).any():
            raise CorruptError(
                f"a stored image does not have the size {program.size} that the schema promises"
            )
