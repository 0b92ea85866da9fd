"""DensePose's `tensor_storage`, with its signatures and its byte layout. See docs/reference/switching.md.

That layout (fields in the order of their names, end to end) has no room for checksums. So a storage keeps
those of the records that it wrote in memory, and `storage_gather` takes them along.
"""

from __future__ import annotations

import io
import operator
import os
import tempfile
import threading
import warnings
from array import array
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

import torch
from xxhash import xxh3_64_intdigest

from tensoryard.errors import CorruptError, MismatchError, SchemaError
from tensoryard.fields import Array, naming
from tensoryard.ranks import Agreement, Link
from tensoryard.storage import Buffer

__all__ = [
    "MultiProcessFileTensorStorage",
    "MultiProcessRamTensorStorage",
    "MultiProcessTensorStorage",
    "SingleProcessFileTensorStorage",
    "SingleProcessRamTensorStorage",
    "SingleProcessTensorStorage",
    "SizeData",
    "storage_gather",
]

_UNKNOWN = 0  # In place of the checksum of a record that was there before.


# DensePose asserts, so callers catch AssertionError.
class _BadArgument(SchemaError, AssertionError):
    pass


class _NoSuchRecord(IndexError, AssertionError):
    pass


@dataclass
class SizeData:
    dtype: str
    shape: tuple[int, ...]


class SingleProcessTensorStorage:
    """Records of one size in a seekable binary stream. New records follow those that it already holds."""

    def __init__(self, data_schema: dict[str, SizeData], storage_impl: BinaryIO) -> None:
        self.data_schema, self.storage_impl = data_schema, storage_impl
        self._fields = _fields_of(data_schema)
        self.record_field_sizes_b = {
            name: field.strips(name)[0].cell_bytes or 0 for name, field in self._fields.items()
        }
        self.record_size_b = sum(self.record_field_sizes_b.values())
        self._checksums = array("Q")
        self._lock = threading.Lock()  # Reads and writes share the stream's position.
        if rest := self._count_records():
            warnings.warn(
                f"{self._name} has {rest} bytes after its last whole record of {self.record_size_b}: "
                "it was cut, or written with another schema",
                stacklevel=2,
            )

    @property
    def next_record_id(self) -> int:
        return len(self._checksums)

    def put(self, data: Mapping[str, torch.Tensor]) -> int:
        """Add a record and return its id. Readers see it at once, and a failure leaves nothing behind."""
        record = b"".join([self._encoded(name, data) for name in self._fields])
        with self._lock:
            record_id = self.next_record_id
            start = self.storage_impl.seek(record_id * self.record_size_b)
            try:
                _write_all(self.storage_impl, [record])
            except BaseException:
                with suppress(OSError):
                    self.storage_impl.truncate(start)
                raise
            self._checksums.append(xxh3_64_intdigest(record))
        return record_id

    def get(self, record_id: int) -> dict[str, torch.Tensor]:
        """A record as a new dict of CPU tensors."""
        data, record, start = self._record_bytes(operator.index(record_id)), {}, 0
        for name, size in self.record_field_sizes_b.items():
            record[name] = self._fields[name].from_cells([data[start : start + size]])
            start += size
        return record

    @property
    def _name(self) -> str:
        return str(getattr(self.storage_impl, "name", "the buffer"))

    def _count_records(self) -> int:
        """Take note of the stream's records, and return how many bytes follow the last whole one."""
        count, rest = divmod(self.storage_impl.seek(0, os.SEEK_END), self.record_size_b or 1)
        self._checksums += array("Q", [_UNKNOWN]) * (count - self.next_record_id)
        return rest

    def _encoded(self, name: str, data: Mapping[str, torch.Tensor]) -> Buffer:
        field = self._fields[name]
        try:
            if name not in data:
                raise SchemaError(f"it is missing; the record has {list(data)}")
            value = data[name]
            if isinstance(value, torch.Tensor) and (value.dtype, value.shape) != (field.dtype, field.shape):
                raise SchemaError(
                    f"got {value.dtype} {tuple(value.shape)}, and the schema says {field.dtype} {field.shape}"
                )
            return field.to_cells(value)[0]
        except SchemaError as error:
            raise _BadArgument(f"record {self.next_record_id}, field {name!r}: {error}") from None

    def _record_bytes(self, record_id: int) -> memoryview:
        if record_id >= self.next_record_id:
            with self._lock:
                self._count_records()  # Another storage may have added it since.
        if not 0 <= record_id < self.next_record_id:
            raise _NoSuchRecord(f"record {record_id} is out of range for {self.next_record_id} records")
        data = memoryview(bytearray(self.record_size_b))
        whole = self._read(record_id * self.record_size_b, data)
        if not whole or self._checksums[record_id] not in (_UNKNOWN, xxh3_64_intdigest(data)):
            raise CorruptError(f"record {record_id} of {self._name} was cut or changed after it was written")
        return data

    def _read(self, start: int, into: memoryview) -> bool:
        """Whether the stream had enough bytes."""
        with self._lock:
            self.storage_impl.seek(start)
            while into and (count := self.storage_impl.readinto(into)):  # type: ignore[attr-defined]
                into = into[count:]
        return not into


class SingleProcessRamTensorStorage(SingleProcessTensorStorage):
    def __init__(self, data_schema: dict[str, SizeData], buf: io.BytesIO) -> None:
        super().__init__(data_schema, buf)


class SingleProcessFileTensorStorage(SingleProcessTensorStorage):
    """Mode "wb" starts an empty file, "rb" reads one, and "r+b" adds to one."""

    def __init__(self, data_schema: dict[str, SizeData], fpath: str, mode: str) -> None:
        if "b" not in mode:
            raise _BadArgument(f"the mode must be binary, as 'wb' and 'rb' are; got {mode!r}")
        if "w" not in mode and "r" not in mode:
            raise ValueError(f"the mode must be 'wb', 'rb' or 'r+b'; got {mode!r}")
        _fields_of(data_schema)  # A bad schema must not cost the file its content.
        self.fpath = fpath
        file: Any = io.FileIO(os.path.abspath(fpath), "w+" if "w" in mode else mode)
        super().__init__(data_schema, file)

    def __del__(self) -> None:
        if hasattr(self, "storage_impl"):
            self.storage_impl.close()


class MultiProcessTensorStorage:
    """The storages of several ranks, in one process."""

    def __init__(self, rank_to_storage: dict[int, SingleProcessTensorStorage]) -> None:
        self.rank_to_storage = rank_to_storage

    def get(self, rank: int, record_id: int) -> dict[str, torch.Tensor]:
        return self.rank_to_storage[rank].get(record_id)

    def put(self, rank: int, data: Mapping[str, torch.Tensor]) -> int:
        return self.rank_to_storage[rank].put(data)


class MultiProcessFileTensorStorage(MultiProcessTensorStorage):
    def __init__(self, data_schema: dict[str, SizeData], rank_to_fpath: dict[int, str], mode: str) -> None:
        super().__init__({})
        for rank, path in rank_to_fpath.items():
            self.rank_to_storage[rank] = SingleProcessFileTensorStorage(data_schema, path, mode)


class MultiProcessRamTensorStorage(MultiProcessTensorStorage):
    def __init__(self, data_schema: dict[str, SizeData], rank_to_buffer: dict[int, io.BytesIO]) -> None:
        super().__init__({})
        for rank, buffer in rank_to_buffer.items():
            self.rank_to_storage[rank] = SingleProcessRamTensorStorage(data_schema, buffer)


def storage_gather(
    storage: SingleProcessTensorStorage, dst_rank: int = 0
) -> MultiProcessTensorStorage | None:
    """All ranks' records on `dst_rank`, and None elsewhere. Every rank calls this.

    Files that `dst_rank` can see are read where they are; all else reaches it in small pieces.
    """
    schema, on_disk = storage.data_schema, isinstance(storage, SingleProcessFileTensorStorage)
    gathered = (
        MultiProcessFileTensorStorage(schema, {}, "rb")
        if on_disk
        else MultiProcessRamTensorStorage(schema, {})
    )
    storages = gathered.rank_to_storage
    with Agreement("storage_gather", None) as ranks, ExitStack() as until_received:
        _agree(ranks, dst_rank, storage)
        if last := storage.next_record_id:  # By this record's checksum, dst knows the file.
            storage._checksums[-1] = xxh3_64_intdigest(storage._record_bytes(last - 1))
        hidden: dict[int, array[int]] = {}

        def look_for(offers: list[tuple[str | None, bytes]]) -> list[bool]:
            for rank, (path, packed) in enumerate(offers):
                checksums = array("Q", packed)
                storages[rank] = found = storage if rank == dst_rank else _visible(storage, path, checksums)
                if found is None:
                    hidden[rank] = checksums
            return [rank in hidden for rank in range(ranks.size)]

        def fill(start: int, into: memoryview) -> None:
            if not storage._read(start, into):
                raise CorruptError(f"{storage._name} was cut after it was written")

        offer = (storage._name if on_disk else None, storage._checksums.tobytes())
        if ranks.deal(offer, look_for, dst_rank):
            link = until_received.enter_context(Link(ranks, dst_rank))
            link.send(storage.next_record_id * storage.record_size_b, fill)
        for rank, checksums in hidden.items():
            with Link(ranks, rank) as link:
                storages[rank] = _received(link, storage, checksums)
        ranks.barrier()
    return gathered if ranks.rank == dst_rank else None


def _fields_of(schema: dict[str, SizeData]) -> dict[str, Array]:
    fields = {}
    for name, size in sorted(schema.items()):
        with naming(f"field {name!r}"):
            fields[name] = Array(size.dtype, size.shape)
            if None in fields[name].shape:
                raise SchemaError(f"the shape {size.shape} is not fixed; ty.RankWriter takes such fields")
    return fields


def _write_all(stream: BinaryIO, chunks: Iterable[Buffer]) -> None:
    for chunk in chunks:
        rest = memoryview(chunk)
        while rest:
            rest = rest[stream.write(rest) :]
    stream.flush()


def _agree(ranks: Agreement, dst_rank: int, storage: SingleProcessTensorStorage) -> None:
    if not 0 <= dst_rank < ranks.size:
        raise ValueError(f"dst_rank is {dst_rank}, and the ranks count from 0 to {ranks.size - 1}")

    def compare(terms: list[str]) -> None:
        for rank, own in enumerate(terms):
            if own != terms[0]:
                raise MismatchError(
                    f"{ranks.name(0)} has {terms[0]}, but {ranks.name(rank)} has {own}; "
                    "they must be the same on all ranks"
                )

    ranks.together(lambda: f"dst_rank={dst_rank} and the schema {storage._fields}", compare)


def _visible(own: SingleProcessTensorStorage, path: str | None, checksums: array[int]) -> Any:
    """Another rank's file, or None unless this machine has those very records under that path."""
    with suppress(OSError, CorruptError):
        if path is not None and os.path.getsize(path) == len(checksums) * own.record_size_b:
            found = SingleProcessFileTensorStorage(own.data_schema, path, "rb")
            found._checksums = checksums
            if checksums:
                found._record_bytes(len(checksums) - 1)
            return found
    return None


def _received(
    link: Link, own: SingleProcessTensorStorage, checksums: array[int]
) -> SingleProcessTensorStorage:
    """Another rank's records: in RAM or, if ours are in a file, in a nameless file beside that."""
    storage: SingleProcessTensorStorage
    if isinstance(own, SingleProcessFileTensorStorage):
        with tempfile.NamedTemporaryFile(dir=os.path.dirname(own._name)) as file:
            storage = SingleProcessFileTensorStorage(own.data_schema, file.name, "r+b")
    else:
        storage = SingleProcessRamTensorStorage(own.data_schema, io.BytesIO())
    _write_all(storage.storage_impl, link.receive(len(checksums) * own.record_size_b))
    storage._checksums = checksums
    return storage
