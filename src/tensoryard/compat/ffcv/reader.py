"""A table as FFCV sees a dataset: an entry for each value, and the allocations that entries point to."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from tensoryard.compat.ffcv import _custom_fields as custom
from tensoryard.compat.ffcv._files import open_dataset
from tensoryard.compat.ffcv.fields import BytesField, Field, RGBImageField, field_like
from tensoryard.compat.ffcv.fields.decoders import as_bytes
from tensoryard.fields import Json
from tensoryard.image import Encoding
from tensoryard.storage import Location
from tensoryard.table import Table, reader_of, with_schema

__all__ = ["Reader"]

_SCANNED_AT_A_TIME = 1 << 12
_ALLOCATION = np.dtype([("sample_id", "<u8"), ("ptr", "<u8"), ("size", "<u8")])


def _read_memory(address: Any, state: Any) -> np.ndarray:
    return state[int(address)]


def _read_only(array: np.ndarray) -> np.ndarray:
    array.setflags(write=False)
    return array


class Reader:
    """What a dataset holds, read-only. `fname` is as for a Loader, and `custom_handlers` its `custom_fields`.

    `handlers` maps each name to its field. `metadata["f0"]` has the first field's entry for each sample, and
    `alloc_table` the `sample_id`, `ptr` and `size` of all other data; both are read when first used.
    Addresses are names for the data, not places in a file.

    >>> reader = Reader("train.beton")
    >>> class_sizes = np.bincount(reader.metadata[f"f{reader.field_names.index('label')}"])
    """

    page_size = 1 << 23

    def __init__(
        self,
        fname: Location | Table,
        custom_handlers: Mapping[str, type[Field]] | None = None,
        *,
        _workers: int | None = None,
    ) -> None:
        kinds = custom_handlers or {}
        self._table = table = open_dataset(fname, _workers, custom.beton_types(kinds))
        self.file_name, self.num_samples = fname, len(table)
        self.field_names = custom.field_names(table)
        self.num_fields = len(self.field_names)
        self._built_in = {name: field_like(table.schema[name]) for name in self.field_names}
        self.handlers = custom.handlers(table, self._built_in, kinds)
        self._entries_of: dict[str, np.ndarray] = {}

    @cached_property
    def metadata(self) -> np.ndarray:
        entries = [self._entries(name) for name in self.field_names]
        metadata_type = np.dtype([("", each.dtype, each.shape[1:]) for each in entries], align=True)
        metadata = np.zeros(self.num_samples, metadata_type)
        for number, each in enumerate(entries):
            metadata[f"f{number}"] = each
        return _read_only(metadata)

    @cached_property
    def alloc_table(self) -> np.ndarray:
        pieces = [self._allocations(name, ids) for name in self.field_names for ids in self._pieces()]
        return _read_only(np.concatenate(pieces).astype(np.uint64).view(_ALLOCATION).ravel())

    def _pieces(self) -> list[np.ndarray]:
        starts = range(_SCANNED_AT_A_TIME, self.num_samples, _SCANNED_AT_A_TIME)
        return np.split(np.arange(self.num_samples), starts)

    def _addresses(self, name: str, ids: np.ndarray) -> np.ndarray:
        return ids * self.page_size + self.field_names.index(name)

    def _values(self, name: str, ids: np.ndarray) -> list[bytes | memoryview]:
        """The bytes that FFCV would have stored."""
        if isinstance(self._table.schema[name], Json):
            return [as_bytes(value) for value in self._table.take(ids, [name])[name]]
        return list(reader_of(self._table).locate(name, ids)[0].views())

    def _sizes(self, name: str, ids: np.ndarray) -> np.ndarray:
        if isinstance(self._table.schema[name], Json):
            return np.array([len(value) for value in self._values(name, ids)], np.int64)
        return reader_of(self._table).stored_sizes(name, ids)

    def _allocations(self, name: str, ids: np.ndarray) -> np.ndarray:
        """Rows of (sample id, address, size)."""
        if custom.keeps_entries(self._table, name):
            return custom.allocations(self._table, name, ids)
        if self._built_in[name]._is_scalar:
            return np.zeros((0, 3), np.int64)
        return np.stack([ids, self._addresses(name, ids), self._sizes(name, ids)], 1)

    def _memory(self, name: str, ids: np.ndarray) -> dict[int, np.ndarray]:
        """These samples' allocations, by address."""
        if custom.keeps_entries(self._table, name):
            return custom.memory(self._table, name, ids)
        values = (np.frombuffer(bytes(value), np.uint8) for value in self._values(name, ids))
        return dict(zip(self._addresses(name, ids).tolist(), values))

    def _entries(self, name: str) -> np.ndarray:
        if name not in self._entries_of:
            entries = np.concatenate([self._some_entries(name, ids) for ids in self._pieces()])
            self._entries_of[name] = _read_only(entries)
        return self._entries_of[name]

    def _some_entries(self, name: str, ids: np.ndarray) -> np.ndarray:
        if custom.keeps_entries(self._table, name):
            return custom.entries(self._table, name, ids, self.handlers[name].metadata_type)
        field, addresses = self._built_in[name], self._addresses(name, ids)
        entries = np.zeros(len(ids), field.metadata_type)
        if isinstance(field, RGBImageField):
            entries["height"], entries["width"], _, encodings = reader_of(self._table).image_info(name, ids).T
            entries["mode"], entries["data_ptr"] = encodings == Encoding.RAW, addresses
        elif isinstance(field, BytesField):
            entries["ptr"], entries["size"] = addresses, self._sizes(name, ids)
        else:
            entries[:] = self._table.take(ids, [name])[name].tolist() if field._is_scalar else addresses
        return entries

    def _promise_one_size(self, name: str) -> None:
        """Declare that this field's images have one size, so that a loader stacks them."""
        field: Any = self._table.schema[name]
        sizes = set() if field.size else reader_of(self._table).image_shapes(name)
        if len(sizes) > 1:
            raise TypeError(
                f"SimpleRGBImageDecoder needs images of one size, and field {name!r} has {min(sizes)} and "
                f"{max(sizes)}; use RandomResizedCropRGBImageDecoder or CenterCropRGBImageDecoder"
            )
        if sizes:
            sized = dataclasses.replace(field, size=sizes.pop(), encode=None)
            self._table = with_schema(self._table, {**self._table.schema, name: sized})
