"""Running a library's conversions on stand-ins, to learn where each stored value goes without reading any."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from tensoryard.checkpoint._boxes import Shape, origin
from tensoryard.checkpoint._derived import Computed, Derived, Piece
from tensoryard.checkpoint._index import Index
from tensoryard.checkpoint._layout import Entry, Layout, TensorType
from tensoryard.checkpoint._twins import on_meta
from tensoryard.format import dtype_of

aten = torch.ops.aten
_META, _CPU = torch.device("meta"), torch.device("cpu")


class Tracer:
    """Hands out stand-ins for an index's tensors, and numbers the tensors that are derived from them."""

    def __init__(self, index: Index) -> None:
        self._index, self.tensors = index, list(index.layout.tensors)
        self._derived = dict(index.derived)

    def stand_in(self, tensor: int) -> Traced:
        dtype, shape = self.tensors[tensor]
        whole = Piece(origin(shape), shape, tensor, origin(shape), tuple(range(len(shape))))
        return Traced(self, shape, dtype.in_torch, [whole] if all(shape) else [], tensor)

    def number(self, tensor: Traced) -> int:
        if tensor.number is None:
            tensor.number = self.add(tensor, tensor.pieces)
        return tensor.number

    def add(self, like: torch.Tensor, derived: Derived) -> int:
        self._derived[len(self.tensors)] = derived
        self.tensors.append(TensorType(dtype_of(like.dtype), tuple(like.shape)))
        return len(self.tensors) - 1

    def index(self, entries: list[Entry]) -> Index:
        """The index, with the derived tensors and `entries`."""
        layout = Layout(self._index.layout.world_size, entries, self.tensors)
        return replace(self._index, layout=layout, derived=self._derived)


class Traced(torch.Tensor):
    """Cuts, joins and transposes rearrange its pieces. Any other operation is kept, to run on real values."""

    tracer: Tracer
    pieces: list[Piece]
    number: int | None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, tracer: Tracer, shape: Shape, dtype: torch.dtype, pieces: list[Piece], number: int | None = None
    ) -> Traced:
        tensor: Any = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=_META)
        tensor.tracer, tensor.pieces, tensor.number = tracer, pieces, number
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Traced({self.dtype}, {tuple(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        result = _REARRANGEMENTS[operation](*args, **kwargs) if operation in _REARRANGEMENTS else None
        return _computed(operation, args, kwargs) if result is None else result

    def rearranged(self, shape: Sequence[int], pieces: list[Piece]) -> Traced:
        return Traced(self.tracer, tuple(shape), self.dtype, pieces)


def _with(values: Sequence[int], dim: int, value: int) -> Shape:
    return (*values[:dim], value, *values[dim + 1 :])


def _moved(piece: Piece, dim: int, distance: int) -> Piece:
    return piece._replace(offsets=_with(piece.offsets, dim, piece.offsets[dim] + distance))


def _narrow(tensor: Traced, dim: int, start: int, length: int) -> Traced:
    dim %= tensor.ndim
    offsets, sizes = _with(origin(tensor.shape), dim, start), _with(tuple(tensor.shape), dim, length)
    inside = filter(None, (piece.within(offsets, sizes) for piece in tensor.pieces))
    return tensor.rearranged(sizes, [_moved(piece, dim, -start) for piece in inside])


def _permute(tensor: Traced, dims: Sequence[int | None]) -> Traced:
    """None adds a dimension, and one that is not listed, which must be one long, is dropped."""

    def picked(values: Sequence[Any], new: Any) -> tuple[Any, ...]:
        return tuple(new if dim is None else values[dim] for dim in dims)

    pieces = [
        Piece(picked(offsets, 0), picked(sizes, 1), source, source_offsets, picked(source_dims, None))
        for offsets, sizes, source, source_offsets, source_dims in tensor.pieces
    ]
    return tensor.rearranged(picked(tensor.shape, 1), pieces)


def _transpose(tensor: Traced, dim0: int, dim1: int) -> Traced:
    dims = list(range(tensor.ndim))
    dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
    return _permute(tensor, dims)


def _squeeze(tensor: Traced, dim: int) -> Traced:
    return _permute(tensor, [n for n, size in enumerate(tensor.shape) if size != 1 or n != dim % tensor.ndim])


def _unsqueeze(tensor: Traced, dim: int) -> Traced:
    dim %= tensor.ndim + 1
    return _permute(tensor, [*range(dim), None, *range(dim, tensor.ndim)])


def _slice(tensor: Traced, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Traced | None:
    kept = range(tensor.shape[dim])[start:end]
    return _narrow(tensor, dim, kept.start, len(kept)) if step == 1 else None


def _select(tensor: Traced, dim: int, index: int) -> Traced:
    return _squeeze(_narrow(tensor, dim, range(tensor.shape[dim])[index], 1), dim)


def _split_with_sizes(tensor: Traced, sizes: Sequence[int], dim: int = 0) -> list[Traced] | None:
    if sum(sizes) != tensor.shape[dim]:
        return None
    return [_narrow(tensor, dim, start, size) for start, size in zip(accumulate(sizes, initial=0), sizes)]


def _split(tensor: Traced, size: int, dim: int = 0) -> list[Traced] | None:
    length = tensor.shape[dim]
    return _split_with_sizes(tensor, [min(size, length - start) for start in range(0, length, size)], dim)


def _cat(tensors: Sequence[Traced], dim: int = 0) -> Traced | None:
    dim %= tensors[0].ndim
    kinds = {(type(tensor), tensor.dtype, _with(tensor.shape, dim, 0)) for tensor in tensors}
    if len(kinds) > 1:
        return None
    *starts, length = accumulate((tensor.shape[dim] for tensor in tensors), initial=0)
    pieces = [_moved(piece, dim, start) for tensor, start in zip(tensors, starts) for piece in tensor.pieces]
    return tensors[0].rearranged(_with(tensors[0].shape, dim, length), pieces)


def _same(tensor: Traced, **_: Any) -> Traced:
    return Traced(tensor.tracer, tuple(tensor.shape), tensor.dtype, tensor.pieces, tensor.number)


# Each gives None for a case that it leaves to `_computed`, where torch also finds what is wrong with it.
_REARRANGEMENTS: dict[Any, Callable[..., Any]] = {
    aten.alias.default: _same,
    aten.clone.default: _same,
    aten.detach.default: _same,
    aten.cat.default: _cat,
    aten.stack.default: lambda tensors, dim=0: _cat([tensor.unsqueeze(dim) for tensor in tensors], dim),
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split_with_sizes,
    aten.unbind.int: lambda tensor, dim=0: [_select(tensor, dim, n) for n in range(tensor.shape[dim])],
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.squeeze.dim: _squeeze,
    aten.unsqueeze.default: _unsqueeze,
    aten.permute.default: _permute,
    aten.transpose.int: _transpose,
}


def _computed(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if operation.overloadpacket.__name__.endswith("_") or "out" in kwargs:
        raise NotImplementedError(f"it changes a tensor in place, by {operation}")
    leaves, structure = tree_flatten((args, kwargs))
    inputs = [leaf for leaf in leaves if isinstance(leaf, Traced)]
    tracer = inputs[0].tracer

    def run(values: list[torch.Tensor]) -> list[Any]:
        rest = iter(values)
        real = [next(rest) if isinstance(x, Traced) else x for x in leaves]
        real = [_CPU if isinstance(x, torch.device) and x == _META else x for x in real]
        real_args, real_kwargs = tree_unflatten(real, structure)
        return tree_leaves(operation(*real_args, **real_kwargs))

    def stand_in(place: int, result: torch.Tensor) -> Traced:
        computed = Computed([*map(tracer.number, inputs)], lambda values: run(values)[place])
        return tracer.stand_in(tracer.add(result, computed))

    meta_args, meta_kwargs = tree_map_only(torch.Tensor, on_meta, (args, kwargs))
    results, result_structure = tree_flatten(operation(*meta_args, **meta_kwargs))
    return tree_unflatten([stand_in(*each) for each in enumerate(results)], result_structure)
