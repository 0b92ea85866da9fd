"""Arrow columns as fields, for Parquet and Hugging Face Datasets. Importing this needs pyarrow."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensoryard.errors import SchemaError
from tensoryard.fields import (
    Array,
    Bytes,
    Field,
    Json,
    ListOf,
    Optional,
    Ragged,
    Schema,
    Text,
    field_for_content,
    field_for_feature,
    field_for_file,
    naming,
    required,
)
from tensoryard.packing.sources._media import Finder, media_at
from tensoryard.packing.sources._sink import Sink
from tensoryard.packing.sources._values import (
    SCHEMA_ARGUMENT,
    each_value,
    null_error,
    nullable,
    takes_files,
    without_nan,
)

_kinds = pa.types


def features_of(schema: Any) -> dict[str, dict[str, Any]]:
    """What Hugging Face says of each column, if it wrote the file."""
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        return item_features(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    return {}


def item_features(features: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """For a column of lists, the feature of its items."""
    items = {}
    for name, feature in features.items():
        while (isinstance(feature, list) and feature) or isinstance(feature.get("feature"), dict | list):
            feature = feature[0] if isinstance(feature, list) else feature["feature"]
        items[name] = feature
    return items


def class_metadata(features: Mapping[str, Any]) -> dict[str, Any]:
    classes = {}
    for name, feature in features.items():
        if feature.get("_type") == "ClassLabel" and isinstance(feature.get("names"), list):
            classes[name] = feature["names"]
    if len(classes) == 1:
        return {"classes": classes.popitem()[1]}
    main = {"classes": classes["label"]} if "label" in classes else {}
    return {**main, "classes_by_field": classes} if classes else {}


def _is_list(kind: Any) -> bool:
    return _kinds.is_list(kind) or _kinds.is_large_list(kind) or _kinds.is_fixed_size_list(kind)


def _is_number(kind: Any) -> bool:
    return _kinds.is_integer(kind) or _kinds.is_floating(kind) or _kinds.is_boolean(kind)


def _is_text(kind: Any) -> bool:
    return str(kind) in ("string", "large_string", "string_view")


def _is_file(kind: Any) -> bool:
    return _kinds.is_struct(kind) and {field.name for field in kind} == {"bytes", "path"}


def _fits_json(kind: Any) -> bool:
    if _kinds.is_dictionary(kind) or isinstance(kind, pa.BaseExtensionType):
        return _fits_json(kind.value_type if _kinds.is_dictionary(kind) else kind.storage_type)
    if _kinds.is_nested(kind):
        return all(_fits_json(kind.field(number).type) for number in range(kind.num_fields))
    return _is_number(kind) or _is_text(kind) or _kinds.is_null(kind)


def _plain(column: Any) -> Any:
    """Without dictionary coding or an extension type, and with dates and decimals as text."""
    if isinstance(column.type, pa.BaseExtensionType):
        chunks = [chunk.storage for chunk in column.chunks] if isinstance(column, pa.ChunkedArray) else None
        column = column.storage if chunks is None else pa.chunked_array(chunks, column.type.storage_type)
    if _kinds.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    is_spelled = _kinds.is_temporal(column.type) or _kinds.is_decimal(column.type)
    return column.cast(pa.string()) if is_spelled else column


def _tensor_shape(kind: Any) -> tuple[int, ...] | None:
    """The shape of Arrow's own tensor type, which keeps each row as a flat list."""
    if not isinstance(kind, pa.FixedShapeTensorType):
        return None
    if kind.permutation and kind.permutation != sorted(kind.permutation):
        raise SchemaError(
            "its tensors are stored with their dimensions permuted; save them in row-major order"
        )
    return tuple(kind.shape)


def arrow_fields(table: Any, features: Mapping[str, Any], has_map: bool) -> Schema:
    """A list's length is fixed if it is the same all through `table`. A map can take any column."""
    fields = {}
    for name in table.schema.names:
        with naming(f"column {name!r}"):
            field = _field(table.column(name), features.get(name, {}))
        if field is None and not has_map:
            raise SchemaError(
                f"column {name!r}: no field type holds {table.column(name).type}; take it apart with map=, "
                f"or leave it out with fields= or {SCHEMA_ARGUMENT}"
            )
        fields[name] = field or Json()
    return fields


def _field(column: Any, feature: Mapping[str, Any]) -> Field | None:
    field = _required_field(column, feature)
    return nullable(field) if field and column.null_count else field


def _required_field(column: Any, feature: Mapping[str, Any]) -> Field | None:
    tensor_shape, column = _tensor_shape(column.type), _plain(column)
    if _is_file(column.type):
        said = feature.get("_type")
        return (
            field_for_feature(said, feature) if isinstance(said, str) else _field_of_files(column)
        ) or Bytes()
    if _is_text(column.type):
        return Text()
    if "binary" in str(column.type) and not _kinds.is_nested(column.type):
        return Bytes()
    if _is_list(column.type) and not _fits_json(column.type):
        item = _field(pc.list_flatten(column), feature)
        return item and ListOf(item)
    kind, lists = column.type, []
    while _is_list(kind):
        lists.append(kind)
        kind = kind.value_type
    if not _is_number(kind):
        return Json() if _fits_json(column.type) else None
    if _jagged_rows(column):
        return Json()
    shape = []
    for level in lists:
        shortest, longest = pc.min_max(pc.list_value_length(column)).as_py().values()
        shape.append(getattr(level, "list_size", longest if shortest == longest and longest else None))
        if (column := pc.list_flatten(column)).null_count:
            return Json()
    return Array(pa.array([], kind).to_numpy(zero_copy_only=False).dtype, tensor_shape or shape)


def _jagged_rows(column: Any) -> set[int]:
    """The rows that no array can hold, since their inner lists differ in length."""
    jagged: set[int] = set()
    rows = np.arange(len(column))
    while _is_list(column.type) and _is_list(column.type.value_type):
        rows = np.repeat(rows, _lengths(column))
        column = pc.list_flatten(column)
        jagged.update(rows[1:][(np.diff(rows) == 0) & (np.diff(_lengths(column)) != 0)].tolist())
    return jagged


def _lengths(column: Any) -> np.ndarray:
    return pc.list_value_length(column).fill_null(0).to_numpy()


def _refuse_jagged(name: str) -> None:
    raise SchemaError(
        f"the lists in field {name!r} differ in length; make it ty.Json() with {SCHEMA_ARGUMENT}"
    )


def _field_of_files(column: Any) -> Field | None:
    files = filter(None, column.slice(0, 64).to_pylist())
    fields = (field_for_file(file["path"] or "") or field_for_content(file["bytes"] or b"") for file in files)
    return next(filter(None, fields), None)


def _innermost(kind: Any) -> Any:
    return _innermost(kind.value_type) if _is_list(kind) else kind


class BatchPacker:
    """Puts record batches into a sink. Files that have only a path are looked for in `folders`."""

    def __init__(self, sink: Sink, place: str, folders: Sequence[str]) -> None:
        self._sink, self._place, self._folders, self._finder = sink, place, folders, Finder()

    def put(self, batch: Any, first: int) -> None:
        """`first` is the number of its first row."""
        fields = {name: self._field_for(name, batch.column(name).type) for name in batch.schema.names}
        null_in: dict[int, str] = {}
        for name, field in reversed(fields.items()):
            if batch.column(name).null_count and field != nullable(field):
                null_in.update(dict.fromkeys(np.flatnonzero(_nulls(batch.column(name))).tolist(), name))
        for null, stop in pairwise([-1, *sorted(null_in), len(batch)]):
            if null >= 0:
                self._sink.reject(f"{self._place} {first + null}", null_error(null_in[null]))
            if rows := range(null + 1, stop):
                run = batch.slice(rows.start, len(rows))
                columns = {
                    name: self._values(run.column(name), name, field) for name, field in fields.items()
                }
                self._sink.put_columns(self._place, range(first + rows.start, first + stop), columns)

    def _field_for(self, name: str, kind: Any) -> Field:
        """The field whose values a column is read as."""
        if not self._sink.reading.as_is:
            return self._sink.schema[name]
        field = self._sink.schema.get(name, Json())
        is_flat = _is_list(kind) and _is_number(kind.value_type)  # NumPy makes its lists much sooner.
        return nullable(field) if is_flat or _is_file(_innermost(kind)) or _tensor_shape(kind) else Json()

    def _values(self, column: Any, name: str, field: Field) -> Any:
        if isinstance(field, Optional) and column.null_count:
            present = iter(self._values(column.drop_null(), name, field.field))
            return [None if is_null else next(present) for is_null in _nulls(column).tolist()]
        field, tensor_shape, column = required(field), _tensor_shape(column.type), _plain(column)
        has_files = _is_file(_innermost(column.type))
        is_pixels = takes_files(field) and field is field.leaf and _is_list(column.type) and not has_files
        if isinstance(field, Array) or is_pixels:
            numbers: Any = _numbers(column) if tensor_shape else _ragged(column, field) or _numbers(column)
            for row in _jagged_rows(column) if isinstance(numbers, list) else ():
                numbers[row] = partial(_refuse_jagged, name)
            return (
                numbers.reshape(-1, *tensor_shape) if tensor_shape and hasattr(numbers, "shape") else numbers
            )
        try:
            values = column.to_pylist()
        except UnicodeDecodeError:
            return [partial(_text, column, row) for row in range(len(column))]
        if takes_files(field):
            return [partial(each_value, self._file, value, field) for value in values]
        if has_files and isinstance(field.leaf, Bytes):
            return [each_value(_bytes_or_path, value, field) for value in values]
        has_floats = isinstance(field, Json) and re.search("float|double", str(column.type))
        return without_nan(values) if has_floats and not self._sink.reading.as_is else values

    def _file(self, value: Any) -> Any:
        value = _bytes_or_path(value)
        return media_at(self._finder.locate(self._folders, value)) if isinstance(value, str) else value


def _nulls(column: Any) -> np.ndarray:
    return column.is_null().to_numpy(zero_copy_only=False)


def _bytes_or_path(file: Any) -> Any:
    if not isinstance(file, dict):
        return file
    return file["path"] if file["bytes"] is None else file["bytes"]


def _text(column: Any, row: int) -> Any:
    try:
        return column[row].as_py()
    except UnicodeDecodeError as error:
        raise SchemaError(f"its text is not UTF-8 ({error})") from None


def _ragged(column: Any, field: Field) -> Ragged | None:
    """Lists of plain numbers, such as tokens, without a copy and without an object for each."""
    is_flat = _is_list(column.type) and _is_number(column.type.value_type)
    if not is_flat or field.decoded_shape != (None,) or column.null_count or column.flatten().null_count:
        return None
    return Ragged(_numbers(column.flatten()), np.append(0, np.cumsum(_lengths(column), dtype=np.int64)))


def _numbers(column: Any) -> Any:
    """One array, without a copy, if the rows are alike; otherwise a list of the rows."""
    if not _is_list(column.type):
        whole = _is_number(column.type) and not column.null_count
        return column.to_numpy(zero_copy_only=False) if whole else column.to_pylist()
    items = _numbers(column.flatten())
    lengths = _lengths(column)
    if isinstance(items, np.ndarray) and len(items) and lengths.min() == lengths.max():
        return items.reshape(len(column), -1, *items.shape[1:])
    rows = [items[start:stop] for start, stop in pairwise([0, *np.cumsum(lengths).tolist()])]
    nulls = column.is_null().to_pylist() if column.null_count else ()
    return [None if null else row for row, null in zip(rows, nulls)] if nulls else rows
