"""Python objects as sources: map-style datasets and iterables."""

from __future__ import annotations

import io
import pickle
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, count, cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tensoryard.errors import SchemaError
from tensoryard.fields import Schema
from tensoryard.format import DType, dtype_of, host_array
from tensoryard.packing.sources._infer import (
    SAMPLE_RECORDS,
    as_record,
    infer_schema,
    is_tv_tensor,
    readable,
    with_names,
)
from tensoryard.packing.sources._sink import Sink
from tensoryard.packing.sources._source import (
    NO_CHOICES,
    PIECE_BYTES,
    About,
    Choices,
    Source,
    Workers,
    ranges_by_count,
    spread,
)
from tensoryard.packing.sources._values import takes_files
from tensoryard.table import Record

_ITEMS_TO_READ_TWICE = 24  # A fair flip gives them all twice alike once in 16 million packs.


@contextmanager
def seeded(*numbers: int) -> Iterator[None]:
    """Seed the global generators for a while, or forked workers would all draw the same numbers."""
    seed = hash(numbers) % 2**32
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def _type_name(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def _chosen(item: Any, choices: Choices) -> Any:
    """An item's record. The function of `map` gets the item as it is."""
    if choices.fields is None:
        return item if choices.has_map else as_record(item)
    record = with_names(as_record(item))
    if record.keys().isdisjoint(choices.fields):
        raise SchemaError(f"field {choices.fields[0]!r} is missing; its fields are {list(record)}")
    return {name: record[name] for name in choices.fields if name in record}


def _has_transform(dataset: Any) -> bool:
    """Also inside a Subset or a ConcatDataset, and as Hugging Face's `with_transform` leaves it."""
    if any(getattr(dataset, name, None) for name in ("transform", "transforms", "target_transform")):
        return True
    if isinstance(dataset, torch.utils.data.ConcatDataset):
        return any(map(_has_transform, dataset.datasets))
    if isinstance(format := getattr(dataset, "format", None), dict) and format.get("type") == "custom":
        return True
    inner = getattr(dataset, "dataset", dataset)
    return inner is not dataset and _has_transform(inner)


def _files_of(dataset: Any) -> Sequence[tuple[str, int]] | None:
    """The paths and labels of an ImageFolder of torchvision that does nothing but decode them."""
    if isinstance(dataset, torch.utils.data.Subset) and type(dataset).__module__.startswith("torch."):
        files = _files_of(dataset.dataset)
        return files and [files[index] for index in dataset.indices]
    functions = getattr(type(dataset), "__getitem__", None), getattr(dataset, "loader", None)
    is_stock = all(getattr(one, "__module__", "") == "torchvision.datasets.folder" for one in functions)
    return dataset.samples if is_stock and not _has_transform(dataset) else None


class DatasetSource(Source):
    def __init__(self, dataset: Any, choices: Choices) -> None:
        self._dataset, self._choices, self._length = dataset, choices, len(dataset)
        self._files = None if choices.has_map else _files_of(dataset)
        classes = getattr(dataset, "classes", None)  # As torchvision's datasets have.
        is_named = isinstance(classes, list | tuple) and all(isinstance(name, str) for name in classes)
        metadata = {"classes": classes} if is_named else {}
        self.about = About("a dataset", self._length, metadata=metadata, user_code="a dataset object")

    def _record(self, index: int) -> Record:
        if self._files:
            path, label = self._files[index]
            return _chosen((Path(path), label), self._choices)
        return _chosen(self._dataset[index], self._choices)

    def fingerprint(self) -> Any:
        return {"type": _type_name(self._dataset), "length": self._length}

    def infer_schema(self) -> Schema:
        sample = spread(self._length, SAMPLE_RECORDS)
        with seeded(torch.initial_seed()):
            return infer_schema(readable(partial(self._record, index) for index in sample))

    def pieces(self, schema: Schema) -> Iterable[range]:
        return ranges_by_count(self._length)

    def read(self, piece: range, sink: Sink) -> None:
        if piece.start == 0 and _has_transform(self._dataset):
            self._refuse_random_items()
        with seeded(sink.reading.seed, piece.start):
            for index in piece:
                sink.put(f"item {index}", partial(self._record, index))

    def _refuse_random_items(self) -> None:
        with seeded(0):
            for index in islice(cycle(spread(self._length, _ITEMS_TO_READ_TWICE)), _ITEMS_TO_READ_TWICE):
                try:
                    once, again = (_pickled(self._record(index)) for _ in range(2))
                except Exception:
                    continue  # Packing reports a bad item by name.
                if once != again:
                    raise ValueError(
                        f"the dataset has a transform, and two reads of item {index} differ, so one random "
                        "draw would be stored for all epochs; pack it with transform=None and give the steps "
                        "to the loader, or, if one draw is meant, pack (dataset[i] for i in "
                        "range(len(dataset)))"
                    )


class _Freezer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # torch's own way keeps the device, and all of a view's storage; but also the type of an annotation.
        if isinstance(value, torch.Tensor) and not is_tv_tensor(value):
            return DType.tensor, (dtype_of(value.dtype), host_array(value))
        return NotImplemented


def _pickled(record: Any) -> bytes:
    """The same bytes for equal records, whichever of their objects are shared."""
    pickler = _Freezer(file := io.BytesIO())
    pickler.fast = True
    pickler.dump(record)
    return file.getvalue()


def _frozen(item: Any, choices: Choices) -> bytes | str:
    """A copy that the iterable cannot change any more, or the reason why there is none."""
    try:
        _Freezer(file := io.BytesIO()).dump(_chosen(item, choices))
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return file.getvalue()


def _thawed(number: int, frozen: bytes | str) -> Record:
    if isinstance(frozen, str):
        raise SchemaError(f"item {number} cannot be read ({frozen})")
    return pickle.loads(frozen)


class IterableSource(Source):
    """Iterated once, in this process. Only images and `map` make it worth sending items to workers."""

    about = About("an iterable", user_code="an iterable", is_one_shot=True)

    def __init__(self, iterable: Iterable[Any], choices: Choices) -> None:
        self._items, self._choices = iter(iterable), choices
        self._sample: list[bytes | str] = []
        self._type = _type_name(iterable)

    def __reduce__(self) -> tuple[Any, ...]:
        return IterableSource, ((), NO_CHOICES)  # Its pieces carry their items, and the iterator stays here.

    def fingerprint(self) -> Any:
        return {"type": self._type}

    def workers(self, schema: Schema) -> Workers:
        has_work = self._choices.has_map or any(map(takes_files, schema.values()))
        return "processes" if has_work else "caller"

    def first_pieces(self, schema: Schema) -> Iterator[tuple[int, list[bytes | str]]]:
        """Items are kept for `pieces`, which bounds how many there can be."""
        size = 0
        for number in count():
            if number == len(self._sample):
                self._sample += [_frozen(item, self._choices) for item in islice(self._items, 1)]
            if number == len(self._sample):
                return
            yield number, self._sample[number : number + 1]
            if (size := size + len(self._sample[number])) > PIECE_BYTES:
                return

    def infer_schema(self) -> Schema:
        pieces = islice(self.first_pieces({}), SAMPLE_RECORDS)
        return infer_schema(readable(partial(_thawed, number, frozen) for number, (frozen,) in pieces))

    def pieces(self, schema: Schema) -> Iterator[tuple[int, Sequence[bytes | str]] | None]:
        if self.workers(schema) == "caller":
            yield None
            return
        first, size, piece = 0, 0, []
        for frozen in chain(self._sample, (_frozen(item, self._choices) for item in self._items)):
            piece.append(frozen)
            size += len(frozen)
            if size > PIECE_BYTES // 2 or len(piece) >= SAMPLE_RECORDS + first // 8:
                yield first, piece
                first, size, piece = first + len(piece), 0, []
        yield first, piece

    def read(self, piece: tuple[int, Sequence[bytes | str]] | None, sink: Sink) -> None:
        first, items = piece or (0, self._sample)
        for number, frozen in enumerate(items, first):
            sink.put(f"item {number}", partial(_thawed, number, frozen))
        if piece is None:
            for number, item in enumerate(self._items, len(items)):
                sink.put(f"item {number}", partial(_chosen, item, self._choices))
