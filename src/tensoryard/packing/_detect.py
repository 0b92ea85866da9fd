"""Telling what kind of source the user has given."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from tensoryard.packing._beton import BetonShard
from tensoryard.packing._datasets import DatasetSource, IterableSource, TableSource
from tensoryard.packing._files import file_in, walk
from tensoryard.packing._folder import FolderSource
from tensoryard.packing._shards import ShardSource
from tensoryard.packing._source import Source
from tensoryard.storage import open_storage
from tensoryard.table._image_files import EXTENSIONS
from tensoryard.table._table import Table


def source_of(source: Any) -> Source:
    if isinstance(source, Source):
        return source
    if isinstance(source, str | os.PathLike):
        return _source_at(os.path.expanduser(os.fsdecode(source)))
    if isinstance(source, Table):
        return TableSource(source)
    if isinstance(source, Mapping):
        raise TypeError("pack takes records, not a dict; write columns with TableWriter.put_batch")
    indexable = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    if indexable and not isinstance(source, torch.utils.data.IterableDataset):
        return DatasetSource(source)
    if isinstance(source, Iterable):
        return IterableSource(source)
    raise TypeError(f"pack takes a path, a map-style dataset or an iterable; got {type(source).__name__}")


def beton_source(path: str) -> Source:
    """An FFCV file, whatever its name."""
    folder, name = os.path.split(path)
    return ShardSource([file_in(open_storage(folder or "."), name)], BetonShard)


def _source_at(path: str) -> Source:
    if os.path.isdir(path):
        images = [f for f in walk(open_storage(path)) if os.path.splitext(f.name)[1].lower() in EXTENSIONS]
        if not images:
            raise ValueError(
                f"{path} holds no images; those are files that end in {' '.join(sorted(EXTENSIONS))}"
            )
        return FolderSource(images)
    if not os.path.exists(path):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    if path.lower().endswith((".beton", ".ffcv")):
        return beton_source(path)
    raise ValueError(f"{path} is a file; pack takes a folder of images or a .beton file")
