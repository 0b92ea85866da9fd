"""Checking a folder's manifests, against their checksums and against the parts that lie beside them."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import NamedTuple

from tensoryard.errors import CorruptError
from tensoryard.format._clean import file_sizes, unused_files
from tensoryard.format._manifest import Manifest, manifest_numbers, parts_listed_in, read_manifest
from tensoryard.format._part import CHECKSUMS, RESERVED_PREFIX, writer_of
from tensoryard.format._safetensors import read_header
from tensoryard.runtime import for_each
from tensoryard.storage import Storage, file_in

_HEADERS_AT_ONCE = 16


class Unlisted(NamedTuple):
    """Whole parts that no manifest names."""

    parts: int = 0
    records: int = 0
    bytes: int = 0

    def __str__(self) -> str:
        return f"{self.records:,} records, in {self.parts:,} of its parts, that no manifest names"


def unlisted_parts(storage: Storage, head: Manifest) -> Unlisted:
    """Those that overwritten states had do not count."""
    listing = storage.names()
    names = {name for name in unused_files(listing, head) if writer_of(name)}
    if names:
        with suppress(CorruptError):  # `verify` reports it.
            names -= {part["name"] for part in parts_listed_in(storage, manifest_numbers(listing))}
    sizes = file_sizes(storage, list(names))
    records = for_each(partial(_records_in, storage), sizes, _HEADERS_AT_ONCE)
    return Unlisted(len(sizes), sum(records), sum(sizes.values()))


def _records_in(storage: Storage, name: str) -> int:
    """A table's part has one offset more than records, and a row for each in a fixed strip."""
    with suppress(CorruptError, FileNotFoundError, EOFError, IndexError):
        tensors = read_header(file_in(storage, name)).tensors
        offsets = [tensor for key, tensor in tensors.items() if key.startswith(RESERVED_PREFIX + "offsets/")]
        strips = [tensor for key, tensor in tensors.items() if key != CHECKSUMS]
        return offsets[0].shape[0] - 1 if offsets else strips[0].shape[0]
    return 0


def verify_manifests(storage: Storage) -> Manifest:
    """The newest state, after a check of superseded manifests too, which no reader needs."""
    for _ in parts_listed_in(storage, manifest_numbers(storage.names("manifest-"))):
        pass
    return read_manifest(storage)
