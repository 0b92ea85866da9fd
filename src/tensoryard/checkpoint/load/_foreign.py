"""Other people's weights as an index: safetensors files, Hugging Face folders, and torch.save's files."""

from __future__ import annotations

import argparse
import errno
import json
import os
import pickle
import re
import zipfile
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from tensoryard.checkpoint._boxes import origin, slabs
from tensoryard.checkpoint._index import CHUNK_BYTES, Chunk, ChunkTable, Index, key_of
from tensoryard.checkpoint._layout import MAPPINGS, ROOT, Entry, Layout, TensorType, Variant
from tensoryard.checkpoint.huggingface import CONFIG, EXPLICIT_WEIGHTS, describe_folder, json_in
from tensoryard.checkpoint.save import FlatState
from tensoryard.errors import CorruptError, MismatchError
from tensoryard.format import PartEntry, bytes_of, dtype_of_code, host_array, read_header
from tensoryard.runtime import for_each
from tensoryard.storage import File, Memory, Storage, open_storage

# In the order in which transformers prefers them. Other files in such a folder are not the model's.
MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
_MOST_INDEX_BYTES = 100_000_000
_HEADERS_AT_ONCE = 16
_ONE_RANK = frozenset({0})


class _Place(NamedTuple):
    part: int
    start: int


def weights_in(storage: Storage) -> str | None:
    """The file that holds or lists the weights: "" if the path itself is a file, None if there is none."""
    try:
        names = storage.names()
    except NotADirectoryError:
        return ""
    if storage.is_remote and not names and storage.where().count("/") > 2:
        with suppress(FileNotFoundError):
            _file(storage, "")
            return ""
    if CONFIG in names and (explicit := json_in(storage, CONFIG).get(EXPLICIT_WEIGHTS)):
        if not isinstance(explicit, str) or _leaves_its_folder(explicit):
            raise CorruptError(
                f"{storage.where(CONFIG)} names {explicit!r}, which is not a path inside its folder"
            )
        return explicit
    return next((name for name in MODEL_FILES if name in names), None)


def _file(storage: Storage, name: str) -> File:
    if not name:
        folder, name = os.path.split(storage.where())
        storage = open_storage(folder)
    return File(storage, *storage.stat(name))


def foreign_index(storage: Storage, name: str) -> Index:
    """`name` is what `weights_in` found."""
    file = _file(storage, name)
    about = describe_folder(file.storage, file.name) if name or file.name in MODEL_FILES else {}
    index = _index_of_file(file)
    root = index.layout.variants(ROOT)[0]
    if about and root.kind in MAPPINGS:
        root.detail = json.dumps(about)
    return index


def _leaves_its_folder(path: str) -> bool:
    return not {"", ".", ".."}.isdisjoint(path.split("/"))


def _index_of_file(file: File) -> Index:
    shards: dict[File, list[str] | None] = {file: None}  # Each with the tensors to take from it, or all.
    if file.name.endswith(".json"):
        shards = dict(_shards_listed_in(file))
    if all(shard.name.endswith(".safetensors") for shard in shards):
        return _index_of_safetensors(file, shards)
    if list(shards) == [file]:
        return _index_of_state(file, _unpickled(file))
    state: dict[str, Any] = {}
    for shard, names in shards.items():
        tensors = _unpickled(shard)
        state |= {name: _listed(tensors, name, shard) for name in names or ()}
    return _index_of_state(file, state)


def _shards_listed_in(index: File) -> dict[File, list[str]]:
    try:
        if index.size > _MOST_INDEX_BYTES:
            raise ValueError(f"it has {index.size:,} bytes, over the limit of {_MOST_INDEX_BYTES:,}")
        names_by_shard: dict[str, list[str]] = {}
        for name, shard in json.loads(index.storage.read(index.name))["weight_map"].items():
            if _leaves_its_folder(shard):
                raise ValueError(f"it names {shard!r}, which is not a path inside its folder")
            names_by_shard.setdefault(shard, []).append(name)
        return {_file(index.storage, shard): names for shard, names in names_by_shard.items()}
    except FileNotFoundError as error:
        raise CorruptError(f"{error.filename} is missing, and {index.name} names it; copy it there") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise CorruptError(f"{index.where} is no index of weight files: {error!r}") from None


def _listed(tensors: dict[str, Any], name: str, shard: File) -> Any:
    if name not in tensors:
        raise CorruptError(f"{shard.where} lacks {name!r}, which its index places there; copy both again")
    return tensors[name]


def _index_of_safetensors(source: File, shards: dict[File, list[str] | None]) -> Index:
    def header_of(shard: File) -> Any:
        try:
            return read_header(shard)
        except CorruptError as error:
            raise CorruptError(f"{shard.where}: {error}") from None

    entries = [Entry(-1, None, [Variant(_ONE_RANK, "dict", None)])]
    parts: list[PartEntry] = []
    tensors: list[TensorType] = []
    places = []
    for shard, header in zip(shards, for_each(header_of, shards, _HEADERS_AT_ONCE)):
        for name in shards[shard] or header.tensors:
            stored = _listed(header.tensors, name, shard)
            if (dtype := dtype_of_code(stored.code)) is None:
                raise MismatchError(f"{name!r} in {shard.where} has the dtype {stored.code}, which we lack")
            entries.append(Entry(ROOT, name, [Variant(_ONE_RANK, "tensor", len(tensors))]))
            tensors.append(TensorType(dtype, stored.shape))
            places.append(_Place(len(parts), stored.start))
        parts.append({"name": shard.name, "header_size": header.size, "data_size": shard.size - header.size})
    return _index(source.storage, parts, Layout(1, entries, tensors), places, source.where)


def _unpickled(file: File) -> Any:
    # Training scripts often save their arguments. On leaving, torch forgets whatever it is given here.
    allowed = [] if argparse.Namespace in torch.serialization.get_safe_globals() else [argparse.Namespace]
    with file.open() as stream, torch.serialization.safe_globals([*allowed]):
        may_map = file.storage.is_local and zipfile.is_zipfile(stream)
        stream.seek(0)
        try:
            return torch.load(file.where if may_map else stream, "cpu", weights_only=True, mmap=may_map)
        except pickle.UnpicklingError as error:
            needs = f" (it needs {found[1]})" if (found := re.search(r"GLOBAL (\S+)", str(error))) else ""
            raise MismatchError(
                f"{file.where} is neither a checkpoint's folder, a .safetensors file, nor tensors and plain "
                f"values from torch.save{needs}; if you trust it, use torch.load(path, weights_only=False)"
            ) from error
        except Exception as error:  # Torch's readers fail in many ways.
            if isinstance(error, OSError) and error.errno != errno.EINVAL:
                raise
            raise CorruptError(f"{file.where} is cut, or torch.save did not write it ({error!r})") from None


def _index_of_state(source: File, state: Any) -> Index:
    """Each tensor, still mapped from its file, becomes a part in memory."""
    flat, memory = FlatState(state), Memory()
    entries = [
        Entry(
            parent,
            key_of(key),
            [Variant(_ONE_RANK, kind, json.loads(flat.values[n]) if kind == "value" else n)],
        )
        for parent, key, kind, n in flat.entries
    ]
    parts: list[PartEntry] = []
    for shard in flat.shards:
        name = str(len(parts))
        memory.files[name] = np.frombuffer(bytes_of(host_array(shard.local)), np.uint8)
        parts.append({"name": name, "header_size": 0, "data_size": shard.local.nbytes})
    layout = Layout(1, entries, [TensorType(shard.dtype, shard.shape) for shard in flat.shards])
    return _index(memory, parts, layout, [_Place(part, 0) for part in range(len(parts))], source.where)


def _index(
    storage: Storage, parts: list[PartEntry], layout: Layout, places: list[_Place], where: str
) -> Index:
    """Cut each tensor into chunks like ours, so that the one reader serves, in the same bounded memory."""
    chunks, chunk_places = [], []
    for number, ((dtype, shape), (part, start)) in enumerate(zip(layout.tensors, places)):
        for offsets, sizes in slabs(origin(shape), shape, CHUNK_BYTES // dtype.itemsize):
            chunks.append(Chunk(number, offsets, sizes))
            chunk_places.append((part, start))
            start += TensorType(dtype, sizes).nbytes
    table = ChunkTable.of(chunks)
    rows = table.rows(np.array(chunk_places, np.int64).reshape(-1, 2))
    return Index(storage, parts, layout, rows, table.boxes, where, is_foreign=True)
