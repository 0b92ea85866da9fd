"""Files of one format as a source: what is the same for every format."""

from __future__ import annotations

import errno
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from tensoryard.errors import CorruptError, Error, MismatchError, SchemaError
from tensoryard.fields import Field, Schema, in_context
from tensoryard.packing.sources._infer import infer_schema, readable
from tensoryard.packing.sources._remarks import doubt
from tensoryard.packing.sources._sink import Sink
from tensoryard.packing.sources._source import Choices, Source, piece_bytes_for, spread
from tensoryard.runtime import for_each
from tensoryard.storage import File

_SHARDS_TO_SAMPLE = 16
_REMOTE_OPENS_AT_ONCE = 16
_MANY_FIELDS = 50


class CutError(CorruptError):
    """The file ends too soon, and what came before is good."""


class ChecksumError(CorruptError):
    """The file is damaged, and what was read of it cannot be trusted."""


@contextmanager
def reading(kind: str, error_type: type[CorruptError] = CorruptError) -> Iterator[None]:
    """Libraries raise a dozen types for a bad file. A failing disk or network is not one of those."""
    try:
        yield
    except Exception as error:
        is_of_the_system = getattr(error, "errno", None) not in (None, errno.EINVAL)
        if is_of_the_system or isinstance(error, Error | MemoryError):
            raise
        raise error_type(f"it is cut, damaged or no {kind} ({' '.join(str(error).split()):.200})") from None


class Shard(ABC):
    """One file's records. It pickles. Any method raises CorruptError or SchemaError for a bad file."""

    count: int | None = None  # Of records, if that is known.

    def __init__(self, file: File) -> None:
        self.file, self.name = file, file.name

    @abstractmethod
    def fields(self, choices: Choices) -> Mapping[str, Field | None]:
        """Their types. That of a field which is not wanted may be None."""

    def check(self, schema: Schema, all_fields: bool) -> None:  # noqa: B027
        """Raise if the file as a whole does not fit."""

    @abstractmethod
    def spans(self, schema: Schema, piece_bytes: int) -> Iterable[Any]:
        """The file cut into pieces of about that size, counted in any unit that `read` understands."""

    @abstractmethod
    def read(self, span: Any, sink: Sink, all_fields: bool) -> None:
        """Put records with just the fields of `sink.schema`. With `all_fields`, having more is an error."""

    def metadata(self) -> dict[str, Any]:
        return {}

    def reads_columns(self, schema: Schema) -> bool:
        """As for a Source."""
        return False


class Piece(NamedTuple):
    shard: str
    span: Any  # None: the file is bad, and this piece reports that.


class ShardSource(Source):
    def __init__(
        self,
        open_shard: Callable[[File], Shard],
        files: Sequence[File],
        choices: Choices,
        all_files: Sequence[File] = (),
    ) -> None:
        """`all_files` is for shards that each read more than their one of `files`."""
        self.files, self.choices = all_files or files, choices
        if choices.is_preview and len(files) > _SHARDS_TO_SAMPLE:
            files, self.is_partial = [files[n] for n in spread(len(files), _SHARDS_TO_SAMPLE)], True
        at_once = _REMOTE_OPENS_AT_ONCE if files[0].storage.is_remote else 1
        opened = for_each(partial(_opened, open_shard), files, at_once)
        self._refused = {file.name: one for file, one in zip(files, opened) if isinstance(one, Exception)}
        shards = [one for one in opened if isinstance(one, Shard)]
        if not shards:
            raise next(iter(self._refused.values()))
        self._shards = {shard.name: shard for shard in shards}
        counts = [shard.count for shard in shards if shard.count is not None]
        self.inputs = sum(counts) + len(self._refused) if len(counts) == len(shards) else None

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
        shards = [shard for shard in self._shards.values() if shard.count != 0] or [*self._shards.values()]
        sample = [shards[number] for number in spread(len(shards), _SHARDS_TO_SAMPLE)]
        schema = infer_schema(filter(None, readable(partial(_fields_of, s, self.choices) for s in sample)))
        is_whole = not self.is_partial and not self.choices.wanted
        if is_whole and len(schema) >= _MANY_FIELDS and (self.inputs or len(schema)) < len(schema):
            doubt(
                f"{sample[0].name} gives {self.inputs} records of {len(schema)} fields; if each field is a "
                "sample, pass an iterable of the samples, and else choose fields with fields="
            )
        return schema

    def describe(self) -> dict[str, Any]:
        return {"files": [file.name for file in self.files]}

    def pieces(self, schema: Schema) -> Iterator[Piece]:
        refused = [*self._refused, *(name for name in self._shards if self._misfit(name, schema))]
        yield from (Piece(name, None) for name in refused)  # First, so that packing fails early.
        piece_bytes = piece_bytes_for(sum(file.size for file in self.files), self.reads_columns(schema))
        for name, shard in self._shards.items():
            if not self._misfit(name, schema):
                yield from (Piece(name, span) for span in shard.spans(schema, piece_bytes))

    def reads_columns(self, schema: Schema) -> bool:
        is_rewritten = self.choices.has_map or self.choices.has_classes
        return not is_rewritten and next(iter(self._shards.values())).reads_columns(schema)

    def _misfit(self, name: str, schema: Schema) -> Exception | None:
        try:
            self._shards[name].check(schema, self.all_fields)
        except SchemaError as error:
            return error
        return None

    def read(self, piece: Piece, sink: Sink) -> None:
        if error := self._refused.get(piece.shard) or self._misfit(piece.shard, sink.schema):
            return sink.reject(piece.shard, error)
        assert piece.span is not None
        try:
            self._shards[piece.shard].read(piece.span, sink, self.all_fields)
        except ChecksumError as error:
            sink.discard()
            sink.reject(piece.shard, CorruptError(error))
        except (CorruptError, SchemaError) as error:
            sink.reject(piece.shard, CorruptError(error) if isinstance(error, CutError) else error)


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


def _fields_of(shard: Shard, choices: Choices) -> Mapping[str, Any]:
    try:
        return shard.fields(choices)
    except (CorruptError, SchemaError) as error:
        raise error if str(error).startswith(shard.name) else in_context(error, shard.name) from None


def check_fields(present: Iterable[str], schema: Collection[str], all_fields: bool) -> None:
    present = list(present)
    if missing := [name for name in schema if name not in present]:
        raise SchemaError(f"field {missing[0]!r} is missing; its fields are {present}")
    if all_fields and (extra := [name for name in present if name not in schema]):
        raise SchemaError(f"field {extra[0]!r} is here and not in most others; choose fields with fields=")
