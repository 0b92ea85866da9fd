"""Which export a source and a destination call for."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from tensoryard.checkpoint._background import wait_for_background
from tensoryard.checkpoint._folders import newest_step, step_storage, storage_at
from tensoryard.checkpoint._index import Index
from tensoryard.checkpoint.export._tables import TABLE_WRITERS, ExportedTable, export_table
from tensoryard.checkpoint.export._weights import Exported, ExportOptions, Weights
from tensoryard.checkpoint.load import LoadOptions, Rename, read_newest
from tensoryard.errors import CorruptError
from tensoryard.format import DType, dtype_of, manifest_number, read_manifest, writer_of
from tensoryard.storage import Location, Storage, open_storage
from tensoryard.table import Table
from tensoryard.table import open as open_table

_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?) *(?:([KMGT])(I?))?B?")


def export(
    path: Location | Table,
    out: Location,
    *,
    key: str | None = None,
    dtype: str | torch.dtype | None = None,
    max_shard_size: int | str = "5GB",
    rename: Rename | None = None,
    keep_dtype: Sequence[str] = (),
    rank: int | None = None,
) -> Exported | ExportedTable:
    """Write weights or a table in a format that other tools open, in bounded memory. Call it on one rank.

    `path` is anything that `ty.load` takes, or a Checkpoints folder, which stands for its latest step. The
    tensors under `key` are named by their keys joined with dots, and then by `rename`, as in `ty.load`.
    Floating-point ones become `dtype`, unless a pattern of `keep_dtype`, such as "*.router.*", fits their
    name. Where ranks saved different tensors, `rank` says whose.

    If `out` ends in .safetensors, it is that one file. Otherwise it is a Hugging Face folder, in shards of at
    most `max_shard_size`. For a model of transformers or peft, that is what `save_pretrained` would write.
    After a kill or a full disk, `out` holds the earlier export or this one.

    A table, or a table's path, goes to an `out` that ends in .parquet or .npz.

        ty.export("runs/gpt", "gpt-hf/", key="model", dtype="bfloat16")
        ty.export(predictions, "predictions.parquet")
    """
    suffix = os.path.splitext(os.fspath(out))[1]
    if isinstance(path, Table) or suffix in TABLE_WRITERS or _kind(storage_at(path)) == "table":
        if suffix not in TABLE_WRITERS:
            raise ValueError(f"cannot export a table to {out}; name a file that ends in .parquet or .npz")
        if key or dtype or rename or keep_dtype or rank is not None:
            raise ValueError(
                "key, dtype, keep_dtype, rename and rank are for weights; to choose a table's fields, export "
                "a view of it"
            )
        return export_table(path if isinstance(path, Table) else open_table(path), *_file_at(out))
    if suffix in (".pt", ".pth", ".bin", ".ckpt"):
        raise ValueError(
            f"cannot export to {out}, as we write no pickles; name a .safetensors file or a folder"
        )
    if writer_of(name := os.path.basename(os.fspath(out))) or manifest_number(name):
        raise ValueError(
            f"cannot export to {out}, which is named like our own; name a file or folder otherwise"
        )
    patterns = [keep_dtype] if isinstance(keep_dtype, str) else list(keep_dtype or ())
    options = ExportOptions(LoadOptions(key=key, rename=rename, rank=rank), _float_dtype(dtype), patterns)
    return _export_weights(
        path, out, options, None if suffix == ".safetensors" else _bytes_in(max_shard_size)
    )


def _export_weights(
    path: Location, out: Location, options: ExportOptions, most_bytes: int | None
) -> Exported:
    """`out` is a file if `most_bytes` is None, and otherwise a folder."""
    target, name = _file_at(out) if most_bytes is None else (storage_at(out), "")

    def write(index: Index) -> Exported:
        if index.is_foreign and _replaces_source(target, name, index):
            raise ValueError(f"exporting to {out} would replace the files that it reads; name another place")
        weights = Weights(index, options)
        return (
            weights.write_file(target, name)
            if most_bytes is None
            else weights.write_folder(target, most_bytes)
        )

    wait_for_background()
    folder = storage_at(path)
    while True:
        step = newest_step(folder) if _kind(folder) is None else None
        try:
            source = folder if step is None else step_storage(folder, step)
            return read_newest(source, write, replace(options.load, rename=None))
        except (CorruptError, FileNotFoundError):
            if step is None or _kind(step_storage(folder, step)):  # Or else the run has retired it meanwhile.
                raise


def _kind(storage: Storage) -> str | None:
    with suppress(NotADirectoryError):
        return read_manifest(storage).kind
    return "file"


def _replaces_source(folder: Storage, name: str, index: Index) -> bool:
    """Whether writing the file `name`, or with none the whole folder, may replace a file of `index`."""
    sources = [index.storage.where(part["name"]) for part in index.parts] + ([index.where] if name else [])
    return any(
        os.path.realpath(source) == os.path.realpath(folder.where(name or os.path.basename(source)))
        for source in sources
    )


def _file_at(out: Location) -> tuple[Storage, str]:
    folder, name = os.path.split(os.fspath(out))
    if not name or os.path.isdir(out) or writer_of(name) or manifest_number(name):
        raise ValueError(f"cannot export to {out}; name a file such as model.safetensors")
    return open_storage(folder or "."), name


def _float_dtype(dtype: Any) -> DType | None:
    if dtype is not None and not dtype_of(dtype).in_torch.is_floating_point:
        raise ValueError(f'dtype must be a floating-point one, such as "bfloat16", not {dtype!r}')
    return None if dtype is None else dtype_of(dtype)


def _bytes_in(size: int | str) -> int:
    count = 0
    if found := _SIZE.fullmatch(str(size).strip().upper()):
        number, prefix, is_binary = found.groups()
        count = int(float(number) * (1024 if is_binary else 1000) ** " KMGT".index(prefix or " "))
    if count < 1:
        raise ValueError(f'max_shard_size must be a number of bytes, or a size such as "5GB", not {size!r}')
    return count
