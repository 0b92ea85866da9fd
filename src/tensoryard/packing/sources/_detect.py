"""Telling what kind of source the user has given, and applying what they chose."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from tensoryard.packing.sources._datasets import DatasetSource, IterableSource
from tensoryard.packing.sources._formats import MEDIA, Priority, format_of
from tensoryard.packing.sources._mapped import Mapped
from tensoryard.packing.sources._paths import source_at
from tensoryard.packing.sources._relabelled import LabelNames, Relabelled
from tensoryard.packing.sources._source import NO_CHOICES, Choices, Described, Source
from tensoryard.packing.sources._table import TableSource
from tensoryard.table import Table


def source_of(source: Any, choices: Choices = NO_CHOICES) -> Source:
    if isinstance(source, Source):
        return source
    if isinstance(source, Described):
        return source.open(choices)
    if isinstance(source, str | os.PathLike):
        return source_at(os.path.expanduser(os.fsdecode(source)), choices)
    if isinstance(source, Table):
        return TableSource(source)
    if _is_hugging_face(source, "Dataset") and source.format["type"] != "custom":  # Or it has a transform.
        from tensoryard.packing.sources._hugging_face import HuggingFaceSource

        return HuggingFaceSource(source, choices)
    if _is_hugging_face(source, "DatasetDict") or _is_hugging_face(source, "IterableDatasetDict"):
        raise TypeError(f"pack takes one split of a DatasetDict; choose among {list(source)}")
    if isinstance(source, Mapping):
        raise TypeError("pack takes records, not a dict; write columns with TableWriter.put_batch")
    _refuse_lookalikes(source, choices)
    indexable = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    if indexable and not isinstance(source, torch.utils.data.IterableDataset):
        return DatasetSource(source, choices)
    if isinstance(source, Iterable):
        return IterableSource(source, choices)
    raise TypeError(f"pack takes a path, a map-style dataset or an iterable; got {type(source).__name__}")


def rewritten(source: Source, choices: Choices, function: Callable[[Any], Any] | None) -> Source:
    """The classes number the source's labels if it names them, and else those that `function` gives."""
    names_classes = "classes" in source.about.metadata
    if names_classes and choices.classes is not None:
        source = Relabelled(source, choices)
    elif names_classes and choices.keeps_names:
        source = LabelNames(source)
    if function is not None:
        source = Mapped(source, function, choices)
    return source if names_classes or choices.classes is None else Relabelled(source, choices)


def _refuse_lookalikes(source: Any, choices: Choices) -> None:
    """These can be indexed, but their items are not the records that the user means."""
    kind = type(source)
    if hasattr(kind, "columns") and (hasattr(kind, "__dataframe__") or hasattr(kind, "__arrow_c_stream__")):
        raise TypeError(
            f"pack takes records, not the columns of a {kind.__name__}; save it as a Parquet file and pack "
            "that, or pass its rows as dicts"
        )
    first = next(iter(source), None) if kind in (list, tuple, set) else None
    name = os.fsdecode(first) if isinstance(first, str | os.PathLike) else ""
    known = format_of(name)
    if known and known not in MEDIA and known.priority != Priority.TOKENS and not choices.has_map:
        raise TypeError(
            f"pack takes one path, not a {kind.__name__} of files like {name!r}; name them with a glob or "
            "braces, as in 's-*.tar' or '{a,b}.tar'. To store the names themselves, put each in a dict"
        )


def _is_hugging_face(source: Any, name: str) -> bool:
    # It is never imported here, and many projects have a `datasets` of their own.
    return "datasets.arrow_dataset" in sys.modules and type(source) is getattr(sys.modules["datasets"], name)
