"""What every field type provides: how a value is checked, stored and read back."""

from __future__ import annotations

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tensoryard.errors import DecodeError, SchemaError
from tensoryard.format import RESERVED_PREFIX, DType, Output, Spans
from tensoryard.image import Canvas, Column
from tensoryard.storage import Buffer


class Strip(NamedTuple):
    """A tensor in every part that has one cell for each record. A field is stored as one or more strips."""

    name: str
    dtype: DType
    shape: tuple[int, ...] | None  # Of a cell. None: cells vary in length, and offsets delimit them.
    derived: bool = False  # Only a help to readers: it is not content, and a part may lack it.

    @property
    def offsets_name(self) -> str:
        return f"{RESERVED_PREFIX}offsets/{self.name}"

    @property
    def cell_bytes(self) -> int | None:
        return None if self.shape is None else math.prod(self.shape) * self.dtype.itemsize


# One strip's cells for many records: a list, a Ragged of uint8, or the rows of a contiguous uint8 matrix.
Cells = Sequence[Buffer] | np.ndarray


def in_context(error: Exception, place: str) -> Exception:
    return type(error)(f"{place}: {error}")


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Put `place` before the message of an error about a value."""
    try:
        yield
    except (SchemaError, DecodeError) as error:
        raise in_context(error, place) from None


class Field(ABC):
    """The type of a table's column. Subclasses are frozen dataclasses, whose options the manifest stores."""

    takes_files: ClassVar[bool] = False  # `to_cells` takes a file, as bytes or a path, and decodes it.
    is_picture: ClassVar[bool] = False  # Values are RGB pictures.
    size_inferred = False  # See `with_inferred_size`.

    @abstractmethod
    def strips(self, name: str) -> list[Strip]:
        """The tensors that hold the field in a part. The first holds the values themselves."""

    @abstractmethod
    def to_cells(self, value: Any) -> Sequence[Buffer]:
        """A value's cell in each strip; SchemaError or DecodeError if it cannot be stored."""

    @abstractmethod
    def from_cells(self, cells: Sequence[memoryview]) -> Any:
        """The value of these cells, sharing no memory with them."""

    @property
    def decoded_shape(self) -> tuple[int | None, ...] | None:
        """A value's shape, with None for a length that varies; None if values are not tensors."""
        return None

    @property
    def decoded_bytes(self) -> int | None:
        """The size of a value's tensor, or None if that varies; 0 if values are not tensors."""
        return 0

    def lazy_column(self, spans: Sequence[Spans], ids: np.ndarray) -> LazyColumn:
        return LazyColumn(self, spans, ids)

    def options(self) -> dict[str, Any]:
        """The constructor's arguments, as JSON values."""
        return dataclasses.asdict(self)  # type: ignore[call-overload]

    def with_options(self, **image_options: Any) -> Field:
        """This field with other options for storing images, if it has such options."""
        return self

    def with_inferred_size(self, size: tuple[int, int] | None) -> Field:
        """This field with the (height, width) that all of its values happen to have, if it can note that."""
        return self

    def accepts(self, other: Field) -> bool:
        """Whether values that `other` has stored may be appended to this field."""
        return self == other

    def can_keep(self, other: Field, cells: Sequence[memoryview]) -> bool:
        """Whether these cells of `other` can be copied into this field as they are."""
        return self == other

    def stored_file(self, cells: Sequence[memoryview]) -> bytes | None:
        """The picture file that these cells hold, if they hold one."""
        return None

    def common_with(self, other: Field) -> Field | None:
        """A field that can read the values of both, for `concat`; None if there is none."""
        return self if self == other else None

    def strips_as(self, common: Field, name: str) -> Sequence[Strip | bytes]:
        """For each strip of a common field, ours that stands for it, or the bytes of all of its cells."""
        return self.strips(name)

    def picture_of(self, value: Any) -> np.ndarray | None:
        """A decoded value as RGB pixels, (H, W, 3), if it can be looked at."""
        return None

    def encoder(self) -> Callable[[Any], Sequence[Buffer]]:
        """`to_cells`, or a quicker equal for a writer to keep."""
        return self.to_cells

    def decoder(self, first: int) -> Callable[[Sequence[memoryview]], Any]:
        """`from_cells` for a whole record's cells, of which this field's start at `first`."""
        ours = slice(first, first + len(self.strips("")))
        return lambda cells: self.from_cells(cells[ours])

    def encode_column(self, values: Any) -> list[Cells]:
        encoded = []
        try:
            for value in values:
                encoded.append(self.to_cells(value))
        except (SchemaError, DecodeError) as error:
            raise in_context(error, f"row {len(encoded)}") from None
        return list(zip(*encoded))


@dataclasses.dataclass
class LazyColumn:
    """One field's values for some records: in memory and checked, but not decoded yet."""

    field: Any
    spans: Sequence[Spans]  # One for each of the field's strips.
    ids: np.ndarray

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: slice) -> LazyColumn:
        return type(self)(self.field, [spans[rows] for spans in self.spans], self.ids[rows])

    def decode(self, output: Output) -> Column:
        return [self.field.from_cells(cells) for cells in zip(*(spans.views() for spans in self.spans))]

    def stored(self, output: Output) -> Column:
        """As `decode`, except that files stay the bytes that they were stored as."""
        return self.decode(output)

    def canvas(self) -> Canvas:
        """The values as images, for transforms to record their changes on."""
        return Canvas(self.decode(Output()), None, self.ids)
