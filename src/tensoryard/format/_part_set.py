"""Checked reads of many byte spans from many parts at once.

The bookkeeping is in arrays over all parts, so a batch that touches a different part for each sample costs
no Python work per sample.
"""

from __future__ import annotations

import mmap
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tensoryard._native import rows
from tensoryard.format._downloads import Download, Downloads, Holding, Recent
from tensoryard.format._part import Part, PartEntry, committed_files, file_size, open_parts
from tensoryard.format._spans import SpanArrays, Spans, address_of, counted_from, sorted_set
from tensoryard.storage import PAGE, S3Folder, Storage, aligned, uncached

# Touching one byte of a mapping can bring in 2 MB, so a span this small is read by range the first time.
TINY_SPAN = 256
# From a bucket, the blocks around spans this small are kept: labels and offsets are wanted again and again.
_SMALL_SPAN = 2048
_PARTS_AT_ONCE = 512
_PAGE_IN_BYTES = 128 << 10  # By default Linux reads no more than this for one piece of advice.

# For the whole process: the headers and checksums of parts that are not mapped, and blocks of small spans.
_recent_parts = Recent(128 << 20)
_recent_blocks = Recent(32 << 20)


class PartSet:
    """Parts that open on first use. Threads and forked children may share one: it takes no lock."""

    def __init__(self, storage: Storage, entries: Sequence[PartEntry]) -> None:
        self.storage, self.entries = storage, entries
        self._mapped: dict[int, Part] = {}
        self._unmapped: weakref.WeakValueDictionary[int, Part] = weakref.WeakValueDictionary()
        self._addresses = np.zeros(len(entries), np.int64)  # 0 until mapped
        self._block_sizes = np.array([entry["block_size"] for entry in entries], np.int64)
        self._data_sizes = np.array([entry["data_size"] for entry in entries], np.int64)
        self._header_sizes = np.array([entry["header_size"] for entry in entries], np.int64)
        self.size = int(self._data_sizes.sum())
        # Blocks and bytes are numbered through all parts. A spare block keeps runs from crossing parts.
        self._first_blocks = np.concatenate([[0], np.cumsum(-(-self._data_sizes // self._block_sizes) + 1)])
        self._first_bytes = np.cumsum(self._data_sizes) - self._data_sizes
        self._flags = mmap.mmap(-1, int(self._first_blocks[-1]) + 1, flags=mmap.MAP_PRIVATE)
        self._checked = np.frombuffer(self._flags, np.bool_)  # Set only for mapped blocks.
        self._first_unchecked = 0
        self._ahead, self._cached = Downloads(), Downloads()

    @property
    def all_checked(self) -> bool:
        """Whether every part is mapped, and every block has been read."""
        return self._first_unchecked >= self._first_blocks[-1]

    def open(self, numbers: Sequence[int], holding: Holding | None = None) -> list[Part]:
        parts = {number: self._mapped.get(number) or self._unmapped.get(number) for number in numbers}
        closed = [number for number, part in parts.items() if part is None]
        entries = [self.entries[number] for number in closed]
        for number, part in zip(closed, open_parts(self._storage_for(holding), entries) if closed else ()):
            if part.mapped is None:
                parts[number] = self._unmapped[number] = part
                _recent_parts.keep(part, file_size(part.entry) - part.entry["data_size"] + 2048)
            else:
                parts[number] = self._mapped.setdefault(number, part)  # If two threads race, one wins.
        for number, found in parts.items():
            if found is not None and found.mapped is not None and not self._addresses[number]:
                self._checked[self._first_blocks[number + 1] - 1] = True
                self._addresses[number] = address_of(np.frombuffer(found.mapped, np.uint8))
        return [found for number in numbers if (found := parts[number])]

    def opened(self, numbers: Sequence[int], holding: Holding | None = None) -> Iterator[Part]:
        """As `open`, for any number of parts in bounded memory."""
        for at in range(0, len(numbers), _PARTS_AT_ONCE):
            yield from self.open(numbers[at : at + _PARTS_AT_ONCE], holding)

    def read(self, number: int, start: int, size: int) -> memoryview:
        return self.reader(number)(start, start + size)

    def reader(self, number: int) -> Callable[[int, int], memoryview]:
        """A function of (start, stop) that reads one span of an open part, without the cost of arrays."""
        part, parts = self._mapped.get(number), weakref.proxy(self)
        if part is None or (mapped := part.mapped) is None:
            return lambda start, stop: parts._read_by_range(number, start, stop)
        flags, base, size = self._flags, self._first_blocks.item(number), part.block_size

        def read(start: int, stop: int) -> memoryview:
            first, last = start // size, (stop - 1) // size
            if first != last or not flags[base + first]:
                for block in range(first, last + 1):
                    if not flags[base + block]:
                        part.check(block * size, mapped[block * size : (block + 1) * size])
                        flags[base + block] = 1
            return mapped[start:stop]

        return read

    def _read_by_range(self, number: int, start: int, stop: int) -> memoryview:
        spans = self.locate(np.array([number]), np.array([start]), stop - start)
        return memoryview(bytes(spans.views()[0]))

    def locate(
        self, numbers: np.ndarray, starts: np.ndarray, sizes: np.ndarray | int, blocks: Any = None
    ) -> Spans:
        """Bring spans, which must lie inside the data of parts, into memory and check them."""
        bases = self._addresses[numbers]
        addresses = bases + starts
        owners: list[Any] = [self]
        if self.all_checked and not self._ahead:
            return Spans(addresses, sizes, owners)
        lengths = np.broadcast_to(sizes, len(numbers))
        missing = np.flatnonzero(lengths)
        for downloads in self._ahead, self._cached:
            if downloads and len(missing):
                positions = self._first_bytes[numbers[missing]] + starts[missing]
                found = downloads.find(positions, positions + lengths[missing], owners)
                addresses[missing] = np.where(found, found, addresses[missing])
                missing = missing[found == 0]
        if not len(missing):
            return Spans(addresses, sizes, owners)
        blocks, counts = self._blocks(numbers[missing], starts[missing], lengths[missing])
        unchecked, by_range = ~self._checked[blocks], bases[missing] == 0
        if isinstance(sizes, int) and sizes <= TINY_SPAN:
            by_range[np.repeat(np.arange(len(counts)), counts)[unchecked]] = True
        ranged = np.repeat(by_range, counts)
        self._check_mapped(sorted_set(blocks[unchecked & ~ranged]))
        if len(missing := missing[by_range]):
            wanted = sorted_set(blocks[ranged])
            download = self._download(wanted)
            owners.append(download)
            addresses[missing] = download.addresses(self._first_bytes[numbers[missing]] + starts[missing])
            self._mark_checked(wanted[self._addresses[self._parts_of(wanted)] != 0])
            if self._worth_caching(lengths[missing]):
                self._cache(download)
        return Spans(addresses, sizes, owners)

    def hold(self, spans: Sequence[SpanArrays], holding: Holding) -> None:
        """Read and check spans in one request, for `locate` to find. What has no room is left to `locate`."""
        numbers, starts, sizes = np.concatenate([np.empty((3, 0), np.int64), *spans], axis=1)
        wanted = sizes > 0
        small = self._worth_caching(sizes[wanted])
        if small:  # Others are read anew, or one shared block would keep all of an earlier holding alive.
            positions = self._first_bytes[numbers] + starts
            wanted &= self._cached.find(positions, positions + sizes, holding.kept) == 0
        blocks = sorted_set(self._blocks(numbers[wanted], starts[wanted], sizes[wanted])[0])
        if not holding.beyond_memory:
            mapped = self._addresses[self._parts_of(blocks)] != 0
            pieces = sorted_set(self._addresses_of(blocks[mapped]) // _PAGE_IN_BYTES)
            rows.page_in(0, _PAGE_IN_BYTES, pieces, _PAGE_IN_BYTES)
            self._check_mapped(blocks[mapped & ~self._checked[blocks]])
            blocks = blocks[~mapped]
        if count := holding.reserve(self._block_sizes[self._parts_of(blocks)]):
            download = self._download(blocks[:count], holding, aligned if small else holding.allocate)
            holding.kept.append(download)
            self._ahead.add(download)
            if small:
                self._cache(download)

    def _storage_for(self, holding: Holding | None) -> Storage:
        return uncached(self.storage) if holding and holding.beyond_memory else self.storage

    def _worth_caching(self, sizes: np.ndarray) -> bool:
        return isinstance(self.storage, S3Folder) and sizes.sum() <= _SMALL_SPAN * len(sizes)

    def _cache(self, download: Download) -> None:
        if (size := download.buffer.nbytes) <= _recent_blocks.limit // 4:
            self._cached.add(download)
            _recent_blocks.keep(download, max(size, _recent_blocks.limit // 256))  # Searching many is slow.

    def _blocks(
        self, numbers: np.ndarray, starts: np.ndarray, sizes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The blocks of each span, none of which is empty, one after the other; and how many each has."""
        block_sizes = self._block_sizes[numbers]
        firsts, within = np.divmod(starts, block_sizes)
        counts = (within + sizes - 1) // block_sizes + 1
        return counted_from(self._first_blocks[numbers] + firsts, counts), counts

    def _parts_of(self, blocks: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._first_blocks, blocks, side="right") - 1

    def _addresses_of(self, mapped_blocks: np.ndarray) -> np.ndarray:
        numbers = self._parts_of(mapped_blocks)
        starts = (mapped_blocks - self._first_blocks[numbers]) * self._block_sizes[numbers]
        return self._addresses[numbers] + starts

    def _runs(self, blocks: np.ndarray) -> SpanArrays:
        """Sorted blocks as spans of neighbours."""
        places = np.flatnonzero(np.diff(blocks, prepend=-2) != 1)
        numbers = self._parts_of(blocks[places])
        block_sizes = self._block_sizes[numbers]
        starts = (blocks[places] - self._first_blocks[numbers]) * block_sizes
        sizes = np.diff(places, append=len(blocks)) * block_sizes
        return numbers, starts, np.minimum(sizes, self._data_sizes[numbers] - starts)

    def _check_mapped(self, blocks: np.ndarray) -> None:
        if len(blocks):
            # Hashing holds the GIL, so wait for the disk first, in a kernel that does not.
            Spans(self._addresses_of(blocks), 1, ()).gather(np.empty(len(blocks), np.uint8))
            for number, start, size in zip(*(row.tolist() for row in self._runs(blocks))):
                part = self._mapped[number]
                assert part.mapped is not None
                part.check(start, part.mapped[start : start + size])
            self._mark_checked(blocks)

    def _mark_checked(self, mapped_blocks: np.ndarray) -> None:
        self._checked[mapped_blocks] = True
        self._first_unchecked = self._flags.find(b"\0", self._first_unchecked)

    def _download(
        self,
        blocks: np.ndarray,
        holding: Holding | None = None,
        allocate: Callable[[int], np.ndarray] = aligned,
    ) -> Download:
        """Read and check sorted blocks."""
        numbers, starts, sizes = self._runs(blocks)
        # Each run lies in its pages as it does in those of its file, which spares direct reads a copy.
        in_files = self._header_sizes[numbers] + starts
        gaps = (in_files - np.concatenate([[0], (in_files + sizes)[:-1]])) % PAGE
        offsets = np.cumsum(gaps + sizes) - sizes
        buffer = allocate(int(offsets[-1] + sizes[-1]))
        runs = np.stack([numbers, starts, offsets, offsets + sizes], axis=1)
        borders = np.flatnonzero(np.diff(numbers, prepend=-1))[_PARTS_AT_ONCE::_PARTS_AT_ONCE]
        for group in np.split(runs, borders):
            pieces = [
                (part, start, buffer.data[first:stop])
                for part, (_, start, first, stop) in zip(
                    self.open(group[:, 0].tolist(), holding), group.tolist()
                )
            ]
            with committed_files():
                self._storage_for(holding).read_ranges(
                    [part.range(start, into) for part, start, into in pieces]
                )
            for part, start, into in pieces:
                part.check(start, into)
        positions = self._first_bytes[numbers] + starts
        return Download(positions, positions + sizes, address_of(buffer) + offsets - positions, buffer)
