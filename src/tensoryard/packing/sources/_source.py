"""What every source of records offers, and the ways to cut inputs into pieces."""

from __future__ import annotations

import dataclasses
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import xxhash

from tensoryard.errors import SchemaError
from tensoryard.fields import Schema, renamed
from tensoryard.format import PART_BYTES
from tensoryard.packing.sources._left_out import Unused
from tensoryard.packing.sources._sink import Sink
from tensoryard.storage import File, Location

# Enough pieces to keep workers busy, unless that would make them tiny.
WANTED_PIECES = 32
FEWEST_IN_A_PIECE = 16
PIECE_BYTES = PART_BYTES * 15 // 16  # The rest of the part is for offsets, labels and seek indexes.
BATCH_BYTES = 4 << 20
_SMALLEST_PIECE_BYTES = 4 << 20

Workers = Literal["processes", "threads", "caller"]


@dataclass(frozen=True)
class Choices:
    """What the user asked for, as far as it changes how a source is read."""

    fields: Sequence[str] | None = None
    wanted: Sequence[str] | None = None  # The fields that `fields` or else the schema names.
    classes: str | Sequence[str] | None = None  # "sorted", "numeric", or the names.
    keeps_names: bool = False  # The schema makes the label Text.
    encoding: str | None = None
    has_map: bool = False
    skips: bool = False
    most_inputs: int | None = None  # A source that is slow to list may stop at about so many.
    in_place: bool = False  # Files that lie inside others are to be given as `Located` bytes.
    is_whole_folder: bool = False  # The files are all those of a folder, so what is absent is missing.

    @property
    def infers_classes(self) -> bool:
        """Whether the source's own numbering of its classes would be stored, unconfirmed."""
        return self.classes is None and not self.keeps_names and "label" in (self.wanted or ["label"])


NO_CHOICES = Choices()


@dataclass(frozen=True)
class About:
    """What is known of a source once it is open."""

    format: str
    inputs: int | None = None  # How many, if that is known.
    files: Sequence[File] = ()  # What it reads, if it reads files.
    metadata: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # For the table.
    folder: str = ""  # Where the files that it names are, if that may be another bucket than that of `files`.
    details: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # How it was understood, to show.
    unused: Sequence[Unused] = ()
    is_partial: bool = False  # It stopped at `Choices.most_inputs`.
    is_typed: bool = False  # Its fields were declared by somebody, and are not inferred from values.
    has_ids: bool = False  # It also gives the hidden field of sample ids, to a sink that has it.
    # The user's code that makes its records, in words. Such records are whatever that code returns, whichever
    # fields the sink has, and no fingerprint shows that the code has changed.
    user_code: str = ""
    is_one_shot: bool = False  # `pieces` uses it up.
    is_fork_safe: bool = True  # Whatever it reads beside `files` can be read in a forked child.
    can_resume: bool = True

    @property
    def may_fork(self) -> bool:
        return self.is_fork_safe and all(file.storage.is_fork_safe for file in self.files[:1])


class Source(ABC):
    """Inputs, cut into pieces that workers pack on their own. Nothing changes a source once it is open.

    The cut depends on the source alone, so that the table does not depend on the workers. Workers get the
    source by a fork or pickled, and pieces pickled.
    """

    about: About

    @abstractmethod
    def infer_schema(self) -> Schema: ...

    @abstractmethod
    def pieces(self, schema: Schema) -> Iterable[Any]: ...

    @abstractmethod
    def read(self, piece: Any, sink: Sink) -> None:
        """Put the piece's inputs into the sink, as records with just the fields of `sink.schema`."""

    def first_pieces(self, schema: Schema) -> Iterable[Any]:
        """Pieces with the first inputs, for a look that does not use the source up."""
        return self.pieces(schema)

    def fingerprint(self) -> Any:
        """A few JSON values that change when the inputs do, as far as that is cheap to know."""
        return fingerprint_of(self.about.files)

    def workers(self, schema: Schema) -> Workers:
        """Where `read` runs. Threads do if it needs no Python for each record."""
        return "processes"


class Wrapped(Source):
    """Another source, but for `changes` to its description and for what a subclass overrides."""

    def __init__(self, inner: Source, **changes: Any) -> None:
        self.inner, self.about = inner, dataclasses.replace(inner.about, **changes)

    def infer_schema(self) -> Schema:
        return self.inner.infer_schema()

    def pieces(self, schema: Schema) -> Iterable[Any]:
        return self.inner.pieces(schema)

    def read(self, piece: Any, sink: Sink) -> None:
        self.inner.read(piece, sink)

    def first_pieces(self, schema: Schema) -> Iterable[Any]:
        return self.inner.first_pieces(schema)

    def fingerprint(self) -> Any:
        return self.inner.fingerprint()

    def workers(self, schema: Schema) -> Workers:
        return self.inner.workers(schema)


class Described(ABC):
    """A path and the options that say how to read it, as users give them. Subclasses are dataclasses."""

    path: Location

    @property
    def location(self) -> str:
        return os.path.expanduser(os.fsdecode(self.path))

    @abstractmethod
    def open(self, choices: Choices) -> Source: ...


def check_wanted(present: Iterable[str], wanted: Sequence[str]) -> None:
    names = dict.fromkeys(present)
    if missing := [name for name in wanted if name not in names]:
        raise SchemaError(f"the source has no field {missing[0]!r}; its fields are {list(names)}")


def chosen(schema: Schema, wanted: Sequence[str] | None) -> Schema:
    """The wanted fields of a source's schema, in the order in which they are wanted."""
    check_wanted(schema, wanted or ())
    return renamed(schema, {name: name for name in wanted or schema})


def fingerprint_of(files: Iterable[File]) -> dict[str, Any]:
    digest, count, size = xxhash.xxh3_128(), 0, 0
    for file in files:
        digest.update(ascii((file.name, file.size, file.version)).encode())
        count, size = count + 1, size + file.size
    return {"files": count, "bytes": size, "digest": digest.hexdigest()}


def spread(count: int, most: int) -> list[int]:
    """Up to `most` numbers below `count`, evenly apart."""
    return np.linspace(0, count - 1, min(count, most)).astype(np.int64).tolist()


def piece_bytes_for(total: int, in_columns: bool = False) -> int:
    """Columns are so quickly packed that syncing many small parts would take most of the time."""
    smallest = _SMALLEST_PIECE_BYTES * (8 if in_columns else 1)
    return min(max(total // WANTED_PIECES, smallest), PIECE_BYTES)


def ranges_by_size(sizes: Sequence[int]) -> Iterator[range]:
    """Cut inputs of known sizes into pieces that each fill about one part at most."""
    wanted, start, filled = sum(sizes) // WANTED_PIECES, 0, 0
    for number, size in enumerate(sizes):
        enough = filled >= wanted and number - start >= FEWEST_IN_A_PIECE
        if number > start and (enough or filled + size > PIECE_BYTES):
            yield range(start, number)
            start, filled = number, 0
        filled += size
    if start < len(sizes):
        yield range(start, len(sizes))


def ranges_by_count(count: int) -> Iterator[range]:
    """Cut inputs of unknown sizes into pieces, at most about a thousand."""
    length = min(max(count // WANTED_PIECES, FEWEST_IN_A_PIECE), 4096)
    return _ranges(count, max(length, count // 1024))


def even_spans(count: int, size: int, piece_bytes: int) -> Iterator[range]:
    """Cut `count` records that take `size` bytes in all."""
    return _ranges(count, max(1, piece_bytes * count // max(size, 1)))


def _ranges(count: int, length: int) -> Iterator[range]:
    return (range(start, min(start + length, count)) for start in range(0, count, length))
