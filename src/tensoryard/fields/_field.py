"""What every field type provides: how a value is checked, stored and read back."""

from __future__ import annotations

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from tensoryard.errors import DecodeError, SchemaError
from tensoryard.fields._arrow import arrow_lists
from tensoryard.format import RESERVED_PREFIX, DType, Output, Spans, address_of
from tensoryard.image import Canvas, Column
from tensoryard.storage import Buffer

_CHARACTERS_SHOWN = 60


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


def about_value(error: Exception, value: Any, place: str) -> Exception:
    """The error of a value that a field refused. Whatever it said of None, the remedy is one."""
    if value is None:
        error = SchemaError("the value is None; if that is meant, wrap its field in ty.Optional(...)")
    return in_context(error, place)


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Put `place` before the message of an error about a value."""
    try:
        yield
    except (SchemaError, DecodeError) as error:
        raise in_context(error, place) from None


class Outline(Protocol):
    """What can be known of some records without reading their values. Strips go by their number."""

    def __len__(self) -> int: ...

    def cell_sizes(self, strip: int) -> np.ndarray:
        """The bytes of each record's cell."""

    def rows(self, strip: int) -> np.ndarray:
        """The cells of a strip of one shape, as an array of (records, *shape)."""


class Field(ABC):
    """The type of a table's column. Subclasses are frozen dataclasses, whose options the manifest stores.

    Only the first three methods must be written.
    """

    @abstractmethod
    def strips(self, name: str) -> list[Strip]:
        """The tensors that hold the field in a part. The first holds the values themselves."""

    @abstractmethod
    def to_cells(self, value: Any) -> Sequence[Buffer]:
        """A value's cell in each strip; SchemaError or DecodeError if it cannot be stored."""

    @abstractmethod
    def from_cells(self, cells: Sequence[memoryview]) -> Any:
        """The value of these cells, sharing no memory with them."""

    # What the values are.

    @property
    def decoded_shape(self) -> tuple[int | None, ...] | None:
        """A value's shape, with None for a length that varies; None if values are not tensors."""
        return None

    @property
    def decoded_dtype(self) -> DType | None:
        """None if values are not tensors, or not all of one dtype."""
        return None

    @property
    def decoded_bytes(self) -> int | None:
        """The size of a value's tensor, or None if that varies; 0 if values are not tensors."""
        shape, dtype = self.decoded_shape, self.decoded_dtype
        if shape is None:
            return 0
        return None if dtype is None or None in shape else math.prod(shape) * dtype.itemsize  # type: ignore[arg-type]

    @property
    def holds_gil(self) -> bool:
        """Whether decoding is slow and keeps taking the GIL, so that loaders should use processes."""
        return False

    @property
    def per_frame(self) -> Field:
        """The field of one frame, which is what image steps see. A field without frames is its own."""
        return self

    @property
    def needs_clip(self) -> bool:
        """Whether `T.Clip` must choose frames before any image step."""
        return self.per_frame is not self

    @property
    def leaf(self) -> Field:
        """The field inside any `Optional` and `ListOf`."""
        return self

    def with_leaf(self, leaf: Field) -> Field:
        """Another field inside the same `Optional` and `ListOf`."""
        return leaf

    def lengths(self, outline: Outline) -> np.ndarray | None:
        """Each value's length, which batches can be bucketed by; None if values have none."""
        return None

    def sizes(self, outline: Outline) -> np.ndarray | None:
        """Each value's (height, width); None if values have none."""
        return None

    def value_bytes(self, outline: Outline) -> np.ndarray:
        """About the memory that each value takes in its Arrow form."""
        return outline.cell_sizes(0)

    # Showing and exporting them.

    def describe(self, value: Any) -> Any:
        """A decoded value in a few words, or as a number."""
        return shortened(value if isinstance(value, str) else repr(value))

    def picture_of(self, value: Any) -> np.ndarray | None:
        """A decoded value as RGB pixels, (H, W, 3), if it can be looked at."""
        return None

    def to_arrow(self, column: LazyColumn) -> Any:
        """The column as a pyarrow array, whose type depends on the field alone."""
        shape, dtype = self.decoded_shape, self.decoded_dtype
        if shape is None or dtype is None:
            raise SchemaError(f"{self} has no Arrow form")
        return arrow_lists(column.decode(Output()), shape, dtype)

    # How fields of two tables fit together.

    def options(self) -> dict[str, Any]:
        """The constructor's arguments, as JSON values."""
        return dataclasses.asdict(self)  # type: ignore[call-overload]

    def with_options(self, **options: Any) -> Field:
        """This field with those of a pack's options for storing media that are meant for its kind."""
        return self

    def accepts(self, other: Field) -> bool:
        """Whether values that `other` has stored may be appended to this field."""
        return self == other

    def can_keep(self, other: Field, cells: Sequence[memoryview]) -> bool:
        """Whether these cells of `other` can be copied into this field as they are."""
        return self == other

    def stored_file(self, cells: Sequence[memoryview]) -> Any:
        """The value as the bytes of the file that it was given as; None if the cells hold no file."""
        return None

    def verbatim_parts(self, value: Any) -> Sequence[Any]:
        """What the first cell holds of a value byte for byte, in order. `copy=False` leaves it in place."""
        return [value]

    def common_with(self, other: Field) -> Field | None:
        """A field that can read the values of both, for `concat`; None if there is none."""
        return self if self == other else None

    def strips_as(self, common: Field, name: str) -> Sequence[Strip | bytes]:
        """For each strip of a common field, ours that stands for it, or the bytes of all of its cells."""
        return self.strips(name)

    # Quicker ways for many values.

    @property
    def ranged_strips(self) -> tuple[int, ...]:
        """The numbers of strips that a lazy column may get unread, for `read_pieces`."""
        return ()

    def lazy_column(self, spans: Sequence[Spans], ids: np.ndarray) -> LazyColumn:
        return LazyColumn(self, spans, ids)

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
            raise about_value(error, value, f"row {len(encoded)}") from None
        return list(zip(*encoded))


class FileField(Field):
    """A field whose values can be given as files: `to_cells` takes their bytes or their path.

    Sources hand such a field files, and decoding its values is worth many threads.
    """

    endings: ClassVar[frozenset[str]] = frozenset()  # Of the files for which sources infer this field.
    feature: ClassVar[str | None] = None  # The `_type` of Hugging Face's feature that it stands for.
    encodings: ClassVar[tuple[str, ...]] = ()  # The values of its option `encode`, if it has one.

    def with_options(self, **options: Any) -> Field:
        if options.get("encode") not in self.encodings:
            options.pop("encode", None)
        own = {option.name for option in dataclasses.fields(self)}  # type: ignore[arg-type]
        return dataclasses.replace(self, **{name: options[name] for name in own & options.keys()})  # type: ignore[type-var]

    @classmethod
    def of_feature(cls, described: Mapping[str, Any]) -> Field:
        """The field that gives what Hugging Face's feature of this description does."""
        return cls()

    @classmethod
    def recognises(cls, data: bytes) -> bool:
        """Whether a file's content says that it is of this field's kind."""
        return False


def shortened(text: str) -> str:
    return text if len(text) <= _CHARACTERS_SHOWN else text[:_CHARACTERS_SHOWN] + "..."


@dataclasses.dataclass
class LazyColumn:
    """One field's values for some records: in memory and checked, but not decoded yet."""

    field: Any
    spans: Sequence[Spans]  # One for each of the field's strips.
    ids: np.ndarray

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: slice | np.ndarray) -> LazyColumn:
        return type(self)(self.field, [spans[rows] for spans in self.spans], self.ids[rows])

    def cells(self) -> Iterator[Sequence[memoryview]]:
        """Each record's cells, which are valid while this column lives."""
        return zip(*(spans.views() for spans in self.spans))

    def decode(self, output: Output) -> Column:
        return [self.field.from_cells(cells) for cells in self.cells()]

    def check_alike(self) -> None:
        """Raise if these values, once decoded, would mislead a model that gets them in one batch."""

    def stored(self, output: Output) -> Column:
        """As `decode`, except that files stay the bytes that they were stored as."""
        return self.decode(output)

    def canvas(self, views: int = 1) -> Canvas:
        """The values as images, for steps to record on. Only `Rendered` fields need no decoding for it."""
        return Canvas(self.decode(Output()), None, self.ids, views)


def spans_of(cells: Sequence[Buffer]) -> list[Spans]:
    """One record's cells as a column's spans."""
    arrays = [np.frombuffer(cell, np.uint8) for cell in cells]
    return [Spans(np.array([address_of(array)]), array.size, arrays) for array in arrays]
