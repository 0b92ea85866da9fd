"""A checkpoint's tensors, under the names and with the dtypes that an export gives them."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import chain
from typing import NamedTuple

import torch

from tensoryard.checkpoint._boxes import origin, slabs
from tensoryard.checkpoint._index import CHUNK_BYTES, Index
from tensoryard.checkpoint._layout import SEQUENCES, SUBCLASS, TENSORS, TensorType
from tensoryard.checkpoint._shards import stream_bytes
from tensoryard.checkpoint._subclasses import class_name
from tensoryard.checkpoint.export._folder import WeightFile, shards_of, write_file, write_folder
from tensoryard.checkpoint.huggingface import Publication, Tracer, publications
from tensoryard.checkpoint.load import (
    FROM_ITEMS,
    LoadOptions,
    Reads,
    WholeState,
    new_tensor,
    scale_beside,
)
from tensoryard.errors import MismatchError, SchemaError
from tensoryard.format import DType, KeyPath, path_text, safetensors_header
from tensoryard.storage import Buffer, Repeatable, Storage


class Exported(NamedTuple):
    source: str  # The checkpoint that was read.
    files: list[str]
    tensors: int
    bytes: int
    left_out: list[str]  # Keys whose values are not tensors.
    per_rank: list[str]  # Buffers of which the lowest rank's copy was taken.


@dataclass(frozen=True)
class ExportOptions:
    load: LoadOptions  # Its `rename` is for the names that are written.
    dtype: DType | None
    keep_dtype: Sequence[str]


class _Weight(NamedTuple):
    name: str
    tensor: int
    type: TensorType  # As it is written.


class Weights:
    """The tensors under an index's root, named by the rest of their paths joined by dots."""

    def __init__(self, index: Index, options: ExportOptions) -> None:
        self._index, self._state, self._options = index, WholeState(index), options
        self._found: list[tuple[str, int]] = []
        self._parameters: set[int] = set()
        self._left_out: list[str] = []
        self._kept_patterns: set[str] = set()
        key = options.load.key
        self._collect(index.root, (), key or "state")
        if not self._found:
            raise SchemaError(f"{index.where} has no tensors{f' under {key!r}' if key else ''}")
        _check_distinct([name for name, _ in self._found], "export a key that holds only one of them")

    def _collect(self, number: int, path: KeyPath, root_name: str) -> None:
        variants, name = self._index.layout.variants(number), ".".join(map(str, path)) or root_name
        kinds = {variant.kind for variant in variants}
        if kinds.isdisjoint({*FROM_ITEMS, *SEQUENCES, *TENSORS, SUBCLASS}):
            self._left_out.append(path_text(path))
            return
        if (len(variants) > 1 or SUBCLASS in kinds) and self._options.load.new_name(name) is None:
            return
        if SUBCLASS in kinds:
            what = class_name(next(variant.detail for variant in variants if variant.kind == SUBCLASS))
            raise SchemaError(f"{name!r} is a {what}, which safetensors cannot hold; save it dequantized")
        variant = self._state.variant(number)
        if variant.kind in TENSORS:
            self._found.append((name, variant.detail))
            if variant.kind != "buffer":
                self._parameters.add(variant.detail)
        for key, child in self._index.layout.children(number).items():
            if variant.kind in FROM_ITEMS or (variant.kind in SEQUENCES and key in range(variant.detail)):
                self._collect(child, (*path, key), root_name)

    def write_file(self, storage: Storage, name: str) -> Exported:
        """The names are the state's own, and tied tensors are written under each of them."""
        weights = self._weights(Publication(dict(self._found)))
        self._check_patterns()
        file = self._file(weights)
        write_file(storage, name, file)
        return self._result([name], len(weights), file.size)

    def write_folder(self, storage: Storage, most_bytes: int) -> Exported:
        folders = [(publication, self._weights(publication)) for publication in self._publications()]
        self._check_patterns()
        names, size = [], 0
        for publication, weights in folders:
            sizes = [weight.type.nbytes for weight in weights]
            # peft reads no shards.
            shards = shards_of(sizes, most_bytes if publication.stem == "model" else sum(sizes))
            files = [self._file([weights[place] for place in shard]) for shard in shards]
            folder = storage.subfolder(publication.folder) if publication.folder else storage
            metadata = publication.metadata | {"total_size": sum(sizes)}
            written = write_folder(folder, publication.stem, files, metadata, publication.files)
            names += [f"{publication.folder}/{name}".lstrip("/") for name in written]
            size += sum(file.size for file in files)
        return self._result(names, sum(len(weights) for _, weights in folders), size)

    def _publications(self) -> list[Publication]:
        about = json.loads(self._index.layout.description(self._index.root) or "{}").get("")
        if about is None:
            first_names: dict[int, str] = {}  # Tied tensors are written once.
            for name, tensor in self._found:
                if self._options.load.new_name(name) is not None:
                    first_names.setdefault(tensor, name)
            return [Publication({name: tensor for tensor, name in first_names.items()})]
        tracer = Tracer(self._index)
        found = publications(about, dict(self._found), self._parameters, tracer, self._options.dtype)
        self._index = tracer.index(self._index.layout.entries)
        return found

    def _weights(self, publication: Publication) -> list[_Weight]:
        own_names: dict[int, list[str]] = {}
        for name, tensor in self._found:
            own_names.setdefault(tensor, []).append(name)
        weights = []
        for name, tensor in publication.tensors.items():
            if (written := self._options.load.new_name(name)) is None:
                continue
            stored, sources = self._index.layout.tensors[tensor], self._index.stored_sources(tensor)
            names = {name, written, *(own for source in sources for own in own_names[source])}
            patterns = {each for each in self._options.keep_dtype if any(fnmatchcase(n, each) for n in names)}
            self._kept_patterns |= patterns
            if not patterns and publication.in_float32.isdisjoint(sources):
                stored = self._converted(name, tensor)
            weights.append(_Weight(written, tensor, stored))
        _check_distinct([weight.name for weight in weights], "rename must keep them apart")
        return weights

    def _converted(self, name: str, tensor: int) -> TensorType:
        stored, dtype = self._index.layout.tensors[tensor], self._options.dtype
        if dtype in (None, stored.dtype) or not stored.dtype.in_torch.is_floating_point:
            return stored
        if scale := scale_beside(self._index, tensor):
            raise MismatchError(
                f"{name!r} is {stored.dtype.name} with the scale {scale!r}, so converting it would not give "
                "its values; leave dtype out, or dequantize the model first"
            )
        return stored._replace(dtype=dtype or stored.dtype)

    def _check_patterns(self) -> None:
        if unused := [each for each in self._options.keep_dtype if each not in self._kept_patterns]:
            raise ValueError(
                f"keep_dtype has {unused[0]!r}, which matches no tensor; it must fit a whole name, such as "
                f"{self._found[-1][0]!r}, with * for any text"
            )

    def _result(self, files: list[str], tensors: int, size: int) -> Exported:
        return Exported(self._index.where, files, tensors, size, self._left_out, self._state.per_rank)

    def _file(self, weights: list[_Weight]) -> WeightFile:
        weights = sorted(weights, key=lambda weight: -weight.type.dtype.itemsize)  # Which keeps all aligned.
        described = [(weight.name, *weight.type) for weight in weights]
        header = safetensors_header(described, metadata={"format": "pt"})  # transformers asks for this.
        return WeightFile(
            [weight.name for weight in weights],
            Repeatable(lambda: chain([header], self._stream(weights))),
            len(header) + sum(weight.type.nbytes for weight in weights),
        )

    def _stream(self, weights: list[_Weight]) -> Iterator[Buffer]:
        def new_reads() -> Reads:
            return Reads(self._index, 'pass dtype="bfloat16", or name it in keep_dtype')

        reads, batch, size = new_reads(), list[torch.Tensor](), 0
        for _, tensor, (dtype, shape) in weights:
            for offsets, sizes in slabs(origin(shape), shape, CHUNK_BYTES // dtype.itemsize):
                values = new_tensor(TensorType(dtype, sizes))  # The heap would keep large ones once freed.
                batch.append(values)
                reads.add_box(tensor, offsets, values)
                if (size := size + values.nbytes) >= 2 * CHUNK_BYTES:
                    yield from _filled(reads, batch)
                    reads, batch, size = new_reads(), [], 0
        yield from _filled(reads, batch)


def _filled(reads: Reads, batch: list[torch.Tensor]) -> Iterator[Buffer]:
    reads.run()
    for values in batch:
        yield from stream_bytes(values)


def _check_distinct(names: list[str], remedy: str) -> None:
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise SchemaError(f"two tensors are named {name!r}; {remedy}")
