"""Fields that hold another field's values: none or one of them, or a list."""

from __future__ import annotations

import struct
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from tensoryard.errors import CorruptError, DecodeError, SchemaError
from tensoryard.fields._annotation import Annotation
from tensoryard.fields._arrow import arrow_list, import_pyarrow
from tensoryard.fields._field import Field, LazyColumn, Outline, Strip, about_value, shortened, spans_of
from tensoryard.fields._pieces import Within, read_pieces
from tensoryard.format import INT64, RESERVED_PREFIX, UINT8, Output, Spans, dtype_of
from tensoryard.image import Column, UnreadableSample
from tensoryard.storage import Buffer

MAX_NESTING = 8
_PRESENT = b"\1"
_VALUES_SHOWN = 3


@dataclass(frozen=True, repr=False)
class Nested(Field):
    field: Field

    def __post_init__(self) -> None:
        if not isinstance(self.field, Field):
            name = type(self).__name__
            raise SchemaError(f"{name} takes a field, like ty.{name}(ty.Text()); got {self.field!r:.60}")
        if self._depth > MAX_NESTING:
            raise SchemaError(f"Optional and ListOf may be nested at most {MAX_NESTING} deep")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.field!r})"

    @property
    def _depth(self) -> int:
        return 1 + (self.field._depth if isinstance(self.field, Nested) else 0)

    @cached_property
    def inner_strips(self) -> list[Strip]:
        return self.field.strips("")

    @property
    def decoded_bytes(self) -> int | None:
        return None if self.leaf.decoded_bytes != 0 else 0

    @property
    def holds_gil(self) -> bool:
        return self.field.holds_gil

    @property
    def leaf(self) -> Field:
        return self.field.leaf

    def with_leaf(self, leaf: Field) -> Field:
        return replace(self, field=self.field.with_leaf(leaf))

    def with_options(self, **options: Any) -> Field:
        return replace(self, field=self.field.with_options(**options))

    def accepts(self, other: Field) -> bool:
        return type(other) is type(self) and self.field.accepts(other.field)

    @abstractmethod
    def lazy_column(self, spans: Sequence[Spans], ids: np.ndarray) -> NestedColumn: ...


class NestedColumn(LazyColumn):
    """Steps work on `values`, which are all records' values in one column, and `regrouped` undoes that."""

    @property
    @abstractmethod
    def counts(self) -> np.ndarray:
        """How many values each record has."""

    @property
    @abstractmethod
    def values(self) -> LazyColumn:
        """A column of the inner field. A value's id is its record's."""

    @abstractmethod
    def regrouped(self, values: Column) -> list[Any]:
        """An entry for each record, from an entry for each value."""

    @property
    def rows(self) -> np.ndarray:
        """The row of each value's record."""
        return np.repeat(np.arange(len(self)), self.counts)

    def decode(self, output: Output) -> list[Any]:
        if not len(self.values):
            return self.regrouped([])
        try:
            return self.regrouped(self.values.decode(output))
        except UnreadableSample as error:
            raise UnreadableSample(int(self.rows[error.row]), str(error)) from None

    def check_alike(self) -> None:
        self.values.check_alike()

    def stored(self, output: Output) -> list[Any]:
        return self.regrouped(self.values.stored(output))


@dataclass(frozen=True, repr=False)
class Optional(Nested):
    """A field whose values may be None. Its column is a list, and steps pass over None.

    Example:
        schema = {"question": ty.Text(), "image": ty.Optional(ty.Image())}
    """

    def __post_init__(self) -> None:
        if isinstance(self.field, Optional):
            object.__setattr__(self, "field", self.field.field)
        super().__post_init__()

    def strips(self, name: str) -> list[Strip]:
        return [*self.field.strips(name), Strip(f"{RESERVED_PREFIX}present/{name}", dtype_of("bool"), ())]

    @property
    def ranged_strips(self) -> tuple[int, ...]:
        return self.field.ranged_strips

    @cached_property
    def _cells_of_none(self) -> list[bytes]:
        return [*(bytes(strip.cell_bytes or 0) for strip in self.inner_strips), b"\0"]

    def cells_from_inner(self, cells: Sequence[Buffer] | None) -> Sequence[Buffer]:
        """Our cells, from the inner field's, or from None."""
        return self._cells_of_none if cells is None else (*cells, _PRESENT)

    def to_cells(self, value: Any) -> Sequence[Buffer]:
        return self.cells_from_inner(None if value is None else self.field.to_cells(value))

    def encoder(self) -> Callable[[Any], Sequence[Buffer]]:
        encode, of_none = self.field.encoder(), self._cells_of_none
        return lambda value: of_none if value is None else (*encode(value), _PRESENT)

    def from_cells(self, cells: Sequence[memoryview]) -> Any:
        return self.field.from_cells(cells[:-1]) if _is_present(cells) else None

    def lazy_column(self, spans: Sequence[Spans], ids: np.ndarray) -> NestedColumn:
        return _OptionalColumn(self, spans, ids)

    def lengths(self, outline: Outline) -> np.ndarray | None:
        lengths = self.field.lengths(outline)
        return None if lengths is None else lengths * outline.rows(len(self.inner_strips))

    def sizes(self, outline: Outline) -> np.ndarray | None:
        sizes = self.field.sizes(outline)
        return None if sizes is None else sizes * outline.rows(len(self.inner_strips))[:, None]

    def value_bytes(self, outline: Outline) -> np.ndarray:
        return self.field.value_bytes(outline)

    def describe(self, value: Any) -> Any:
        return None if value is None else self.field.describe(value)

    def picture_of(self, value: Any) -> np.ndarray | None:
        return None if value is None else self.field.picture_of(value)

    def to_arrow(self, column: LazyColumn) -> Any:
        assert isinstance(column, NestedColumn)
        places = import_pyarrow().array(column.counts.cumsum() - 1, mask=column.counts == 0)
        return self.field.to_arrow(column.values).take(places)

    def can_keep(self, other: Field, cells: Sequence[memoryview]) -> bool:
        if not isinstance(other, Optional):
            return False
        return self.field.can_keep(other.field, cells[:-1]) if _is_present(cells) else self == other

    def stored_file(self, cells: Sequence[memoryview]) -> Any:
        return self.field.stored_file(cells[:-1]) if _is_present(cells) else None

    def common_with(self, other: Field) -> Field | None:
        common = self.field.common_with(other.field if isinstance(other, Optional) else other)
        return common and Optional(common)

    def strips_as(self, common: Field, name: str) -> Sequence[Strip | bytes]:
        assert isinstance(common, Optional)
        return [*self.field.strips_as(common.field, name), self.strips(name)[-1]]


def strips_as(field: Field, common: Field, name: str) -> Sequence[Strip | bytes]:
    """As `field.strips_as`, also where only the common field is Optional."""
    if isinstance(common, Optional) and not isinstance(field, Optional):
        return [*field.strips_as(common.field, name), _PRESENT]
    return field.strips_as(common, name)


def _is_present(cells: Sequence[memoryview]) -> bool:
    return cells[-1][0] != 0


class _OptionalColumn(NestedColumn):
    @cached_property
    def counts(self) -> np.ndarray:
        return (self.spans[-1].gather(np.empty(len(self), np.uint8)) != 0).astype(np.int64)

    @cached_property
    def values(self) -> LazyColumn:
        rows = self.rows
        return self.field.field.lazy_column([spans[rows] for spans in self.spans[:-1]], self.ids[rows])

    def regrouped(self, values: Column) -> list[Any]:
        column: list[Any] = [None] * len(self)
        for row, value in zip(self.rows.tolist(), values, strict=True):
            column[row] = value
        return column


@dataclass(frozen=True, repr=False)
class ListOf(Nested):
    """A field of lists of any length. Its column is a list of lists, and steps draw for each value.

    Example:
        schema = {"messages": ty.Json(), "images": ty.ListOf(ty.Image())}
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.leaf, Annotation):
            raise SchemaError(
                f"{self} would follow no image, since an annotation belongs to one; use a record for each "
                "image, ty.InstanceMasks() for a mask of each object, or ty.Array for numbers that stay"
            )

    def strips(self, name: str) -> list[Strip]:
        return [Strip(name, UINT8, None), Strip(f"{RESERVED_PREFIX}sizes/{name}", INT64, None)]

    @property
    def ranged_strips(self) -> tuple[int, ...]:
        return (0,) if self.field.ranged_strips else ()

    def to_cells(self, value: Any) -> Sequence[Buffer]:
        is_stack = isinstance(value, np.ndarray | torch.Tensor) and value.ndim > len(
            self.field.decoded_shape or ()
        )
        if not isinstance(value, list | tuple) and not is_stack:
            raise SchemaError(f"expected a list, got {type(value).__name__}")
        cells: list[Buffer] = []
        for number, item in enumerate(value):
            try:
                cells += self.field.to_cells(item)
            except (SchemaError, DecodeError) as error:
                raise about_value(error, item, f"value {number}") from None
        return b"".join(cells), struct.pack(f"<{len(cells)}q", *map(len, cells))

    def _column_of(self, cells: Sequence[memoryview]) -> NestedColumn:
        return self.lazy_column(spans_of(cells), np.zeros(1, np.int64))

    def from_cells(self, cells: Sequence[memoryview]) -> list[Any]:
        column = self._column_of(cells)
        return [self.field.from_cells(each) for each in column.values.cells()]

    def lazy_column(self, spans: Sequence[Spans], ids: np.ndarray) -> NestedColumn:
        return _ListColumn(self, spans, ids)

    def lengths(self, outline: Outline) -> np.ndarray:
        return outline.cell_sizes(1) // (INT64.itemsize * len(self.inner_strips))

    def describe(self, value: list[Any]) -> str:
        first = [shortened(str(self.field.describe(item))) for item in value[:_VALUES_SHOWN]]
        more = [f"and {len(value) - len(first)} more"] if len(value) > len(first) else []
        return f"[{', '.join(first + more)}]"

    def picture_of(self, value: list[Any]) -> np.ndarray | None:
        return self.field.picture_of(value[0]) if value else None

    def to_arrow(self, column: LazyColumn) -> Any:
        assert isinstance(column, NestedColumn)
        return arrow_list(self.field.to_arrow(column.values), column.counts)

    def can_keep(self, other: Field, cells: Sequence[memoryview]) -> bool:
        if self == other or not isinstance(other, ListOf):
            return self == other
        column = other._column_of(cells)
        return all(self.field.can_keep(other.field, each) for each in column.values.cells())

    def stored_file(self, cells: Sequence[memoryview]) -> list[Any]:
        """The list, with the bytes of a file in place of each value that is stored as one."""
        column = self._column_of(cells)
        return [self.field.stored_file(each) or self.field.from_cells(each) for each in column.values.cells()]

    def common_with(self, other: Field) -> Field | None:
        if not isinstance(other, ListOf) or self.inner_strips != other.inner_strips:
            return None
        common = self.field.common_with(other.field)
        return common and ListOf(common)


class _ListColumn(NestedColumn):
    @cached_property
    def counts(self) -> np.ndarray:
        counts, rest = np.divmod(self.spans[1].sizes, INT64.itemsize * len(self.field.inner_strips))
        if np.any(rest):
            raise self._corrupt()
        return np.broadcast_to(counts, len(self))

    @cached_property
    def values(self) -> LazyColumn:
        data, strips, rows = self.spans[0], self.field.inner_strips, self.rows
        sizes = np.frombuffer(b"".join(self.spans[1].views()), np.int64).reshape(-1, len(strips))
        # The sizes become addresses, so they must add up. As floats, they cannot wrap around.
        totals = np.bincount(rows, sizes.sum(1, dtype=np.float64), len(self))
        fixed = [(s.cell_bytes, sizes[:, at]) for at, s in enumerate(strips) if s.cell_bytes is not None]
        if (sizes < 0).any() or (totals != data.sizes).any() or any((a != b).any() for a, b in fixed):
            raise self._corrupt()
        starts = sizes.cumsum().reshape(sizes.shape) - sizes
        starts -= (totals.cumsum() - totals).astype(np.int64)[rows, None]
        inner, lists = self.field.field, data[rows]
        spans: list[Any] = []
        for at, strip in enumerate(strips):
            if at in inner.ranged_strips:
                spans.append(Within(lists, starts[:, at], sizes[:, at]))
                continue
            cells = read_pieces(lists, starts[:, at], sizes[:, at].copy())
            spans.append(cells if strip.cell_bytes is None else replace(cells, sizes=strip.cell_bytes))
        return inner.lazy_column(spans, self.ids[rows])

    def regrouped(self, values: Column) -> list[Any]:
        values = list(values)
        return [values[start:stop] for start, stop in pairwise([0, *self.counts.cumsum().tolist()])]

    def _corrupt(self) -> CorruptError:
        return CorruptError(f"the sizes of the values in a stored {self.field} do not match its bytes")
