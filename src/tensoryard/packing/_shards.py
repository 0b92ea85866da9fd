"""Files of one format as a source: what is the same for every format."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from tensoryard.errors import CorruptError, MismatchError, SchemaError
from tensoryard.packing._files import File, identity_of
from tensoryard.packing._infer import infer_schema, readable, spread
from tensoryard.packing._source import PIECE_BYTES, WANTED_PIECES, Sink, Source
from tensoryard.table._fields import in_context
from tensoryard.table._schema import Schema

_SHARDS_TO_SAMPLE = 16
_REMOTE_OPENS_AT_ONCE = 16
_SMALLEST_PIECE_BYTES = 1 << 20


class Shard(ABC):
    """One file's records. It pickles. Any method raises CorruptError or SchemaError for a bad file."""

    count: int | None = None  # Of records, if that is known.

    def __init__(self, file: File) -> None:
        self.file, self.name = file, file.name

    @abstractmethod
    def fields(self) -> Schema: ...

    @abstractmethod
    def spans(self, piece_bytes: int) -> Iterable[range]:
        """The file cut into pieces of about that size, counted in any unit that `read` understands."""

    @abstractmethod
    def read(self, span: range, sink: Sink, all_fields: bool) -> None:
        """With `all_fields`, a field that the sink's schema lacks is an error; without, it is left out."""

    def metadata(self) -> dict[str, Any]:
        return {}


class Piece(NamedTuple):
    shard: str
    span: range | None  # None: the file is bad, and this piece reports that.


class ShardSource(Source):
    def __init__(self, files: Sequence[File], open_shard: Callable[[File], Shard]) -> None:
        self._files, self._inferred = files, False
        self.is_remote = any(file.is_remote for file in files)
        with ThreadPoolExecutor(_REMOTE_OPENS_AT_ONCE) as pool:
            opened = list((pool.map if self.is_remote else map)(partial(_opened, open_shard), files))
        self._refused = {file.name: one for file, one in zip(files, opened) if isinstance(one, Exception)}
        self._use([one for one in opened if isinstance(one, Shard)])

    def _use(self, shards: Sequence[Shard]) -> None:
        if not shards:
            raise next(iter(self._refused.values()))
        self._shards = {shard.name: shard for shard in shards}
        counts = [shard.count for shard in shards if shard.count is not None]
        self.inputs = sum(counts) + len(self._refused) if len(counts) == len(shards) else None

    def identity(self) -> Any:
        return identity_of(self._files)

    def metadata(self) -> dict[str, Any]:
        first, *others = self._shards.values()
        for other in others:
            if other.metadata() != first.metadata():
                raise MismatchError(
                    f"{first.name} and {other.name} name different classes, so labels would be mixed up; "
                    "pack them apart"
                )
        return first.metadata()

    def infer_schema(self) -> Schema:
        self._inferred = True
        shards = [shard for shard in self._shards.values() if shard.count != 0] or [*self._shards.values()]
        sample = [shards[number] for number in spread(len(shards), _SHARDS_TO_SAMPLE)]
        return infer_schema(filter(None, readable(partial(_fields_of, shard) for shard in sample)))

    def pieces(self, schema: Schema) -> Iterator[Piece]:
        yield from (Piece(name, None) for name in self._refused)  # First, so that packing fails early.
        total = sum(file.size for file in self._files)
        piece_bytes = min(max(total // WANTED_PIECES, _SMALLEST_PIECE_BYTES), PIECE_BYTES)
        for name, shard in self._shards.items():
            yield from (Piece(name, span) for span in shard.spans(piece_bytes))

    def read(self, piece: Piece, sink: Sink) -> None:
        if piece.span is None:
            return sink.reject(piece.shard, self._refused[piece.shard])
        try:
            self._shards[piece.shard].read(piece.span, sink, all_fields=self._inferred)
        except (CorruptError, SchemaError) as error:
            sink.reject(piece.shard, error)


def _opened(open_shard: Callable[[File], Shard], file: File) -> Shard | Exception:
    try:
        if file.size == 0:
            file.storage.size(file.name)  # Raises if it is missing.
            raise CorruptError("the file is empty")
        return open_shard(file)
    except FileNotFoundError:
        return FileNotFoundError(f"{file.name}: there is no such file in {os.path.dirname(file.where)}")
    except (CorruptError, SchemaError) as error:
        return in_context(error, file.name)


def _fields_of(shard: Shard) -> Schema:
    try:
        return shard.fields()
    except (CorruptError, SchemaError) as error:
        raise in_context(error, shard.name) from None


def check_fields(present: Iterable[str], schema: Schema, all_fields: bool) -> None:
    present = list(present)
    if missing := [name for name in schema if name not in present]:
        raise SchemaError(f"field {missing[0]!r} is missing; its fields are {present}")
    if all_fields and (extra := [name for name in present if name not in schema]):
        raise SchemaError(f"field {extra[0]!r} is here and not in most others; choose fields with schema=")


def even_spans(count: int, size: int, piece_bytes: int) -> Iterator[range]:
    """Cut `count` records that take `size` bytes in all."""
    length = max(1, piece_bytes * count // max(size, 1))
    return (range(start, min(start + length, count)) for start in range(0, count, length))
