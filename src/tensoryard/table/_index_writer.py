"""Parts that hold an index into other files in place of their bytes (docs/reference/in-place.md)."""

from __future__ import annotations

import os
import posixpath
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from tensoryard._native import mixing
from tensoryard.fields import Annotation, Bytes, Field, FileField, Schema, Strip, strips_of
from tensoryard.format import INT64, RESERVED_PREFIX, UINT8, PartEntry
from tensoryard.storage import Buffer, Storage, is_url
from tensoryard.table._part_writer import PartWriter, Record

# Where in the cell, the name's start and size, the file's size, the start and size in the file, the checksum.
PLACE = struct.Struct("<6q8s")
_SMALLEST_BYTES = 4096  # Smaller values of a Bytes field are stored, since a read of their own costs more.
# A larger file has a checksum for each stretch, so that a video's clip can be read alone.
_MOST_WHOLE_BYTES, _STRETCH_BYTES = 1 << 20, 256 << 10
_NO_OFFSETS = np.empty(0, np.int64)


class NeedsCopyError(ValueError):
    """A good input that cannot stay in place. It is no bad input, which a pack might skip."""


class Located(bytes):
    """Bytes that know where they lie: from `start` on in the file at `location`, which has `file_size`."""

    location: str
    start: int
    file_size: int

    @classmethod
    def at(cls, data: Buffer, location: str, start: int = 0, file_size: int | None = None) -> Located:
        self = cls(data)
        self.location, self.start = location, start
        self.file_size = len(self) if file_size is None else file_size
        return self


def may_stay_in_place(field: Field) -> bool:
    """Whether the field stores files as they are. Masks are stored in a form of our own."""
    return isinstance(field.leaf, FileField | Bytes) and not isinstance(field.leaf, Annotation)


class IndexStrips(NamedTuple):
    """What a part has beside the strip of a field whose files stay in place."""

    places: Strip
    names: Strip
    starts: Strip

    @classmethod
    def of(cls, name: str) -> IndexStrips:
        return cls(
            Strip(f"{RESERVED_PREFIX}places/{name}", INT64, None, derived=True),
            Strip(f"{RESERVED_PREFIX}files/{name}", UINT8, None, derived=True),
            Strip(f"{RESERVED_PREFIX}starts/{name}", INT64, (), derived=True),
        )


@dataclass(frozen=True)
class _Strips(Field):
    """Stands for any strips, whose cells are handled as they are."""

    all: tuple[Strip, ...]

    def strips(self, name: str) -> list[Strip]:
        return list(self.all)

    def to_cells(self, value: Any) -> NoReturn:
        raise NotImplementedError

    def from_cells(self, cells: Sequence[memoryview]) -> NoReturn:
        raise NotImplementedError


def index_schema(schema: Schema, in_place: Sequence[str]) -> Schema:
    """That of the parts themselves, if the strips called `in_place` stay in their files."""
    return {"index": _Strips((*strips_of(schema), *(s for name in in_place for s in IndexStrips.of(name))))}


class Indexed(NamedTuple):
    """One record, ready to be added."""

    cells: list[Buffer]  # Without the files.
    places: list[tuple[bytes, bytes]]  # For each field in place: its cells of places and of names.
    sizes: list[int]  # Of those fields' whole cells.
    cut_bytes: int
    cut_digest: int  # What the whole cells add to the record's digest, beyond what is left of them.


class IndexWriter:
    """Like a PartWriter, but files are only checked, and noted by their names from `root` on.

    Its parts' entries have the sizes and digests that a copy's would, so loaders cannot tell the two apart.
    """

    NeedsCopy = NeedsCopyError

    def __init__(self, storage: Storage, schema: Schema, root: str, writer: str, *numbers: int) -> None:
        self.schema, self._root = schema, root
        self._names = [name for name, field in schema.items() if may_stay_in_place(field)]
        strips = [strip.name for strip in strips_of(schema)]
        self._positions = [strips.index(name) for name in self._names]
        self._encoder = PartWriter(storage, schema, writer, *numbers)
        self._writer = PartWriter(storage, index_schema(schema, self._names), writer, *numbers)
        self._starts = [[0] * len(self._names)]  # Of each record's whole cells, and of the next one's.
        self._cuts: list[tuple[int, int]] = []

    def encode(self, record: Record, place: str) -> Indexed:
        record = dict(self._encoder.by_name(record, place))
        for name in self._names:
            if isinstance(self.schema[name].leaf, FileField):
                record[name] = _with_contents(record[name])
        cells = self._encoder.encode(record, place)
        places, sizes, cut_bytes, cut_digest = [], [], 0, 0
        for name, position in zip(self._names, self._positions):
            whole = bytes(cells[position])
            try:
                rest, *index = self._cut(whole, list(self._files_in(record[name], self.schema[name])))
            except NeedsCopyError as error:
                raise NeedsCopyError(
                    f"{place}, field {name!r}: {error}; pack it without copy=False"
                ) from None
            cells[position] = rest
            places.append((index[0], index[1]))
            sizes.append(len(whole))
            cut_bytes += len(whole) - len(rest)
            cut_digest += (xxh3_64_intdigest(name.encode()) | 1) * (_row_digest(whole) - _row_digest(rest))
        return Indexed(cells, places, sizes, cut_bytes, cut_digest % 2**64)

    def _files_in(self, value: Any, field: Field) -> Iterator[Located]:
        if isinstance(value, list | tuple):
            for item in value:
                yield from self._files_in(item, field)
        elif value is None or (isinstance(field.leaf, Bytes) and len(value) < _SMALLEST_BYTES):
            return
        elif all(isinstance(each, Located) for each in field.leaf.verbatim_parts(value)):
            yield from field.leaf.verbatim_parts(value)
        else:
            raise NeedsCopyError(
                "it does not lie in a file as it is, but is compressed there or was computed"
            )

    def _cut(self, cell: bytes, files: Sequence[Located]) -> tuple[bytes, bytes, bytes]:
        """What is left of a cell without these files, and its cells of places and of names."""
        rest, places, names, done = [], [], b"", 0
        for file in files:
            at = done if cell.startswith(file, done) else cell.find(file, done)
            if at < 0:
                raise NeedsCopyError("its field does not keep this file as it is")
            name = os.fsencode(self._name_of(file.location))
            step = _STRETCH_BYTES if len(file) > _MOST_WHOLE_BYTES else len(file)
            for first in range(0, len(file), step):
                stretch = memoryview(file)[first : first + step]
                numbers = at + first, len(names), len(name), file.file_size, file.start + first, len(stretch)
                places.append(PLACE.pack(*numbers, xxh3_64_digest(stretch)))
            rest.append(cell[done:at])
            names, done = names + name, at + len(file)
        return b"".join([*rest, cell[done:]]), b"".join(places), names

    def _name_of(self, location: str) -> str:
        if _bucket_of(location) != _bucket_of(self._root):
            raise NeedsCopyError(f"{location} is not on the disk or in the bucket of {self._root}")
        if is_url(location):
            return posixpath.relpath("/" + location, "/" + self._root)
        return os.path.relpath(location, self._root)

    def add(self, record: Indexed) -> None:
        starts, cells = self._starts[-1], list(record.cells)
        for (places, names), start in zip(record.places, starts):
            cells += places, names, struct.pack("<q", start)
        self._writer.add(cells)
        self._starts.append([start + size for start, size in zip(starts, record.sizes)])
        self._cuts.append((record.cut_bytes, record.cut_digest))

    def discard(self) -> None:
        self._writer.discard()
        del self._starts[1:], self._cuts[:]

    def spill(self) -> list[PartEntry]:
        """Write what is buffered, and return all parts."""
        entries, first = [], 0
        for entry in self._writer.spill():
            stop = first + entry["records"]
            size, digest, weight = entry["bytes"], int(entry["digest"], 16), 1
            for cut_bytes, cut_digest in self._cuts[first:stop]:
                size, digest = size + cut_bytes, (digest + weight * cut_digest) % 2**64
                weight = weight * mixing.GOLDEN % 2**64
            spans = dict(zip(self._names, map(list, zip(self._starts[first], self._starts[stop]))))
            in_place = {"root": self._root, "strips": spans}
            entries.append({**entry, "bytes": size, "digest": f"{digest:016x}", "in_place": in_place})
            first = stop
        return entries


def _with_contents(value: Any) -> Any:
    """Paths are read once, so that the bytes which are checked are those that get the checksum."""
    if isinstance(value, list | tuple):
        return list(map(_with_contents, value))
    if not isinstance(value, str | os.PathLike):
        return value
    with open(value, "rb") as file:
        return Located.at(file.read(), os.fsdecode(value))


def _bucket_of(location: str) -> list[str]:
    return location.split("/")[:3] if is_url(location) else []


def _row_digest(cell: bytes) -> int:
    return mixing.digest_rows(np.frombuffer(cell, np.uint8), 1, _NO_OFFSETS)
