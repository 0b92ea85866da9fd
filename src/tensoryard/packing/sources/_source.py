"""What every source of records offers, and the ways to cut inputs into pieces."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from tensoryard.errors import SchemaError
from tensoryard.fields import Schema
from tensoryard.format import PART_BYTES
from tensoryard.packing.sources._remarks import LeftOut
from tensoryard.packing.sources._sink import Sink
from tensoryard.storage import File, Location

# Enough pieces to keep workers busy, unless that would make them tiny.
WANTED_PIECES = 32
FEWEST_IN_A_PIECE = 16
PIECE_BYTES = PART_BYTES * 15 // 16  # The rest of the part is for offsets, labels and seek indexes.
BATCH_BYTES = 4 << 20
PREVIEW_INPUTS = 20_000  # Files or rows that a preview looks at.
_SMALLEST_PIECE_BYTES = 4 << 20


@dataclass(frozen=True)
class Choices:
    """What the user asked for, as far as it changes how a source is read."""

    fields: Sequence[str] | None = None
    wanted: Sequence[str] | None = None  # The fields that `fields` or else the schema names.
    has_classes: bool = False  # The labels' numbers do not depend on the source.
    has_map: bool = False
    skips: bool = False
    is_preview: bool = False
    is_whole_folder: bool = False  # The path names a folder, and no glob has chosen among its files.
    is_cut: bool = False  # A preview has only a glob's first files, so whole classes may be missing.

    @property
    def doubts_labels(self) -> bool:
        return not self.has_classes and not self.is_cut and "label" in (self.wanted or ["label"])


NO_CHOICES = Choices()


class Source(ABC):
    """Inputs, cut into pieces that workers pack on their own.

    The cut depends on the source alone, so that the table does not depend on the workers. Workers get the
    source by a fork or pickled, and pieces pickled.
    """

    format = ""  # For a preview.
    is_partial = False  # For a preview, only some inputs were looked at.
    choices = NO_CHOICES
    needs_schema = True  # Whether `read` makes its values for the sink's schema, and for no other fields.
    files: Sequence[File] = ()  # What it reads, if it reads files.
    inputs: int | None = None  # How many, if that is known.
    all_fields = False  # Whether the schema was inferred, so that leaving a field out would be a loss.
    has_ids = False  # Whether it also gives the hidden field of sample ids, to a sink that has it.

    can_resume = True
    seed: int | None = None  # Of its random numbers, if it draws any. A resumed pack sets the first run's.
    has_exact_fingerprint = True  # If not, a resume reads a few inputs again and compares them.
    is_one_shot = False  # Whether `pieces` uses the source up.

    @abstractmethod
    def infer_schema(self) -> Schema: ...

    @abstractmethod
    def pieces(self, schema: Schema) -> Iterable[Any]: ...

    @abstractmethod
    def read(self, piece: Any, sink: Sink) -> None: ...

    def chosen_schema(self) -> Schema:
        """The inferred types of the fields that the user wants."""
        schema = self.infer_schema()
        wanted = self.choices.wanted or list(schema)
        if missing := [name for name in wanted if name not in schema]:
            before = ", before map" if self.choices.has_map else ""
            raise SchemaError(
                f"the source has no field {missing[0]!r}; its fields{before} are {list(schema)}"
            )
        for name in schema if self.choices.fields and self.choices.is_preview else ():
            if name not in wanted:
                self.left_out.add(f"column {name!r}", "it is not in fields")
        return {name: schema[name] for name in wanted}

    def first_pieces(self, schema: Schema) -> Iterable[Any]:
        """Pieces with the first inputs, for a look that does not use the source up."""
        return self.pieces(schema)

    def fingerprint(self) -> Any:
        """A few JSON values that change when the inputs do, as far as that is cheap to know."""
        return fingerprint_of(self.files)

    def metadata(self) -> dict[str, Any]:
        return {}

    def describe(self) -> dict[str, Any]:
        """What else a preview should tell of how the source was understood."""
        return {}

    @cached_property
    def left_out(self) -> LeftOut:
        return LeftOut()

    @property
    def is_fork_safe(self) -> bool:
        """Whether a forked child can read it."""
        return all(file.storage.is_fork_safe for file in self.files[:1])

    def needs_this_process(self, schema: Schema | None) -> bool:
        """Whether `infer_schema` (for None) or `read` must not run in a worker."""
        return schema is None

    def reads_columns(self, schema: Schema) -> bool:
        """Whether `read` needs no Python for each record. Its workers can then be threads."""
        return False


class Described(ABC):
    """A path and the options that say how to read it, as users give them. Subclasses are dataclasses."""

    path: Location

    @property
    def location(self) -> str:
        return os.path.expanduser(os.fsdecode(self.path))

    @abstractmethod
    def open(self, choices: Choices) -> Source: ...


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
