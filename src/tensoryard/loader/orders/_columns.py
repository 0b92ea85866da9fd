"""A number or a key for each sample, from a loader's arguments, in as few bytes as hold it."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from tensoryard.table import Table, reader_of

Numbers = Sequence[float] | np.ndarray | torch.Tensor
Keys = Sequence[Hashable] | np.ndarray | torch.Tensor

_AT_ONCE = 1 << 16  # Arrays of this size stay in the CPU's cache.


def _chunks(size: int) -> Iterator[slice]:
    return (slice(start, min(start + _AT_ONCE, size)) for start in range(0, max(size, 1), _AT_ONCE))


def _narrowed(values: np.ndarray) -> np.ndarray:
    """The same for equal numbers of any type, since states keep a digest."""
    if len(values) and values.min() >= 0 and values.max() < 2**32:
        narrow = values.astype(np.min_scalar_type(int(values.max())))
        if values.dtype.kind != "f" or (narrow == values).all():
            return narrow
    return values.astype(np.float64)


def _as_array(given: Any) -> np.ndarray:
    if not torch.is_tensor(given):
        return np.asarray(given)
    return (given.double() if given.dtype == torch.bfloat16 else given).numpy(force=True)


def _check_shape(name: str, noun: str, shape: tuple[int, ...], size: int) -> None:
    if shape != (size,):
        raise ValueError(f"{name} must have one {noun} for each of the {size} samples; got shape {shape}")


def numbers_of(name: str, given: Numbers, size: int) -> np.ndarray:
    """A private copy."""
    try:
        values = _as_array(given)
        values = values if values.dtype.kind in "iuf" else values.astype(np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be numbers, one for each sample; got {given!r:.60}") from None
    _check_shape(name, "number", values.shape, size)
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        place = int(np.isfinite(values).argmin())
        raise ValueError(f"{name} must be finite, and sample {place} has {values[place]}")
    return np.concatenate([_narrowed(values[rows]) for rows in _chunks(size)])


def values_of(bucket_by: str | Numbers, table: Table, indices: np.ndarray | None) -> np.ndarray:
    if not isinstance(bucket_by, str):
        return numbers_of("bucket_by", bucket_by, len(table if indices is None else indices))
    table.select(slice(0)).lengths(bucket_by)  # It refuses a field that is missing or has no length.
    reader, field = reader_of(table), table.schema[bucket_by]
    chunks = (field.lengths(reader.outline(bucket_by, rows)) for rows in _chunks(len(table)))
    lengths = np.concatenate([_narrowed(np.asarray(chunk)) for chunk in chunks])
    return lengths if indices is None else lengths[indices]


def keys_of(group_by: str | Keys, table: Table, indices: np.ndarray | None) -> np.ndarray:
    """The keys as numbers from 0 up."""
    if not isinstance(group_by, str):
        size = len(table if indices is None else indices)
        column = group_by if isinstance(group_by, list | tuple) else _as_array(group_by)
        _check_shape(
            "group_by", "key", column.shape if isinstance(column, np.ndarray) else (len(column),), size
        )
        return numbered(column[rows] for rows in _chunks(size))
    if group_by not in table.schema:
        raise ValueError(f"group_by names {group_by!r}, but the fields are {list(table.schema)}")
    if table.schema[group_by].decoded_shape not in (None, ()):
        raise ValueError(f"group_by needs a number or a text for each record, and {group_by!r} holds more")
    keys = numbered(table.take(rows, [group_by])[group_by] for rows in _chunks(len(table)))
    return keys if indices is None else keys[indices]


def numbered(chunks: Iterator[Any]) -> np.ndarray:
    """Equal keys get equal numbers, in the order in which they first come."""
    numbers: dict[Hashable, int] = {}
    pieces = []
    for chunk in chunks:
        if isinstance(chunk, list | tuple) or (isinstance(chunk, np.ndarray) and chunk.dtype.kind == "O"):
            keys, which = [_hashable(key) for key in chunk], np.arange(len(chunk))
        else:
            distinct, firsts, which = np.unique(_as_array(chunk), return_index=True, return_inverse=True)
            keys, which = distinct[np.argsort(firsts)].tolist(), np.argsort(np.argsort(firsts))[which]
        known = np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)
        pieces.append(_narrowed(known)[which] if len(known) else np.zeros(0, np.uint8))
    return np.concatenate(pieces)


def _hashable(key: Any) -> Hashable:
    key = key.tolist() if torch.is_tensor(key) or isinstance(key, np.ndarray | np.generic) else key
    key = tuple(key) if isinstance(key, list) else key
    try:
        hash(key)
    except TypeError:
        raise ValueError(f"group_by needs keys such as numbers or texts; got {key!r:.60}") from None
    return key
