"""Telling what kind of source the user has given."""

from __future__ import annotations

import os
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from tensoryard.format import manifest_number, read_manifest, writer_of
from tensoryard.packing.sources._datasets import DatasetSource, IterableSource
from tensoryard.packing.sources._formats import FORMATS, IMAGES, LISTS, Format, format_of
from tensoryard.packing.sources._source import Source
from tensoryard.packing.sources._table import TableSource
from tensoryard.packing.sources._values import split_of
from tensoryard.storage import File, find, in_natural_order
from tensoryard.table import Table, table_of

_MOST_ILLUSTRATIONS = 16  # Images beside shards that are taken for those of a README.


def source_of(source: Any) -> Source:
    if isinstance(source, Source):
        return source
    if isinstance(source, str | os.PathLike):
        return _source_at(os.path.expanduser(os.fsdecode(source)))
    if isinstance(source, Table):
        return TableSource(source)
    if _is_hugging_face(source, "Dataset") and source.format["type"] != "custom":  # Or it has a transform.
        from tensoryard.packing.sources._hugging_face import HuggingFaceSource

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
    if format_of(name) not in (None, IMAGES):
        raise TypeError(
            f"pack takes one path, not a {kind.__name__} of files like {name!r}; name them with a glob or "
            "braces, as in 's-*.tar' or '{a,b}.tar'. To store the names themselves, put each in a dict"
        )


def _is_hugging_face(source: Any, name: str) -> bool:
    # It is never imported here, and many projects have a `datasets` of their own.
    return "datasets.arrow_dataset" in sys.modules and type(source) is getattr(sys.modules["datasets"], name)


def _source_at(path: str) -> Source:
    files, folder = find(path)
    tops = [file.name for file in files if "/" not in file.name]
    found: dict[Format, list[File]] = defaultdict(list)
    for file in files:
        name = file.name.lower()
        if folder and name.endswith(".safetensors") and writer_of(os.path.basename(name)):
            continue  # A part of a table, such as the one that this folder is being packed into.
        if kind := format_of(name):
            found[kind].append(file)
    if not found and folder and any(map(manifest_number, tops)):
        return TableSource(table_of(folder, read_manifest(folder)))
    if not found and ("dataset_dict.json" in tops or {"state.json", "dataset_info.json"} <= set(tops)):
        raise ValueError(
            f"{path} was written by save_to_disk; pass ty.pack what datasets.load_from_disk gives"
        )
    if not found:
        known = "; ".join(f"{kind.name} ({' '.join(kind.endings)})" for kind in FORMATS)
        raise ValueError(f"{path} holds no images or other files that pack knows by their ending: {known}")
    kind = _chosen(path, found, has_readme="readme.md" in map(str.lower, tops))
    if folder and kind is not IMAGES:
        found[kind].sort(key=in_natural_order)
        _check_one_split(path, found[kind])
    source = kind.source(found[kind])
    if kind is IMAGES:
        _warn_of_lists(path, found[LISTS], source.metadata().get("classes", []))
    return source


def _chosen(path: str, found: Mapping[Format, list[File]], has_readme: bool) -> Format:
    """Other files beside an image folder's images are ignored, and so are a README's pictures."""
    images = found.get(IMAGES, [])
    if len(images) > _MOST_ILLUSTRATIONS:
        return IMAGES
    first = min(kind.priority for kind in found)
    kinds = [kind for kind in FORMATS if kind in found and kind.priority == first]
    if images and has_readme and len(kinds) > 1:
        kinds.remove(IMAGES)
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
