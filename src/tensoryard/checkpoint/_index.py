"""The index: the part that says what a checkpoint holds, and where its bytes are."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch

from tensoryard.checkpoint._boxes import Shape
from tensoryard.checkpoint._collector import collector_paused
from tensoryard.checkpoint._derived import Derived, sources_of
from tensoryard.checkpoint._layout import ROOT, SEQUENCES, WITH_TENSOR, Entry, Layout, TensorType, Variant
from tensoryard.checkpoint._shards import Region
from tensoryard.errors import CorruptError, SchemaError
from tensoryard.format import (
    RESERVED_PREFIX,
    NewTensor,
    PartEntry,
    bytes_of,
    committed_files,
    dtype_of,
    from_tree,
    open_parts,
    to_tree,
    write_part,
)
from tensoryard.storage import Storage

KIND = "checkpoint"
CHUNK_BYTES = 16 << 20  # A reader holds whole chunks, so this bounds its memory.
_FEW_CHUNKS = 4  # To look at each of these is quicker than to search them with arrays.
HASH_BYTES = 16
_LAYOUT, _CHUNKS, _BOXES, _HASHES = (RESERVED_PREFIX + n for n in ("layout", "chunks", "boxes", "hashes"))
_INDEX_BLOCK_BYTES = 1 << 20


@dataclass(slots=True)
class Chunk:
    """A box of a stored tensor, which lies in one piece in one part."""

    tensor: int
    offsets: Shape
    sizes: Shape


@dataclass(slots=True)
class PlacedChunk:
    part: int
    start: int  # Counted from the end of the part's header.
    offsets: Shape
    sizes: Shape


@dataclass
class ChunkTable:
    """Many chunks as arrays, sorted by their tensors."""

    tensors: np.ndarray
    boxes: np.ndarray  # Flat: each chunk's offsets and then its sizes.
    order: np.ndarray  # For each chunk, its place in the order in which they are written.

    @staticmethod
    def of(chunks: Sequence[Chunk]) -> ChunkTable:
        tensors = np.array([chunk.tensor for chunk in chunks], np.int64)
        order = np.argsort(tensors, kind="stable")
        in_order = map(chunks.__getitem__, order.tolist())
        boxes = np.fromiter(chain.from_iterable((*c.offsets, *c.sizes) for c in in_order), np.int64)
        return ChunkTable(tensors[order], boxes, order)

    def rows(self, places: np.ndarray) -> np.ndarray:
        """Each chunk's tensor, part and start. `places` has the last two, in the order of writing."""
        return np.column_stack([self.tensors, self.sorted(places)])

    def sorted(self, as_written: np.ndarray) -> np.ndarray:
        return as_written.take(self.order, axis=0)


@dataclass
class Index:
    """Everything that a reader needs to find a value."""

    storage: Storage
    parts: Sequence[PartEntry]
    layout: Layout
    rows: np.ndarray  # These two are a ChunkTable's.
    boxes: np.ndarray
    where: str  # The checkpoint, as messages name it.
    hashes: bytes = b""  # Of each row's chunk, if the save was incremental.
    is_foreign: bool = False  # The parts are someone else's files, without checksums.
    root: int = ROOT  # The entry that is loaded.
    derived: dict[int, Derived] = field(default_factory=dict)  # The layout's tensors that have no chunks.
    last_computed: dict[int, torch.Tensor] = field(default_factory=dict)  # An export reads it bit by bit.

    def stored_sources(self, tensor: int) -> list[int]:
        """The stored tensors that a tensor is made of, which for most is itself."""
        if tensor not in self.derived:
            return [tensor]
        sources = dict.fromkeys(sources_of(self.derived[tensor]))
        return [stored for source in sources for stored in self.stored_sources(source)]

    @cached_property
    def _first_rows(self) -> list[int]:
        return np.searchsorted(self.rows[:, 0], np.arange(len(self.layout.tensors) + 1)).tolist()

    @cached_property
    def _first_boxes(self) -> list[int]:
        widths = np.array([2 * len(tensor.shape) for tensor in self.layout.tensors], np.int64)
        return [0, *np.cumsum(np.diff(self._first_rows) * widths).tolist()]

    def only_chunk_at(self, tensor: int, region: Region) -> tuple[int, int] | None:
        """The part and start of a tensor's chunk, if it has just one, and that is exactly `region`."""
        row, (rows, boxes) = self._first_rows[tensor], self._views
        box = boxes[self._first_boxes[tensor] : self._first_boxes[tensor + 1]]
        if self._first_rows[tensor + 1] == row + 1 and tuple(box) == region.offsets + region.sizes:
            return rows[row, 1], rows[row, 2]
        return None

    def chunks_over(self, tensor: int, offsets: Shape, sizes: Shape) -> list[PlacedChunk]:
        """The chunks that may overlap a box."""
        first, stop, ndim = self._first_rows[tensor], self._first_rows[tensor + 1], len(sizes)
        where = slice(self._first_boxes[tensor], self._first_boxes[tensor + 1])
        if stop - first <= _FEW_CHUNKS:
            rows, numbers = self._views[0], self._views[1][where].tolist()
            boxes = [numbers[2 * ndim * n : 2 * ndim * (n + 1)] for n in range(stop - first)]
            return [
                PlacedChunk(rows[row, 1], rows[row, 2], tuple(box[:ndim]), tuple(box[ndim:]))
                for row, box in enumerate(boxes, first)
            ]
        starts, lengths = np.hsplit(self.boxes[where].reshape(stop - first, 2 * ndim), 2)
        overlap = ((starts < np.add(offsets, sizes)) & (starts + lengths > offsets)).all(1)
        found = zip(
            self.rows[first:stop][overlap].tolist(), starts[overlap].tolist(), lengths[overlap].tolist()
        )
        return [PlacedChunk(part, start, tuple(at), tuple(size)) for (_, part, start), at, size in found]

    @cached_property
    def _views(self) -> tuple[Any, Any]:
        return self.rows.data, self.boxes.data

    def damaged(self, cause: str) -> CorruptError:
        return CorruptError(f"the index of {self.where} is damaged: {cause}; restore it from a copy")


def write_index(
    storage: Storage, name: str, layout: Layout, chunks: ChunkTable, places: np.ndarray, hashes: bytes = b""
) -> PartEntry:
    text = _layout_text(layout)
    arrays = {_LAYOUT: np.frombuffer(text, np.uint8), _CHUNKS: chunks.rows(places), _BOXES: chunks.boxes}
    if hashes:
        arrays[_HASHES] = chunks.sorted(np.frombuffer(hashes, np.uint8).reshape(-1, HASH_BYTES))
    new = [NewTensor(key, dtype_of(a.dtype), a.shape, [bytes_of(a)]) for key, a in arrays.items()]
    return write_part(storage, name, new, _INDEX_BLOCK_BYTES)


@collector_paused()
def _layout_text(layout: Layout) -> bytes:
    holders: dict[frozenset[int], int] = {}
    entries = []
    for entry in layout.entries:
        numbered = [(holders.setdefault(v.holders, len(holders)), v.kind, v.detail) for v in entry.variants]
        entries.append((entry.parent, key_tree(entry.key), numbered))
    tensors = [(tensor.dtype.name, tensor.shape) for tensor in layout.tensors]
    return to_json({"holders": list(map(sorted, holders)), "entries": entries, "tensors": tensors})


def read_index(storage: Storage, content: dict[str, Any], parts: Sequence[PartEntry]) -> Index:
    """The index of a committed checkpoint, whose manifest has `content` and `parts`."""
    (part,) = open_parts(storage, [parts[content["index"]]], mapped=False)
    data = memoryview(bytearray(part.entry["data_size"]))
    with committed_files():
        storage.read_ranges([part.range(0, data)])
    part.check(0, data)
    try:
        text, rows, boxes = (
            data[part.tensors[name].start : part.tensors[name].stop] for name in (_LAYOUT, _CHUNKS, _BOXES)
        )
        layout = _parse_layout(bytes(text), content["world_size"])
        table = np.frombuffer(rows, np.int64).reshape(-1, 3)
        index = Index(storage, parts, layout, table, np.frombuffer(boxes, np.int64), storage.where())
        if _HASHES in part.tensors:
            index.hashes = bytes(data[part.tensors[_HASHES].start : part.tensors[_HASHES].stop])
        if index._first_boxes[-1] != len(index.boxes) or not np.isin(table[:, 1], range(len(parts))).all():
            raise ValueError("its chunks do not fit its tensors and parts")
    except (ValueError, LookupError, TypeError, RecursionError, SchemaError) as error:
        raise part.damaged(f"its index is malformed ({error!r})") from None
    return index


@collector_paused()
def _parse_layout(text: bytes, world_size: int) -> Layout:
    document = json.loads(text)
    holders = dict(enumerate(map(frozenset, document["holders"])))
    type_of = cache(lambda dtype, *shape: TensorType(dtype_of(dtype), shape))  # Layers repeat.
    tensors = [type_of(dtype, *shape) for dtype, shape in document["tensors"]]
    entries, lengths = [], []
    for number, (parent, key, stored) in enumerate(document["entries"]):
        if not -1 <= parent < number or not stored:
            raise ValueError(f"entry {number} has no value, or a wrong parent")
        variants = []
        for ranks, kind, detail in stored:
            if kind in WITH_TENSOR and not 0 <= detail < len(tensors):
                raise ValueError(f"entry {number} refers to a tensor that is not listed")
            if kind in SEQUENCES:
                lengths.append((number, detail))
            variants.append(Variant(holders[ranks], kind, detail))
        entries.append(Entry(parent, key_of(key), variants))
    layout = Layout(world_size, entries, tensors)
    if not entries or not all(place in layout.children(n) for n, size in lengths for place in range(size)):
        raise ValueError("an entry is missing")
    return layout


def key_tree(key: Any, path: tuple[Any, ...] = ()) -> Any:
    """A dict's key as JSON can hold it."""
    if type(key) is str and key.isascii():
        return key
    return to_tree({key: None}, path=path[:-1])[1]


def key_of(tree: Any) -> Any:
    return tree if type(tree) is str else from_tree(tree)


def to_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), check_circular=False).encode()
