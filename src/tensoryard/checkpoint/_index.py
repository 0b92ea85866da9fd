"""The index: the part that says what a checkpoint holds, and where. See docs/checkpoint-format.md."""

from __future__ import annotations

import json
from collections.abc import Container, Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from tensoryard.checkpoint._boxes import Shape
from tensoryard.checkpoint._kinds import SEQUENCES, WITH_TENSOR
from tensoryard.errors import SchemaError
from tensoryard.format import (
    RESERVED_PREFIX,
    KeyPath,
    NewTensor,
    PartEntry,
    PartSet,
    bytes_of,
    dtype_of,
    from_tree,
    write_part,
)
from tensoryard.storage import Storage

KIND = "checkpoint"
CHUNK_BYTES = 16 << 20  # A reader holds whole chunks, so this bounds its memory.
_LAYOUT, _CHUNKS, _BOXES = (RESERVED_PREFIX + name for name in ("layout", "chunks", "boxes"))
_INDEX_BLOCK_BYTES = 1 << 20

Chunk = tuple[int, str, Shape, Shape]  # The stored tensor's number and name, then the offsets and sizes.
Variant = Sequence[Any]  # One value of a key: the number of the set of its holders, its kind and its detail.


def unique_name(name: str, taken: Container[str] | dict[str, Any]) -> str:
    while name in taken:
        name = f"{name}#{len(taken)}"  # type: ignore[arg-type]
    return name


class Layout:
    """The keys of all ranks' states, merged."""

    def __init__(self, world_size: int) -> None:
        self.world_size = world_size
        self.entries: list[tuple[int, Any, list[Variant]]] = []  # The parent's number, the key, the values.
        self.tensors: list[tuple[str, Shape]] = []
        self._holders: dict[tuple[int, ...], int] = {}

    def holders_number(self, ranks: Iterable[int]) -> int:
        return self._holders.setdefault(tuple(ranks), len(self._holders))

    def write(self, storage: Storage, name: str, chunks: Sequence[Chunk], places: np.ndarray) -> PartEntry:
        """Write the index. `places` has a row for each chunk: the number of its part, and its start there."""
        document = {
            "holders": list(map(sorted, self._holders)),
            "entries": self.entries,
            "tensors": self.tensors,
        }
        text = json.dumps(document, separators=(",", ":"), check_circular=False).encode()
        tensors = np.array([chunk[0] for chunk in chunks], np.int64)
        order = np.argsort(tensors, kind="stable")
        boxes = chain.from_iterable(chain.from_iterable(chunks[place][2:] for place in order.tolist()))
        arrays = {
            _LAYOUT: np.frombuffer(text, np.uint8),
            _CHUNKS: np.column_stack([tensors, places])[order],
            _BOXES: np.fromiter(boxes, np.int64),
        }
        new = [
            NewTensor(key, dtype_of(array.dtype), array.shape, [bytes_of(array)])
            for key, array in arrays.items()
        ]
        return write_part(storage, name, new, _INDEX_BLOCK_BYTES)


class Index:
    """A committed checkpoint. `content` and `parts` are its manifest's."""

    def __init__(self, storage: Storage, content: dict[str, Any], parts: Sequence[PartEntry]) -> None:
        self.storage, self.parts = storage, parts
        self.world_size: int = content["world_size"]
        files = PartSet(storage, [parts[content["index"]]])
        (part,) = files.open([0])
        self.damaged = part.damaged
        data = files.read(0, 0, part.entry["data_size"])
        try:
            layout, chunks, boxes = (
                bytes(data[part.tensors[name].start : part.tensors[name].stop])
                for name in (_LAYOUT, _CHUNKS, _BOXES)
            )
            self._parse(json.loads(layout), np.frombuffer(chunks, np.int64), np.frombuffer(boxes, np.int64))
        except (ValueError, LookupError, TypeError, RecursionError, SchemaError) as error:
            raise self.damaged(f"its index is malformed ({error!r})") from None

    def _parse(self, layout: dict[str, Any], chunks: np.ndarray, boxes: np.ndarray) -> None:
        self.holders = [frozenset(ranks) for ranks in layout["holders"]]
        dtypes = {name: dtype_of(name) for name in {name for name, _ in layout["tensors"]}}
        self.dtypes = [dtypes[name] for name, _ in layout["tensors"]]
        self.shapes: list[Shape] = [tuple(shape) for _, shape in layout["tensors"]]
        self.parents: list[int] = []
        self.keys: list[Any] = []
        self.variants: list[list[Variant]] = []
        self._children: dict[int, dict[Any, int]] = {}
        lengths = []
        for number, (parent, key, variants) in enumerate(layout["entries"]):
            if not -1 <= parent < number:
                raise ValueError(f"entry {number} has the parent {parent}")
            for holders, kind, detail in variants or [()]:
                if kind in SEQUENCES:
                    lengths.append((number, detail))
                if not 0 <= holders < len(self.holders) or (
                    kind in WITH_TENSOR and not 0 <= detail < len(self.shapes)
                ):
                    raise ValueError(f"entry {number} refers to ranks or a tensor that are not listed")
            key = key if type(key) is str else from_tree(key)
            self.parents.append(parent)
            self.keys.append(key)
            self.variants.append(variants)
            self._children.setdefault(parent, {})[key] = number
        if not self.parents or not all(
            place in self.children(n) for n, size in lengths for place in range(size)
        ):
            raise ValueError("an entry is missing")
        chunks = chunks.reshape(-1, 3)
        firsts = np.searchsorted(chunks[:, 0], np.arange(len(self.shapes) + 1))
        widths = np.array([2 * len(shape) for shape in self.shapes], np.int64)
        self._first_boxes: list[int] = np.concatenate([[0], np.cumsum(np.diff(firsts) * widths)]).tolist()
        if self._first_boxes[-1] != len(boxes) or not np.isin(chunks[:, 1], range(len(self.parts))).all():
            raise ValueError("its chunks do not fit its tensors and parts")
        self._first_chunks: list[int] = firsts.tolist()
        self._places, self._boxes = chunks[:, 1:], boxes

    def children(self, number: int) -> dict[Any, int]:
        return self._children.get(number, {})

    def path(self, number: int) -> KeyPath:
        keys = []
        while number > 0:
            keys.append(self.keys[number])
            number = self.parents[number]
        return tuple(reversed(keys))

    def holders_of(self, number: int) -> frozenset[int]:
        """The ranks that saved any value under an entry's key."""
        first, *others = (self.holders[variant[0]] for variant in self.variants[number])
        return first.union(*others) if others else first

    def chunks_over(self, tensor: int, offsets: Shape, sizes: Shape) -> list[tuple[list[int], list[int]]]:
        """The chunks that may overlap a box: each one's part and start, and its offsets then sizes."""
        first, stop = self._first_chunks[tensor : tensor + 2]
        boxes = self._boxes[self._first_boxes[tensor] : self._first_boxes[tensor + 1]]
        if stop - first == 1:
            return [(self._places[first].tolist(), boxes.tolist())]
        boxes = boxes.reshape(stop - first, 2 * len(sizes))
        starts, lengths = np.hsplit(boxes, 2)
        overlap = ((starts < np.add(offsets, sizes)) & (starts + lengths > offsets)).all(1)
        return list(zip(self._places[first:stop][overlap].tolist(), boxes[overlap].tolist()))
