"""Files of one format as a source: what is the same for every format."""

from __future__ import annotations

import errno
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from tensoryard.errors import CorruptError, Error, MismatchError, SchemaError
from tensoryard.fields import Field, Optional, Schema, in_context
from tensoryard.packing.sources._infer import infer_schema, readable
from tensoryard.packing.sources._sink import Sink
from tensoryard.packing.sources._source import (
    About,
    Choices,
    Source,
    Workers,
    check_wanted,
    piece_bytes_for,
    spread,
)
from tensoryard.packing.sources._values import check_fields
from tensoryard.runtime import for_each
from tensoryard.storage import File

SHARDS_TO_SAMPLE = 16
_REMOTE_OPENS_AT_ONCE = 16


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
    columns: Collection[str] | None = None  # Their names, unless each record has keys of its own.

    def __init__(self, file: File) -> None:
        self.file, self.name = file, file.name

    @abstractmethod
    def fields(self, choices: Choices) -> Mapping[str, Field | None]:
        """Their types. That of a field which is not wanted may be None."""

    def check(self, schema: Schema) -> None:
        """Raise if the file as a whole does not fit."""
        if self.columns is not None:
            check_fields(self.columns, schema)

    @abstractmethod
    def spans(self, schema: Schema, piece_bytes: int) -> Iterable[Any]:
        """The file cut into pieces of about that size, counted in any unit that `read` understands."""

    @abstractmethod
    def read(self, span: Any, sink: Sink) -> None:
        """Put records with just those fields of `sink.schema` that the file has."""

    def merged(self, fields: Sequence[Mapping[str, Field | None]]) -> Schema:
        """One schema from the `fields` of some files like this one."""
        return infer_schema(fields, keys_may_lack=self.columns is None)

    def metadata(self) -> dict[str, Any]:
        return {}

    def reads_columns(self, schema: Schema) -> bool:
        """Whether `read` needs no Python for each record."""
        return False


class Piece(NamedTuple):
    shard: str
    span: Any  # None: the file is bad, and this piece reports that.


class ShardSource(Source):
    def __init__(
        self,
        format: str,
        open_shard: Callable[[File], Shard],
        files: Sequence[File],
        choices: Choices,
        all_files: Sequence[File] = (),
    ) -> None:
        """`all_files` is for shards that each read more than their one of `files`."""
        self._choices = choices
        at_once = _REMOTE_OPENS_AT_ONCE if files[0].storage.is_remote else 1
        opened = for_each(partial(_opened, open_shard), files, at_once)
        self._refused = {file.name: one for file, one in zip(files, opened) if isinstance(one, Exception)}
        shards = [one for one in opened if isinstance(one, Shard)]
        if not shards:
            raise next(iter(self._refused.values()))
        self._shards = {shard.name: shard for shard in shards}
        self._usual_columns = Counter(frozenset(s.columns or ()) for s in self._sample()).most_common(1)[0][0]
        counts = [shard.count for shard in shards if shard.count is not None]
        self.about = About(
            format,
            inputs=sum(counts) + len(self._refused) if len(counts) == len(shards) else None,
            files=all_files or files,
            metadata=_common_metadata(shards),
            details={"files": [file.name for file in all_files or files]},
        )

    def _sample(self) -> list[Shard]:
        shards = [shard for shard in self._shards.values() if shard.count != 0] or [*self._shards.values()]
        return [shards[number] for number in spread(len(shards), SHARDS_TO_SAMPLE)]

    def infer_schema(self) -> Schema:
        sample = self._sample()
        fields = readable(partial(_fields_of, shard, self._choices) for shard in sample)
        return sample[0].merged([one for one in fields if isinstance(one, Mapping) and one])

    def pieces(self, schema: Schema) -> Iterator[Piece]:
        optional = [name for name in self._choices.wanted or () if isinstance(schema.get(name), Optional)]
        if self._usual_columns and optional:  # A misspelt one would be all None.
            check_wanted(chain(*(shard.columns or () for shard in self._shards.values())), optional)
        refused = [*self._refused, *(name for name in self._shards if self._misfit(name, schema))]
        yield from (Piece(name, None) for name in refused)  # First, so that packing fails early.
        size = sum(file.size for file in self.about.files)
        piece_bytes = piece_bytes_for(size, self.workers(schema) == "threads")
        for name, shard in self._shards.items():
            if not self._misfit(name, schema):
                yield from (Piece(name, span) for span in shard.spans(schema, piece_bytes))

    def workers(self, schema: Schema) -> Workers:
        is_rewritten = self._choices.has_map or self._choices.classes or self._choices.keeps_names
        reads_columns = not is_rewritten and next(iter(self._shards.values())).reads_columns(schema)
        return "threads" if reads_columns else "processes"

    def _misfit(self, name: str, schema: Schema) -> Exception | None:
        shard = self._shards[name]
        takes_any_columns = self._choices.has_map and not self._choices.wanted
        try:
            shard.check({} if takes_any_columns else schema)
        except SchemaError as error:
            return error
        extra = [name for name in shard.columns or () if name not in self._usual_columns]
        if extra and not (self._choices.wanted or takes_any_columns or set(extra) <= set(schema)):
            return SchemaError(
                f"field {extra[0]!r} is here and not in most other files; leave it out with fields=, or make "
                "it a ty.Optional(...) in schema="
            )
        return None

    def read(self, piece: Piece, sink: Sink) -> None:
        if error := self._refused.get(piece.shard) or self._misfit(piece.shard, sink.schema):
            return sink.reject(piece.shard, error)
        assert piece.span is not None
        try:
            self._shards[piece.shard].read(piece.span, sink)
        except ChecksumError as error:
            sink.discard()
            sink.reject(piece.shard, CorruptError(error))
        except (CorruptError, SchemaError) as error:
            sink.reject(piece.shard, CorruptError(error) if isinstance(error, CutError) else error)


def columns_to_read(columns: Collection[str], sink: Sink) -> list[str]:
    """Those of a file's columns that the sink takes."""
    if sink.reading.as_is and sink.reading.all_fields:
        return list(columns)
    return [name for name in sink.schema if name in columns]


def _common_metadata(shards: Sequence[Shard]) -> dict[str, Any]:
    first, *others = shards
    for other in others:
        if other.metadata() != first.metadata():
            raise MismatchError(
                f"{first.name} and {other.name} name different classes, so labels would be mixed up; pack "
                "them apart"
            )
    return first.metadata()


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
