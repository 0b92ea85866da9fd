"""Storing the fields that users write. The names of columns and metadata here are a stored format.

A field that a built-in decoder reads is stored as that decoder's built-in field. Any other takes three
columns: the bytes that it allocated, their addresses and sizes, and the entry that it filled in.
"""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensoryard import fields as ours
from tensoryard.compat.ffcv.fields import BuiltInField, Field, built_in_behind
from tensoryard.compat.ffcv.fields.base import ARG_TYPE
from tensoryard.compat.ffcv.pipeline.operation import overrides
from tensoryard.table import Table

_ARGUMENTS = "ffcv_custom_fields"  # In the table's metadata: what `to_binary` gave, in hex, by field.
_ALLOCATIONS, _ENTRY = "{}:allocations", "{}:entry"


def _is_custom(field: Field) -> bool:
    return overrides(type(field), "encode") or overrides(type(field), "to_binary")


class FieldWriter:
    """A field's columns, and the values for them."""

    def __init__(self, name: str, field: Field) -> None:
        if isinstance(field, type):
            raise TypeError(f"field {name!r} is the class {field.__name__}; call it")
        if not isinstance(field, Field):
            raise TypeError(
                f"field {name!r} is a {type(field).__module__}.{type(field).__name__}; it must derive from "
                "tensoryard.compat.ffcv.fields.Field"
            )
        self._field, self._is_custom = field, _is_custom(field)
        is_plain = isinstance(field, BuiltInField) and not self._is_custom
        self._stored_as: BuiltInField | None = field if is_plain else built_in_behind(field)  # type: ignore[assignment]
        if self._stored_as:
            self.schema: ours.Schema = {name: self._stored_as._stored()}
        else:
            self.schema = {
                name: ours.Bytes(),
                _ALLOCATIONS.format(name): ours.Array("int64", (None, 2)),
                _ENTRY.format(name): ours.Array("uint8", (np.dtype(field.metadata_type).itemsize,)),
            }

    def values(self, value: Any) -> list[Any]:
        if self._stored_as and not self._is_custom:
            return [self._stored_as._value(value)]
        entry, memory = np.zeros(1, self._field.metadata_type), dict[int, np.ndarray]()

        def malloc(size: int) -> tuple[int, np.ndarray]:
            address = secrets.randbits(62)  # Unique, although the workers do not know of each other.
            memory[address] = np.zeros(int(size), np.uint8)
            return address, memory[address]

        self._field.encode(entry, value, malloc)
        if self._stored_as:
            return [self._stored_as._of_entry(entry[0], memory)]
        listed = np.array([(address, len(data)) for address, data in memory.items()], np.int64)
        return [b"".join(memory.values()), listed.reshape(-1, 2), entry.view(np.uint8).ravel()]  # type: ignore[arg-type]


def metadata_of(fields: Mapping[str, Field]) -> dict[str, Any]:
    arguments = {
        name: np.asarray(field.to_binary()).tobytes().rstrip(b"\0").hex()
        for name, field in fields.items()
        if _is_custom(field)
    }
    return {_ARGUMENTS: arguments} if arguments else {}


def beton_types(kinds: Mapping[str, type[Field]]) -> dict[str, int]:
    """FFCV's type ids for those custom fields that one of its own files holds like a built-in field."""
    return {
        name: kind._type_id
        for name, kind in kinds.items()
        if issubclass(kind, BuiltInField)
        and not any(overrides(kind, method) for method in ("metadata_type", "to_binary", "get_decoder_class"))
    }


def keeps_entries(table: Table, name: str) -> bool:
    return name in table.metadata.get(_ARGUMENTS, ()) and _ENTRY.format(name) in table.schema


def field_names(table: Table) -> list[str]:
    extra = {
        each.format(name) for name in table.metadata.get(_ARGUMENTS, ()) for each in (_ALLOCATIONS, _ENTRY)
    }
    return [name for name in table.schema if name not in extra]


def handlers(
    table: Table, built_in: Mapping[str, Field], kinds: Mapping[str, type[Field]]
) -> dict[str, Field]:
    stored, fields = table.metadata.get(_ARGUMENTS, {}), dict(built_in)
    for name, field in built_in.items():
        if name in kinds:
            arguments = bytes.fromhex(stored[name]) if name in stored else field.to_binary().tobytes()
            binary = bytearray(arguments.ljust(ARG_TYPE.itemsize, b"\0"))
            fields[name] = kinds[name].from_binary(np.frombuffer(binary, np.uint8))
        elif name in stored:
            raise ValueError(f"{name!r} is a custom field; pass its class: custom_fields={{{name!r}: ...}}")
    return fields


def entries(table: Table, name: str, ids: np.ndarray, entry_type: Any) -> np.ndarray:
    (column,) = table.take(ids, [_ENTRY.format(name)]).values()
    if column.shape[1] != np.dtype(entry_type).itemsize:
        raise ValueError(
            f"field {name!r} was written with entries of {column.shape[1]} bytes, and the metadata_type "
            f"of its class has {np.dtype(entry_type).itemsize}; pass the class that wrote it"
        )
    return np.frombuffer(column.numpy().tobytes(), entry_type)


def allocations(table: Table, name: str, ids: np.ndarray) -> np.ndarray:
    (column,) = table.take(ids, [_ALLOCATIONS.format(name)]).values()
    rows = [(sample, *row) for sample, listed in zip(ids.tolist(), column) for row in listed.tolist()]
    return np.array(rows, np.int64).reshape(-1, 3)


def memory(table: Table, name: str, ids: np.ndarray) -> dict[int, np.ndarray]:
    _, addresses, sizes = allocations(table, name, ids).T
    data = np.frombuffer(b"".join(table.take(ids, [name])[name]), np.uint8)
    return dict(zip(addresses.tolist(), np.split(data, np.cumsum(sizes))))
