"""Arrow columns as fields, for Parquet and Hugging Face Datasets. Importing this needs pyarrow."""

from __future__ import annotations

import io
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

from tensoryard.errors import DecodeError, SchemaError
from tensoryard.fields import Array, Bytes, Field, Image, Json, Ragged, Schema, Text, naming
from tensoryard.image import identify
from tensoryard.packing.sources._images import Finder, image_at, is_image_name
from tensoryard.packing.sources._sink import Sink
from tensoryard.packing.sources._values import SCHEMA_ARGUMENT, null_error, without_nan

_kinds = pa.types


def features_of(schema: Any) -> dict[str, Any]:
    """What Hugging Face says of each column, if it wrote the file."""
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: feature for name, feature in features.items() if isinstance(feature, dict)}
    return {}


def class_metadata(features: Mapping[str, Any]) -> dict[str, Any]:
    classes = {}
    for name, feature in features.items():
        while isinstance(feature.get("feature"), dict):  # A list of labels.
            feature = feature["feature"]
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


def arrow_fields(table: Any, features: Mapping[str, Any]) -> Schema:
    """A list's length is fixed if it is the same all through `table`."""
    fields = {}
    for name in table.schema.names:
        with naming(f"column {name!r}"):
            fields[name] = _field(table.column(name), features.get(name, {}).get("_type"))
    return fields


def _field(column: Any, feature: str | None) -> Field:
    tensor_shape, column = _tensor_shape(column.type), _plain(column)
    if _is_file(column.type):
        return Image() if feature == "Image" or (feature is None and _holds_images(column)) else Bytes()
    if _is_text(column.type):
        return Json() if 2 * column.null_count > len(column) else Text()
    if "binary" in str(column.type) and not _kinds.is_nested(column.type):
        return Bytes()
    kind, lists = column.type, []
    while _is_list(kind):
        lists.append(kind)
        kind = kind.value_type
    if not _is_number(kind):
        if _fits_json(column.type):
            return Json()
        raise SchemaError(
            f"no field type holds {column.type}; leave it out with fields=, or with {SCHEMA_ARGUMENT}"
        )
    if _jagged_rows(column):
        return Json()
    shape = []
    for level in lists:
        shortest, longest = pc.min_max(pc.list_value_length(column)).as_py().values()
        shape.append(getattr(level, "list_size", longest if shortest == longest and longest else None))
        column = pc.list_flatten(column)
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


def _holds_images(column: Any) -> bool:
    for file in filter(None, column.slice(0, 8).to_pylist()):
        with suppress(DecodeError, SchemaError):
            if is_image_name(file["path"] or "") or identify(io.BytesIO(file["bytes"] or b"")):
                return True
    return False


class BatchPacker:
    """Puts record batches into a sink. Images that have only a path are looked for in `folders`."""

    def __init__(self, sink: Sink, place: str, folders: Sequence[str]) -> None:
        self._sink, self._place, self._folders, self._finder = sink, place, folders, Finder()

    def put(self, batch: Any, first: int) -> None:
        schema, null_in = self._sink.schema, {}
        for name, field in reversed(schema.items()):
            if batch.column(name).null_count and not isinstance(field, Json):
                nulls = np.flatnonzero(batch.column(name).is_null().to_numpy(zero_copy_only=False))
                null_in.update(dict.fromkeys(nulls.tolist(), name))
        for null, stop in pairwise([-1, *sorted(null_in), len(batch)]):
            if null >= 0:
                self._sink.reject(f"{self._place} {first + null}", null_error(null_in[null]))
            if rows := range(null + 1, stop):
                run = batch.slice(rows.start, len(rows))
                columns = {
                    name: self._values(run.column(name), name, field) for name, field in schema.items()
                }
                self._sink.put_columns(self._place, range(first + rows.start, first + stop), columns)

    def _values(self, column: Any, name: str, field: Field) -> Any:
        tensor_shape, column = _tensor_shape(column.type), _plain(column)
        if isinstance(field, Array) or (field.takes_files and _is_list(column.type)):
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
        if _is_file(column.type) and (field.takes_files or isinstance(field, Bytes)):
            values = [file["path"] if file["bytes"] is None else file["bytes"] for file in values]
        if field.takes_files:
            return [partial(self._image, value) if isinstance(value, str) else value for value in values]
        has_floats = isinstance(field, Json) and re.search("float|double", str(column.type))
        return without_nan(values) if has_floats else values

    def _image(self, path: str) -> str | bytes:
        return image_at(self._finder.locate(self._folders, path))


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
