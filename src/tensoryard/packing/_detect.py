"""Telling what kind of source the user has given."""

from __future__ import annotations

import importlib.util
import os
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from tensoryard.format import manifest_number, read_manifest, writer_of
from tensoryard.image import EXTENSIONS
from tensoryard.packing._arrays import NpzShard, npy_source, safetensors_shard
from tensoryard.packing._beton import BetonShard
from tensoryard.packing._datasets import DatasetSource, IterableSource, TableSource
from tensoryard.packing._files import File
from tensoryard.packing._folder import FolderSource
from tensoryard.packing._lists import ListSource
from tensoryard.packing._paths import file_at, find, in_natural_order, split_of
from tensoryard.packing._shards import ShardSource
from tensoryard.packing._source import Source
from tensoryard.packing._tar import TarShard
from tensoryard.table import Table, table_of

_MOST_ILLUSTRATIONS = 16  # Images beside shards that are taken for those of a README.


class _Format(NamedTuple):
    name: str
    endings: tuple[str, ...]
    source: Callable[[Sequence[File]], Source]


def _parquet_source(files: Sequence[File]) -> Source:
    if importlib.util.find_spec("pyarrow") is None:
        raise ImportError("Parquet files need pyarrow: pip install 'tensoryard[parquet]'")
    from tensoryard.packing._parquet import parquet_source

    return parquet_source(files)


_IMAGES = _Format("images", tuple(sorted(EXTENSIONS)), FolderSource)
_LISTS = _Format("lists of images", (".csv", ".tsv", ".jsonl", ".ndjson"), ListSource)
_TAR_ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_SHARDS = (
    _Format("WebDataset shards", _TAR_ENDINGS, partial(ShardSource, open_shard=TarShard)),
    _Format("Parquet files", (".parquet", ".parq", ".pq"), _parquet_source),
    _Format("FFCV files", (".beton", ".ffcv"), partial(ShardSource, open_shard=BetonShard)),
)
_ARRAYS = (
    _Format(".npy files", (".npy",), npy_source),
    _Format(".npz files", (".npz",), partial(ShardSource, open_shard=NpzShard)),
    _Format(".safetensors files", (".safetensors",), partial(ShardSource, open_shard=safetensors_shard)),
)
_FORMATS = (_IMAGES, *_SHARDS, *_ARRAYS, _LISTS)


def source_of(source: Any) -> Source:
    if isinstance(source, Source):
        return source
    if isinstance(source, str | os.PathLike):
        return _source_at(os.path.expanduser(os.fsdecode(source)))
    if isinstance(source, Table):
        return TableSource(source)
    if _is_hugging_face(source, "Dataset") and source.format["type"] != "custom":  # Or it has a transform.
        from tensoryard.packing._hugging_face import HuggingFaceSource

        return HuggingFaceSource(source)
    if _is_hugging_face(source, "DatasetDict") or _is_hugging_face(source, "IterableDatasetDict"):
        raise TypeError(f"pack takes one split of a DatasetDict; choose among {list(source)}")
    if isinstance(source, Mapping):
        raise TypeError("pack takes records, not a dict; write columns with TableWriter.put_batch")
    _refuse_lookalikes(source)
    indexable = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    if indexable and not isinstance(source, torch.utils.data.IterableDataset):
        return DatasetSource(source)
    if isinstance(source, Iterable):
        return IterableSource(source)
    raise TypeError(f"pack takes a path, a map-style dataset or an iterable; got {type(source).__name__}")


def _refuse_lookalikes(source: Any) -> None:
    """These can be indexed, but their items are not the records that the user means."""
    kind = type(source)
    if hasattr(kind, "columns") and (hasattr(kind, "__dataframe__") or hasattr(kind, "__arrow_c_stream__")):
        raise TypeError(
            f"pack takes records, not the columns of a {kind.__name__}; save it as a Parquet file and pack "
            "that, or pass its rows as dicts"
        )
    first = next(iter(source), None) if kind in (list, tuple, set) else None
    name = os.fsdecode(first) if isinstance(first, str | os.PathLike) else ""
    if any(name.lower().endswith(one.endings) for one in _FORMATS if one is not _IMAGES):
        raise TypeError(
            f"pack takes one path, not a {kind.__name__} of files like {name!r}; name them with a glob or "
            "braces, as in 's-*.tar' or '{a,b}.tar'. To store the names themselves, put each in a dict"
        )


def beton_source(path: str) -> Source:
    """An FFCV file, whatever its name."""
    return ShardSource([file_at(path)], BetonShard)


def _is_hugging_face(source: Any, name: str) -> bool:
    # It is never imported here, and many projects have a `datasets` of their own.
    return "datasets.arrow_dataset" in sys.modules and type(source) is getattr(sys.modules["datasets"], name)


def _source_at(path: str) -> Source:
    files, folder = find(path)
    tops = [file.name for file in files if "/" not in file.name]
    found: dict[_Format, list[File]] = defaultdict(list)
    for file in files:
        name = file.name.lower()
        if folder and name.endswith(".safetensors") and writer_of(os.path.basename(name)):
            continue  # A part of a table, such as the one that this folder is being packed into.
        if kind := next((kind for kind in _FORMATS if name.endswith(kind.endings)), None):
            found[kind].append(file)
    if not found and folder and any(map(manifest_number, tops)):
        return TableSource(table_of(folder, read_manifest(folder)))
    if not found and ("dataset_dict.json" in tops or {"state.json", "dataset_info.json"} <= set(tops)):
        raise ValueError(
            f"{path} was written by save_to_disk; pass ty.pack what datasets.load_from_disk gives"
        )
    if not found:
        known = "; ".join(f"{kind.name} ({' '.join(kind.endings)})" for kind in _FORMATS)
        raise ValueError(f"{path} holds no images or other files that pack knows by their ending: {known}")
    kind = _chosen(path, found, has_readme="readme.md" in map(str.lower, tops))
    if folder and kind is not _IMAGES:
        found[kind].sort(key=in_natural_order)
        _check_one_split(path, found[kind])
    source = kind.source(found[kind])
    if kind is _IMAGES:
        _warn_of_lists(path, found[_LISTS], source.metadata().get("classes", []))
    return source


def _chosen(path: str, found: Mapping[_Format, list[File]], has_readme: bool) -> _Format:
    """Other files beside an image folder's images are ignored, and so are a README's pictures."""
    kinds = [kind for kind in _SHARDS if kind in found]
    if images := found.get(_IMAGES):
        if not kinds or len(images) > _MOST_ILLUSTRATIONS:
            return _IMAGES
        kinds += [] if has_readme else [_IMAGES]
    kinds = kinds or [kind for kind in _ARRAYS if kind in found] or [_LISTS]
    if len(kinds) > 1:
        examples = " and ".join(f"{kind.name} ({found[kind][0].name})" for kind in kinds)
        example = "**/*" + os.path.splitext(found[kinds[0]][0].name)[1]
        raise ValueError(
            f"{path} holds {examples}; choose with a glob such as {os.path.join(path, example)!r}"
        )
    return kinds[0]


def _check_one_split(path: str, files: Sequence[File]) -> None:
    examples = {split: file.name for file in reversed(files) if (split := split_of(file.name))}
    if len(examples) > 1:
        raise ValueError(
            f"{path} holds more than one split ({', '.join(sorted(examples.values()))}); choose with a glob, "
            f"or pass {os.path.join(path, '**')!r} to mix them"
        )


def _warn_of_lists(path: str, lists: Sequence[File], classes: Sequence[str]) -> None:
    names = sorted(file.name for file in lists if "/" not in file.name)
    if names and (len(classes) < 2 or any(map(split_of, classes))):
        warnings.warn(
            f"{path} is packed as a folder of images with the classes {classes[:5]}; if the labels are in "
            f"{' or '.join(names[:3])}, pack that file",
            stacklevel=6,
        )
