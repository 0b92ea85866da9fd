"""Python objects as sources: map-style datasets and iterables."""

from __future__ import annotations

import io
import pickle
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, count, islice
from typing import Any

import numpy as np
import torch

from tensoryard.errors import SchemaError
from tensoryard.fields import Schema
from tensoryard.format import DType, dtype_of, host_array
from tensoryard.packing.sources._infer import SAMPLE_RECORDS, as_record, infer_schema, readable, with_names
from tensoryard.packing.sources._shards import check_fields
from tensoryard.packing.sources._sink import Sink
from tensoryard.packing.sources._source import (
    NO_CHOICES,
    PIECE_BYTES,
    Choices,
    Source,
    ranges_by_count,
    spread,
)
from tensoryard.table import Record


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
    check_fields(record, choices.fields, all_fields=False)
    return {name: record[name] for name in choices.fields}


class DatasetSource(Source):
    format = "a dataset"
    has_exact_fingerprint = needs_schema = False
    seed: int

    def __init__(self, dataset: Any, choices: Choices) -> None:
        self._dataset, self.choices, self.seed = dataset, choices, torch.initial_seed()
        self._length = self.inputs = len(dataset)

    def _record(self, index: int) -> Record:
        return _chosen(self._dataset[index], self.choices)

    def fingerprint(self) -> Any:
        return {"type": _type_name(self._dataset), "length": self._length}

    def metadata(self) -> dict[str, Any]:
        classes = getattr(self._dataset, "classes", None)  # As torchvision's datasets have.
        named = isinstance(classes, list | tuple) and all(isinstance(name, str) for name in classes)
        return {"classes": classes} if named else {}

    def needs_this_process(self, schema: Schema | None) -> bool:
        return False  # Not even to infer: handles that a dataset opens lazily must not be shared by a fork.

    def infer_schema(self) -> Schema:
        sample = spread(self._length, SAMPLE_RECORDS)
        with seeded(self.seed):
            return infer_schema(readable(partial(self._record, index) for index in sample))

    def pieces(self, schema: Schema) -> Iterable[range]:
        return ranges_by_count(self._length)

    def read(self, piece: range, sink: Sink) -> None:
        with seeded(self.seed, piece.start):
            for index in piece:
                sink.put(f"item {index}", partial(self._record, index))


class _Freezer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):  # torch's own way keeps the device, and all of a view's storage.
            return DType.tensor, (dtype_of(value.dtype), host_array(value))
        return NotImplemented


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

    format = "an iterable"
    has_exact_fingerprint = needs_schema = False
    is_one_shot = True

    def __init__(self, iterable: Iterable[Any], choices: Choices) -> None:
        self._items, self.choices = iter(iterable), choices
        self._sample: list[bytes | str] = []
        self._type = _type_name(iterable)

    def __reduce__(self) -> tuple[Any, ...]:
        return IterableSource, ((), NO_CHOICES)  # Its pieces carry their items, and the iterator stays here.

    def fingerprint(self) -> Any:
        return {"type": self._type}

    def needs_this_process(self, schema: Schema | None) -> bool:
        has_work = self.choices.has_map or any(field.takes_files for field in (schema or {}).values())
        return schema is None or not has_work

    def first_pieces(self, schema: Schema) -> Iterator[tuple[int, list[bytes | str]]]:
        """Items are kept for `pieces`, which bounds how many there can be."""
        size = 0
        for number in count():
            if number == len(self._sample):
                self._sample += [_frozen(item, self.choices) for item in islice(self._items, 1)]
            if number == len(self._sample):
                return
            yield number, self._sample[number : number + 1]
            if (size := size + len(self._sample[number])) > PIECE_BYTES:
                return

    def infer_schema(self) -> Schema:
        pieces = islice(self.first_pieces({}), SAMPLE_RECORDS)
        return infer_schema(readable(partial(_thawed, number, frozen) for number, (frozen,) in pieces))

    def pieces(self, schema: Schema) -> Iterator[tuple[int, Sequence[bytes | str]] | None]:
        if self.needs_this_process(schema):
            yield None
            return
        first, size, piece = 0, 0, []
        for frozen in chain(self._sample, (_frozen(item, self.choices) for item in self._items)):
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
                sink.put(f"item {number}", partial(_chosen, item, self.choices))
