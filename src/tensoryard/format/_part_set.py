"""Checked reads of many byte spans from many parts at once.

The bookkeeping is in arrays over all parts, so a batch that touches a different part for each sample costs
no Python work per sample.
"""

from __future__ import annotations

import mmap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensoryard._native import memory, rows
from tensoryard.format._part import Part, PartEntry, committed_files, open_parts
from tensoryard.storage import Storage

# Touching one byte of a mapping can bring in 2 MB, so a span this small is read by range the first time.
_TINY_SPAN = 256


def address_of(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


@dataclass
class Spans:
    """Checked bytes in memory, valid while this object lives."""

    addresses: np.ndarray
    sizes: np.ndarray | int  # One number if they are all equal.
    owners: Sequence[Any]

    def __len__(self) -> int:
        return len(self.addresses)

    def views(self) -> list[memoryview]:
        """The spans as views that do not keep the memory alive: copy from them while `self` lives."""
        sizes = np.broadcast_to(self.sizes, len(self))
        return list(map(memory.view, self.addresses.tolist(), sizes.tolist()))

    def gather(self, out: np.ndarray, threads: int = 1) -> np.ndarray:
        """Copy spans of one size into the rows of the contiguous array `out`."""
        assert isinstance(self.sizes, int) and out.nbytes == self.sizes * len(self)
        rows.gather(0, 1, self.addresses, self.sizes, address_of(out), threads)
        return out


class PartSet:
    """Parts that open on first use. Threads and forked children may share one: it takes no lock."""

    def __init__(self, storage: Storage, entries: Sequence[PartEntry]) -> None:
        self.storage, self.entries = storage, entries
        self._parts: dict[int, Part] = {}
        self._addresses = np.zeros(len(entries), np.int64)  # 0 until mapped
        self._block_sizes = np.array([entry["block_size"] for entry in entries], np.int64)
        self._data_sizes = np.array([entry["data_size"] for entry in entries], np.int64)
        # Blocks are numbered through all parts; a spare number after each keeps runs from crossing parts.
        self._first_blocks = np.concatenate([[0], np.cumsum(-(-self._data_sizes // self._block_sizes) + 1)])
        self._flags = mmap.mmap(-1, int(self._first_blocks[-1]) + 1, flags=mmap.MAP_PRIVATE)
        self._checked = np.frombuffer(self._flags, np.bool_)  # Set only for mapped blocks.
        self._first_unchecked = 0

    def open(self, numbers: Sequence[int]) -> list[Part]:
        closed = [number for number in numbers if number not in self._parts]
        for number, part in zip(closed, open_parts(self.storage, [self.entries[n] for n in closed])):
            self._parts.setdefault(number, part)  # If two threads race, addresses point into one winner.
        parts = [self._parts[number] for number in numbers]
        for number, part in zip(numbers, parts):
            if part.mapped is not None:
                self._addresses[number] = address_of(np.frombuffer(part.mapped, np.uint8))
                self._checked[self._first_blocks[number + 1] - 1] = True
        return parts

    def read(self, number: int, start: int, size: int) -> memoryview:
        """One span of an open part, without the cost of arrays."""
        part = self._parts[number]
        if part.mapped is not None:
            base = self._first_blocks.item(number)
            first, stop = start // part.block_size, -(-(start + size) // part.block_size)
            if self._flags.find(b"\0", base + first, base + stop) < 0:
                return part.mapped[start : start + size]
        spans = self.locate(np.array([number]), np.array([start]), size)
        return memoryview(bytes(spans.views()[0]))

    def locate(self, numbers: np.ndarray, starts: np.ndarray, sizes: np.ndarray | int) -> Spans:
        """Bring spans, which must lie inside the data of open parts, into memory and check them."""
        bases = self._addresses[numbers]
        addresses = bases + starts
        owners: list[Any] = [self]
        if self._first_unchecked < self._first_blocks[-1]:
            block_sizes = self._block_sizes[numbers]
            firsts = self._first_blocks[numbers] + starts // block_sizes
            counts = np.where(sizes, (starts % block_sizes + sizes - 1) // block_sizes + 1, 0)
            blocks = np.repeat(firsts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
            unchecked = ~self._checked[blocks]
            by_range = (bases == 0) & (counts > 0)
            if isinstance(sizes, int) and sizes <= _TINY_SPAN:
                by_range[np.repeat(np.arange(len(counts)), counts)[unchecked]] = True
            ranged = np.repeat(by_range, counts)
            self._check_mapped(_sorted_set(blocks[unchecked & ~ranged]))
            if by_range.any():
                wanted = _sorted_set(blocks[ranged])
                buffer, block_addresses = self._download(wanted)
                owners.append(buffer)
                self._mark_checked(wanted[self._addresses[self._parts_of(wanted)] != 0])
                places = np.searchsorted(wanted, firsts[by_range])
                addresses[by_range] = block_addresses[places] + (starts % block_sizes)[by_range]
        return Spans(addresses, sizes, owners)

    def _parts_of(self, blocks: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._first_blocks, blocks, side="right") - 1

    def _runs(self, blocks: np.ndarray) -> Iterator[tuple[Part, int, int, int]]:
        """Sorted blocks as runs of neighbours: the part, start and stop in it, and place in `blocks`."""
        places = np.flatnonzero(np.diff(blocks, prepend=-2) != 1)
        numbers = self._parts_of(blocks[places])
        block_sizes = self._block_sizes[numbers]
        starts = (blocks[places] - self._first_blocks[numbers]) * block_sizes
        stops = starts + np.diff(places, append=len(blocks)) * block_sizes
        stops = np.minimum(stops, self._data_sizes[numbers])
        parts = [self._parts[number] for number in numbers.tolist()]
        return zip(parts, starts.tolist(), stops.tolist(), places.tolist())

    def _check_mapped(self, blocks: np.ndarray) -> None:
        if len(blocks):
            # Hashing holds the GIL, so wait for the disk first, in a kernel that does not.
            numbers = self._parts_of(blocks)
            offsets = (blocks - self._first_blocks[numbers]) * self._block_sizes[numbers]
            Spans(self._addresses[numbers] + offsets, 1, ()).gather(np.empty(len(blocks), np.uint8))
            for part, start, stop, _ in self._runs(blocks):
                assert part.mapped is not None
                part.check(start, part.mapped[start:stop])
            self._mark_checked(blocks)

    def _mark_checked(self, mapped_blocks: np.ndarray) -> None:
        self._checked[mapped_blocks] = True
        self._first_unchecked = self._flags.find(b"\0", self._first_unchecked)

    def _download(self, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Read and check sorted blocks; return the buffer that holds them and the address of each."""
        sizes = self._block_sizes[self._parts_of(blocks)]
        offsets = np.cumsum(sizes) - sizes
        buffer = np.empty(sizes.sum(), np.uint8)
        pieces = [
            (part, start, buffer.data[offsets[place] : offsets[place] + stop - start])
            for part, start, stop, place in self._runs(blocks)
        ]
        with committed_files():
            self.storage.read_ranges([part.range(start, piece) for part, start, piece in pieces])
        for part, start, piece in pieces:
            part.check(start, piece)
        return buffer, address_of(buffer) + offsets


def _sorted_set(values: np.ndarray) -> np.ndarray:
    """np.unique, which recent NumPy computes many times more slowly, by hashing."""
    values = np.sort(values)
    return values[np.diff(values, prepend=-1) != 0]
