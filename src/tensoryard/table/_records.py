"""Where the cells of a table's records are: the interface of stored records and of views."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensoryard._native import mixing
from tensoryard.errors import CorruptError, DecodeError
from tensoryard.fields import Schema, Strip
from tensoryard.format import Blocks, Spans
from tensoryard.table._locations import Locations

if TYPE_CHECKING:
    from tensoryard.table._stored import Stored


class Summary(NamedTuple):
    """What records hold, however they are cut into parts and wherever those are."""

    records: int
    content_bytes: int
    digest: int

    def followed_by(self, other: Summary) -> Summary:
        digest = self.digest + pow(mixing.GOLDEN, self.records, 2**64) * other.digest
        return Summary(self.records + other.records, self.content_bytes + other.content_bytes, digest % 2**64)


class Records(ABC):
    """`Stored` finds cells in parts, and views rearrange those. Ids passed here have been checked."""

    strips: list[Strip]
    depth = 0  # How many views lie between these records and the stored ones.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def find(self, strips: Sequence[Strip], ids: np.ndarray, blocks: Blocks | None = None) -> list[Spans]:
        """The cells of each strip, checked and in memory. What `blocks` holds is not read again."""

    @abstractmethod
    def hold(self, strips: Sequence[Strip], ranges: np.ndarray, blocks: Blocks) -> None:
        """Read ranges of records ahead into `blocks`."""

    @abstractmethod
    def locations(self, strip: Strip, ids: np.ndarray, blocks: Blocks | None, ahead: bool) -> Locations:
        """Where cells lie, which only reads their offsets. With `ahead`, those are kept in `blocks`."""

    @abstractmethod
    def bytes_before(self, strip: Strip, ids: np.ndarray) -> np.ndarray:
        """The size of all of a strip's cells before each of `ids`, which may include the length."""

    def cell_sizes(self, strip: Strip, first: int, stop: int) -> np.ndarray:
        sizes = np.diff(self.bytes_before(strip, np.arange(first, stop + 1)))
        if len(sizes) and sizes.min() < 0:
            raise CorruptError(
                f"the offsets of {strip.name!r} run backwards at record {first + sizes.argmin()}"
            )
        return sizes

    def read(self, record_id: int) -> list[memoryview]:
        """One record's cells, in the order of `strips`."""
        return [
            memoryview(bytes(spans.views()[0])) for spans in self.find(self.strips, np.array([record_id]))
        ]

    @abstractmethod
    def summary(self) -> Summary: ...

    @abstractmethod
    def sources(self) -> list[Stored]: ...

    @property
    def least_run(self) -> int:
        """How many neighbours must be read together, or much is read in vain."""
        return 1

    @property
    @abstractmethod
    def kind(self) -> Hashable:
        """Records of one class and one kind can be merged."""

    @classmethod
    @abstractmethod
    def merged(cls, pieces: Sequence[Any]) -> Records:
        """The pieces one after the other, as one object that is as quick to read as one of them."""


class RecordDecoder:
    """Turns the cells of one record into its values."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        firsts = accumulate((len(field.strips(name)) for name, field in schema.items()), initial=0)
        self._decoders = [
            (name, field.decoder(first)) for (name, field), first in zip(schema.items(), firsts)
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordDecoder, (self._schema,)

    def decode(self, cells: list[memoryview], record_id: int) -> dict[str, Any]:
        record = {}
        for name, decode in self._decoders:
            try:
                record[name] = decode(cells)
            except DecodeError as error:
                raise DecodeError(f"record {record_id}, field {name!r}: {error}") from None
        return record
