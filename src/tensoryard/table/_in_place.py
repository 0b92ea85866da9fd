"""Records whose files lie where they were found, and whose parts hold an index into them."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import groupby, takewhile
from typing import Any, NamedTuple, cast

import numpy as np

from tensoryard.errors import CorruptError
from tensoryard.fields import Schema, Strip, strips_of
from tensoryard.format import Blocks, Extents, PartEntry, PartSet, SpanArrays, Spans, address_of, counted_from
from tensoryard.runtime import BufferPool, for_each
from tensoryard.storage import Location, Storage, file_at, is_url, joined, open_storage
from tensoryard.table._chained import Chained
from tensoryard.table._foreign import ForeignFiles, Stretches
from tensoryard.table._index_writer import PLACE, IndexStrips, index_schema
from tensoryard.table._locations import Locations
from tensoryard.table._ranges import ids_of, in_chunks, ranges_of
from tensoryard.table._records import Records, Summary
from tensoryard.table._stored import Stored

Allocate = Callable[[int], np.ndarray]
OpenFolder = Callable[[str], Storage]
_READS_AT_ONCE = 4  # Of a read ahead from a disk, where each small file may cost a seek or a round trip.
_RECORDS_TO_VERIFY, _BYTES_TO_VERIFY = 4096, 32 << 20  # At a time.


def records_of(
    storage: Storage,
    schema: Schema,
    entries: Sequence[PartEntry],
    source: Location | None,
    open_folder: OpenFolder,
) -> Records:
    """Those of a table with parts in place. `source` is where the folder of their files has moved to."""
    roots = list(dict.fromkeys(entry["in_place"]["root"] for entry in entries if "in_place" in entry))
    if source is not None and not roots:
        raise ValueError(f"{storage.where()} holds its files itself, so it takes no source")
    folders = dict(zip(roots, roots if source is None else _moved(roots, os.fsdecode(source))))

    def key(entry: PartEntry) -> tuple[str, list[str]] | None:
        return (entry["in_place"]["root"], list(entry["in_place"]["strips"])) if "in_place" in entry else None

    pieces: list[Records] = []
    for alike, some in groupby(entries, key):
        if alike is None:
            pieces.append(Stored(storage, schema, list(some)))
        else:
            pieces.append(InPlace(storage, schema, list(some), ForeignFiles(folders[alike[0]], open_folder)))
    return pieces[0] if len(pieces) == 1 else Chained(pieces)


def _moved(roots: Sequence[str], source: str) -> list[str]:
    """The roots' new places, if `source` is that of the deepest folder that holds them all."""
    names = [root.rstrip("/").split("/") for root in roots]
    depth = len(list(takewhile(lambda level: len(set(level)) == 1, zip(*names))))
    if depth < (3 if is_url(roots[0]) else 1):
        raise ValueError(f"the table indexes {roots[:3]}, which lie in no one folder that source could name")
    is_bucket = is_url(source) and source.rstrip("/").count("/") == 2
    if not is_bucket and not os.path.isdir(source) and (file := file_at(source)).size:
        source = file.storage.where()  # A source of one file may be given as that.
    return [joined(open_storage(source).where(), "/".join(own[depth:])) for own in names]


class InPlace(Records):
    """The records of parts that leave the same strips in the same folder's files."""

    def __init__(
        self, storage: Storage, schema: Schema, entries: Sequence[PartEntry], files: ForeignFiles
    ) -> None:
        self._arguments = storage, schema, entries, files
        self.strips, names = strips_of(schema), list(entries[0]["in_place"]["strips"])
        self._index = Stored(storage, index_schema(schema, names), entries)
        self._cells = {s: _Cells(self._index, s, files) for s in self.strips if s.name in names}

    def __reduce__(self) -> tuple[Any, ...]:
        return InPlace, self._arguments

    def __len__(self) -> int:
        return len(self._index)

    def find(self, strips: Sequence[Strip], ids: np.ndarray, blocks: Blocks | None = None) -> list[Spans]:
        stored = iter(self._index.find([strip for strip in strips if strip not in self._cells], ids, blocks))
        return [self._cells[s].find(ids, blocks) if s in self._cells else next(stored) for s in strips]

    def hold(self, strips: Sequence[Strip], ranges: np.ndarray, blocks: Blocks) -> None:
        in_place = [self._cells[strip] for strip in strips if strip in self._cells]
        self._index.hold([*strips, *(strip for cells in in_place for strip in cells.strips)], ranges, blocks)
        for cells in in_place:
            cells.read_ahead(ids_of(ranges), blocks)

    def locations(self, strip: Strip, ids: np.ndarray, blocks: Blocks | None, ahead: bool) -> Locations:
        if strip not in self._cells:
            return self._index.locations(strip, ids, blocks, ahead)
        cells = self._cells[strip]
        sizes = cells.bytes_before(ids + 1) - cells.bytes_before(ids)
        return Locations([cast(PartSet, cells)], SpanArrays(ids, np.zeros_like(ids), sizes))

    def bytes_before(self, strip: Strip, ids: np.ndarray) -> np.ndarray:
        if strip in self._cells:
            return self._cells[strip].bytes_before(ids)
        return self._index.bytes_before(strip, ids)

    def summary(self) -> Summary:
        return self._index.summary()

    def sources(self) -> list[Stored]:
        return [self._index, *cast("list[Stored]", list(self._cells.values()))]

    @property
    def kind(self) -> Hashable:
        return id(self)

    @classmethod
    def merged(cls, pieces: Sequence[Records]) -> Records:
        return Chained(pieces)


class _Places(NamedTuple):
    """The files of some cells.

    A list's cell of file A, 16 bytes of its own, and file B has those 16 bytes as its `rest`, and two
    stretches, whose `ats` are 0 and len(A) + 16.
    """

    rest: Spans  # What the index has of each cell.
    rows: np.ndarray  # The cell of each stretch, and where in that cell it goes.
    ats: np.ndarray
    stretches: Stretches
    sizes: np.ndarray  # Of the whole cells.
    owner: Any  # Of the stretches' names.


class _Cells:
    """One strip's cells.

    It has what the loader reads of a `Stored` (`reads_files`, `storage`, `verify`, `parts`) and what the
    loader and `Locations` use of a `PartSet` (`size`, `remote`, `in_ram`, `all_checked`, `locate`, `hold`).
    """

    reads_files, in_ram, all_checked = True, False, False  # Each read is checked, since files may change.

    def __init__(self, index: Stored, strip: Strip, files: ForeignFiles) -> None:
        self._index, self._strip, self._files = index, strip, files
        self.strips = IndexStrips.of(strip.name)
        firsts, stops = np.array([entry["in_place"]["strips"][strip.name] for entry in index.entries]).T
        self._shifts = np.cumsum(stops - firsts) - stops  # From a part's own count of bytes to the table's.
        self.size = int((stops - firsts).sum())
        self.storage, self.remote = files.storage, files.storage.is_remote
        self._key, self._buffers = object(), BufferPool(growing=True)

    @property
    def parts(self) -> _Cells:
        return self

    def bytes_before(self, ids: np.ndarray, blocks: Blocks | None = None) -> np.ndarray:
        before, inside = np.full(len(ids), self.size), ids < len(self._index)
        if len(ids := ids[inside]):
            starts = self._index.find([self.strips.starts], ids, blocks)[0].gather(
                np.empty(len(ids), np.int64)
            )
            before[inside] = starts + self._shifts[self._index.first_ids.searchsorted(ids, "right") - 1]
        return before

    def find(self, ids: np.ndarray, blocks: Blocks | None) -> Spans:
        addresses, sizes, owners = self._held(ids, blocks), np.zeros_like(ids), list[Any]()
        if blocks is not None and (is_held := addresses != 0).any():
            sizes[is_held] = self._places(ids[is_held], blocks).sizes
            owners.append(blocks.extents[self._key].owner)
        if (missing := addresses == 0).any():
            places = self._places(ids[missing], blocks)
            buffer, addresses[missing] = self._read(places, self._buffers.take, 1)
            sizes[missing] = places.sizes
            owners.append(buffer)
        return Spans(addresses, sizes, owners)

    def read_ahead(self, ids: np.ndarray, blocks: Blocks) -> None:
        """What has no room in `blocks` is left to `find`. Extents count records here, and not bytes."""
        ids = ids_of(ranges_of(ids))
        ids = ids[: blocks.reserve(self._places(ids, blocks).sizes)] if len(ids) else ids
        if len(ids):
            places = self._places(ids, blocks)
            buffer, addresses = self._read(places, blocks.allocate, 1 if self.remote else _READS_AT_ONCE)
            blocks.add(self._key, Extents(ids, ids + 1, addresses, buffer))

    def locate(self, ids: np.ndarray, starts: np.ndarray, sizes: np.ndarray, blocks: Blocks | None) -> Spans:
        """For `Locations`: a piece of each cell, for which only the stretches that it touches are read."""
        places, sizes = self._places(ids, blocks), np.broadcast_to(sizes, len(ids))
        if np.any(places.rest.sizes) or self._held(ids, blocks).all():
            whole = self.find(ids, blocks)
            return Spans(whole.addresses + starts, sizes, [whole])
        rows, ats, ends = places.rows, places.ats, places.ats + places.stretches.sizes
        touched = (ats < (starts + sizes)[rows]) & (ends > starts[rows]) & (sizes[rows] > 0)
        rows, ats, stretches = rows[touched], ats[touched], places.stretches.where(touched)
        buffer, targets = _room_for(stretches.sizes, self._buffers.take)
        self._files.read(stretches, targets)
        addresses = np.full(len(ids), address_of(buffer))
        addresses[rows] = targets - ats + starts[rows]  # The same from each of a cell's stretches.
        return Spans(addresses, sizes, [buffer])

    def hold(self, spans: Sequence[SpanArrays], blocks: Blocks) -> None:
        """For `Locations`. Only whole cells are read ahead, and pieces are left to `locate`."""
        ids, _, sizes = np.concatenate([np.empty((3, 0), np.int64), *spans], axis=1)
        self.read_ahead(ids[sizes == self._places(ids, blocks).sizes], blocks)

    def _held(self, ids: np.ndarray, blocks: Blocks | None) -> np.ndarray:
        """The address of each cell that was read ahead, or 0."""
        held = None if blocks is None else blocks.extents.get(self._key)
        return np.zeros_like(ids) if held is None else held.find(ids, np.ones_like(ids))

    def _places(self, ids: np.ndarray, blocks: Blocks | None) -> _Places:
        rest, places, names = self._index.find(
            [self._strip, self.strips.places, self.strips.names], ids, blocks
        )
        counts, odd = np.divmod(np.broadcast_to(places.sizes, len(ids)), PLACE.size)
        rows = np.repeat(np.arange(len(ids)), counts)
        each = places.addresses[rows] + counted_from(np.zeros_like(counts), counts) * PLACE.size
        table = Spans(each, PLACE.size, [places]).gather(np.empty((len(rows), PLACE.size // 8), np.int64))
        ats, name_starts, name_sizes, file_sizes, starts, sizes, checksums = table.T.copy()
        whole = rest.sizes + np.bincount(rows, sizes, len(ids)).astype(np.int64)
        follows = (np.diff(rows) != 0) | (ats[1:] >= (ats + sizes)[:-1])
        fits = (table[:, :-1] >= 0).all(1) & (table[:, :-1] < 2**48).all(1) & (sizes > 0)
        fits &= (ats + sizes <= whole[rows]) & (starts + sizes <= file_sizes)
        fits &= name_starts + name_sizes <= np.broadcast_to(names.sizes, len(ids))[rows]
        if odd.any() or not fits.all() or not follows.all():
            raise CorruptError(
                f"the index of {self._strip.name!r} in {self._index.storage.where()} is malformed"
            )
        stretches = Stretches(
            names.addresses[rows] + name_starts, name_sizes, file_sizes, starts, sizes, checksums
        )
        return _Places(rest, rows, ats, stretches, whole, names)

    def _read(self, places: _Places, allocate: Allocate, threads: int) -> tuple[np.ndarray, np.ndarray]:
        """Put the cells together in a new buffer, and return it with their addresses."""
        buffer, addresses = _room_for(places.sizes, allocate)
        targets = addresses[places.rows] + places.ats

        def read(some: slice) -> None:
            self._files.read(places.stretches.where(some), targets[some])

        for_each(read, in_chunks(len(targets), max(1, -(-len(targets) // threads))), threads)
        for row in np.flatnonzero(places.rest.sizes).tolist():
            _fill_around_files(places, row, addresses.item(row))
        return buffer, addresses

    def verify(self) -> None:
        if damage := next(self.damage(), None):
            raise CorruptError(damage)

    def damage(self) -> Iterator[str]:
        """Read every byte in bounded memory, and say what is wrong with each file."""
        said = set()
        for rows in in_chunks(len(self._index), _RECORDS_TO_VERIFY):
            places = self._places(np.arange(rows.start, rows.stop), None)
            turns = np.cumsum(places.stretches.sizes) // _BYTES_TO_VERIFY
            for some in np.split(np.arange(len(turns)), np.flatnonzero(np.diff(turns)) + 1):
                if self._damage_in(places.stretches.where(some)) is None:
                    continue
                for number in some.tolist():
                    name = places.stretches.name(number)
                    if name not in said and (found := self._damage_in(places.stretches.where([number]))):
                        said.add(name)
                        yield found

    def _damage_in(self, stretches: Stretches) -> str | None:
        _buffer, addresses = _room_for(stretches.sizes, self._buffers.take)
        try:
            self._files.read(stretches, addresses, afresh=True)
            if not self.storage.is_local:
                self._files.check_sizes(stretches)
        except CorruptError as error:
            return str(error)
        return None


def _room_for(sizes: np.ndarray, allocate: Allocate) -> tuple[np.ndarray, np.ndarray]:
    """A buffer, and the addresses in it of spans of these sizes."""
    buffer = allocate(max(int(sizes.sum()), 1))  # Empty spans need an address too, since 0 means none.
    return buffer, address_of(buffer) + np.cumsum(sizes) - sizes


def _fill_around_files(places: _Places, row: int, address: int) -> None:
    """Copy what the index has of a cell, such as a list's small values, into the gaps between its files."""
    first, stop = places.rows.searchsorted([row, row + 1])
    ats, sizes = places.ats[first:stop].tolist(), places.stretches.sizes[first:stop].tolist()
    source, done = places.rest.addresses.item(row), 0
    for at, size in zip([*ats, places.sizes.item(row)], [*sizes, 0]):
        ctypes.memmove(address + done, source, at - done)
        source, done = source + at - done, at + size


def damaged_files(sources: Sequence[Stored]) -> list[str]:
    """What is wrong with each of the files that the records of these sources leave in place."""
    in_place = [source for source in cast("Sequence[object]", sources) if isinstance(source, _Cells)]
    return [damage for cells in in_place for damage in cells.damage()]
