"""Checked reads of many byte spans from many parts at once.

The bookkeeping is in arrays over all parts, so a batch that touches a different part for each sample costs
no Python work per sample.
"""

from __future__ import annotations

import mmap
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from tensoryard._native import checksums, memory, rows
from tensoryard.format._blocks import BlockCache, Blocks, Extents
from tensoryard.format._layout import Layout
from tensoryard.format._part import CHECKSUM_BYTES, Part, PartEntry, committed_files, file_size, open_parts
from tensoryard.format._spans import SpanArrays, Spans, address_of, counted_from, sorted_set
from tensoryard.runtime import PAGE, aligned, for_each
from tensoryard.storage import Storage

# Touching one byte of a mapping can bring in 2 MB, so a span this small is read by range the first time.
TINY_SPAN = 256
# From a bucket, the blocks around spans this small are cached: labels and offsets are wanted again and again.
_SMALL_SPAN = 2048
_PARTS_AT_ONCE = 512
_FOLDERS_AT_ONCE = 16
_PAGE_IN_BYTES = 128 << 10  # By default Linux reads no more than this for one piece of advice.


class RecentParts:
    """Keeps the headers and checksums of the newest unmapped parts alive, up to `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self._limit, self._total = limit, 0
        self._parts: deque[tuple[int, Part]] = deque()

    def keep(self, part: Part) -> None:
        self._parts.append((self._total, part))
        self._total += file_size(part.entry) - part.entry["data_size"] + 2048
        with suppress(IndexError):
            while self._total - self._parts[0][0] > self._limit:
                self._parts.popleft()


# Both are for the whole process.
_recent_parts = RecentParts(128 << 20)
_cache = BlockCache(32 << 20)


class PartSet:
    """Parts that open on first use. Threads and forked children may share one: it takes no lock.

    `storage` holds them all, or is a list with one for each part.
    """

    def __init__(self, storage: Storage | list[Storage], entries: Sequence[PartEntry]) -> None:
        self.storages = storage if isinstance(storage, list) else [storage] * len(entries)
        self.entries = entries
        self.remote = any(each.is_remote for each in self.storages)
        self.in_ram = all(each.in_ram for each in self.storages)
        self._key = object()  # Stands for this set in the cache, which must not keep it alive.
        self._mapped: dict[int, Part] = {}
        self._unmapped: weakref.WeakValueDictionary[int, Part] = weakref.WeakValueDictionary()
        self._addresses = np.zeros(len(entries), np.int64)  # 0 until mapped
        self._layout = Layout(entries)
        self.size = int(self._layout.data_sizes.sum())
        self._flags = mmap.mmap(-1, int(self._layout.first_blocks[-1]) + 1, flags=mmap.MAP_PRIVATE)
        self._checked = np.frombuffer(self._flags, np.bool_)  # Set only for mapped blocks.
        self._first_unchecked = 0

    @property
    def all_checked(self) -> bool:
        """Whether every part is mapped, and every block has been read."""
        return self._first_unchecked >= self._layout.first_blocks[-1]

    def open(self, numbers: Sequence[int], blocks: Blocks | None = None) -> list[Part]:
        parts = {number: self._mapped.get(number) or self._unmapped.get(number) for number in numbers}

        def open_from(storage: Storage, closed: list[int]) -> None:
            for number, part in zip(closed, open_parts(storage, [self.entries[n] for n in closed])):
                parts[number] = self._keep(number, part)

        self._in_each_folder(open_from, [number for number, part in parts.items() if part is None], blocks)
        for number, part in parts.items():
            if part is not None and part.mapped is not None and not self._addresses[number]:
                self._checked[self._layout.first_blocks[number + 1] - 1] = True
                self._addresses[number] = address_of(np.frombuffer(part.mapped, np.uint8))
        return [part for number in numbers if (part := parts[number])]

    def opened(self, numbers: Sequence[int], blocks: Blocks | None = None) -> Iterator[Part]:
        """As `open`, for any number of parts in bounded memory."""
        for at in range(0, len(numbers), _PARTS_AT_ONCE):
            yield from self.open(numbers[at : at + _PARTS_AT_ONCE], blocks)

    def read(self, number: int, start: int, size: int) -> memoryview:
        return self.reader(number)(start, start + size)

    def reader(self, number: int) -> Callable[[int, int], memoryview]:
        """A function of (start, stop) that reads one span of an open part, without the cost of arrays."""
        part, parts = self._mapped.get(number), weakref.proxy(self)
        if part is None or (mapped := part.mapped) is None:
            return lambda start, stop: parts._read_by_range(number, start, stop)
        flags, base, size = self._flags, self._layout.first_blocks.item(number), part.block_size

        def read(start: int, stop: int) -> memoryview:
            first, last = start // size, (stop - 1) // size
            if first != last or not flags[base + first]:
                for block in range(first, last + 1):
                    if not flags[base + block]:
                        part.check(block * size, mapped[block * size : (block + 1) * size])
                        flags[base + block] = 1
            return mapped[start:stop]

        return read

    def locate(
        self, numbers: np.ndarray, starts: np.ndarray, sizes: np.ndarray | int, blocks: Blocks | None = None
    ) -> Spans:
        """Bring spans, which must lie inside the data of parts, into memory and check them.

        Each comes from the first of these that has it: `blocks`, the cache, a mapping, or a read of its own.
        """
        bases = self._addresses[numbers]  # Read once, since another thread may map a part meanwhile.
        addresses = bases + starts
        owners: list[Any] = [self]
        read_ahead = None if blocks is None else blocks.extents.get(self._key)
        if read_ahead is None and (
            self.all_checked or (bases.all() and self._were_checked(numbers, starts, sizes))
        ):
            return Spans(addresses, sizes, owners)
        spans = SpanArrays(numbers, starts, np.broadcast_to(sizes, len(numbers)))
        missing = np.flatnonzero(spans.sizes)
        for extents in read_ahead, _cache.extents.get(self._key):
            if extents is not None and len(missing):
                found = self._layout.find(extents, spans.where(missing))
                addresses[missing[found != 0]] = found[found != 0]
                missing = missing[found == 0]
                owners.append(extents.owner)
        if len(missing):
            tiny = isinstance(sizes, int) and sizes <= TINY_SPAN
            mapped = self._check_in_place(spans.where(missing), bases[missing] != 0, tiny)
            missing = missing[~mapped]
        if len(missing):
            extents = self._read_now(spans.where(missing))
            addresses[missing] = self._layout.find(extents, spans.where(missing))
            owners.append(extents.owner)
        return Spans(addresses, sizes, owners)

    def hold(self, spans: Sequence[SpanArrays], blocks: Blocks) -> None:
        """Read and check spans in one request, into `blocks`. What has no room there is left to `locate`."""
        wanted = SpanArrays(*np.concatenate([np.empty((3, 0), np.int64), *spans], axis=1))
        wanted = wanted.where(wanted.sizes > 0)
        small = self._worth_caching(wanted)
        cached = _cache.extents.get(self._key)
        if small and cached is not None:
            blocks.add(self._key, cached)  # The cache may drop them before the batches are made.
            wanted = wanted.where(self._layout.find(cached, wanted) == 0)
        numbers = sorted_set(self._layout.blocks_of(wanted))
        if not blocks.uncached:
            mapped = self._addresses[self._layout.parts_of(numbers)] != 0
            self._check_mapped(numbers[mapped])
            numbers = numbers[~mapped]
        count = blocks.reserve(self._layout.block_sizes[self._layout.parts_of(numbers)])
        if count:
            # What is cached outlives `blocks`, and so must not lie in its buffer.
            extents = self._download(numbers[:count], blocks, aligned if small else blocks.allocate)
            blocks.add(self._key, extents)
            if small:
                _cache.add(self._key, extents)

    def _keep(self, number: int, part: Part) -> Part:
        if part.mapped is not None:
            return self._mapped.setdefault(number, part)  # If two threads race, one wins.
        self._unmapped[number] = part
        _recent_parts.keep(part)
        return part

    def _in_each_folder(
        self, request: Callable[[Storage, list[int]], None], numbers: list[int], blocks: Blocks | None
    ) -> None:
        """Call `request` with each storage and those of the parts `numbers` that it holds."""
        folders: dict[Storage, list[int]] = defaultdict(list)
        for number in numbers:
            folders[self.storages[number]].append(number)

        def ask(storage: Storage) -> None:
            with committed_files():
                request(storage.uncached() if blocks and blocks.uncached else storage, folders[storage])

        for_each(ask, folders, _FOLDERS_AT_ONCE if self.remote else 1)

    def _read_by_range(self, number: int, start: int, stop: int) -> memoryview:
        spans = self.locate(np.array([number]), np.array([start]), stop - start)
        return memoryview(bytes(spans.views()[0]))

    def _were_checked(self, numbers: np.ndarray, starts: np.ndarray, sizes: np.ndarray | int) -> bool:
        first_blocks, block_sizes = self._layout.first_blocks, self._layout.block_sizes
        return checksums.all_flagged(
            self._checked, first_blocks, block_sizes, numbers, starts, np.atleast_1d(sizes)
        )

    def _worth_caching(self, spans: SpanArrays) -> bool:
        return self.remote and spans.sizes.sum() <= _SMALL_SPAN * len(spans.sizes)

    def _check_in_place(self, spans: SpanArrays, mapped: np.ndarray, tiny: bool) -> np.ndarray:
        """Check the spans that are to be read from their mappings, and tell which those are."""
        if tiny:  # Only those that were read before. They lie in two blocks at most.
            first, last = self._layout.end_blocks(spans)
            return mapped & self._checked[first] & self._checked[last] & (last - first <= 1)
        self._check_mapped(self._layout.blocks_of(spans.where(mapped)))
        return mapped

    def _read_now(self, spans: SpanArrays) -> Extents:
        numbers = sorted_set(self._layout.blocks_of(spans))
        extents = self._download(numbers)
        self._mark_checked(numbers[self._addresses[self._layout.parts_of(numbers)] != 0])
        if self._worth_caching(spans):
            _cache.add(self._key, extents)
        return extents

    def _check_mapped(self, blocks: np.ndarray) -> None:
        blocks = blocks[~self._checked[blocks]]
        if not len(blocks):
            return
        runs = self._layout.runs(sorted_set(blocks))
        bases = self._addresses[runs.numbers]
        addresses = bases + runs.starts
        first, last = addresses // _PAGE_IN_BYTES, (addresses + runs.sizes - 1) // _PAGE_IN_BYTES
        rows.page_in(0, _PAGE_IN_BYTES, counted_from(first, last - first + 1), _PAGE_IN_BYTES)
        self._check(
            runs, addresses, bases + self._layout.data_sizes[runs.numbers]
        )  # Checksums follow the data.
        self._mark_checked(blocks)

    def _check(self, runs: SpanArrays, addresses: np.ndarray, checksum_tables: np.ndarray) -> None:
        """Check runs of whole blocks, given the addresses of each and of its part's checksums."""
        block_sizes = self._layout.block_sizes[runs.numbers]
        expected = checksum_tables + runs.starts // block_sizes * CHECKSUM_BYTES
        damaged = checksums.first_damaged(addresses, runs.sizes, block_sizes, expected)
        if damaged >= 0:
            number, start, size = (row.item(damaged) for row in runs)
            (part,) = self.open([number])
            part.check(start, memory.view(addresses.item(damaged), size))  # Which names the block.
            raise part.damaged("it changed while it was read")

    def _mark_checked(self, mapped_blocks: np.ndarray) -> None:
        self._checked[mapped_blocks] = True
        self._first_unchecked = self._flags.find(b"\0", self._first_unchecked)

    def _download(
        self,
        numbers: np.ndarray,
        blocks: Blocks | None = None,
        allocate: Callable[[int], np.ndarray] = aligned,
    ) -> Extents:
        """Read and check the sorted blocks `numbers`."""
        runs = self._layout.runs(numbers)
        # Each run lies in its pages as it does in those of its file, which spares direct reads a copy.
        in_files = self._layout.header_sizes[runs.numbers] + runs.starts
        gaps = (in_files - np.concatenate([[0], (in_files + runs.sizes)[:-1]])) % PAGE
        offsets = np.cumsum(gaps + runs.sizes) - runs.sizes
        buffer = allocate(int(offsets[-1] + runs.sizes[-1]))
        addresses = address_of(buffer) + offsets
        runs_of: dict[int, list[int]] = defaultdict(list)  # By part.
        for run, number in enumerate(runs.numbers.tolist()):
            runs_of[number].append(run)
        starts, firsts, stops = runs.starts.tolist(), offsets.tolist(), (offsets + runs.sizes).tolist()

        def read_from(storage: Storage, in_folder: list[int]) -> None:
            for at in range(0, len(in_folder), _PARTS_AT_ONCE):
                some = in_folder[at : at + _PARTS_AT_ONCE]
                parts, ranges, ours, tables = self.open(some, blocks), [], [], []
                for number, part in zip(some, parts):
                    own = runs_of[number]
                    ranges += [part.range(starts[run], buffer.data[firsts[run] : stops[run]]) for run in own]
                    ours += own
                    tables += [address_of(np.frombuffer(part._checksums, np.uint8))] * len(own)
                check = partial(self._check, runs.where(np.array(ours)), addresses[ours], np.array(tables))
                storage.read_checked(
                    ranges, check, {part.entry["name"]: file_size(part.entry) for part in parts}
                )

        self._in_each_folder(read_from, list(runs_of), blocks)
        positions = self._layout.positions(runs)
        return Extents(positions, positions + runs.sizes, addresses, buffer)
