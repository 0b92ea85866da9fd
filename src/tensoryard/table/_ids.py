"""Record ids as users pass them."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

Ids = Iterable[int] | np.ndarray | torch.Tensor | slice


def _out_of_range(record_id: int, length: int) -> IndexError:
    return IndexError(f"record {record_id} is out of range for {length} records")


def checked_id(record_id: Any, length: int) -> int:
    """An id from 0 to `length` - 1; negative ones count from the end."""
    try:
        number = operator.index(record_id)
    except TypeError:
        raise TypeError(
            f"a record id is an integer, not {record_id!r:.60}; take() and select() read several records"
        ) from None
    if not -length <= number < length:
        raise _out_of_range(number, length)
    return number + length if number < 0 else number


def checked_ids(ids: Ids, length: int, *, from_end: bool = True, masks: bool = False) -> np.ndarray:
    """A private int64 copy of `ids`, each from 0 to `length` - 1. With `masks`, booleans choose ids."""
    if callable(ids):
        raise TypeError(
            f"expected ids or a mask, got {type(ids).__name__}; table.take reads a column to test"
        )
    ids = range(length)[ids] if isinstance(ids, slice) else ids
    if isinstance(ids, range):
        array = np.arange(ids.start, ids.stop, ids.step)
    elif isinstance(ids, torch.Tensor):
        array = ids.numpy(force=True)
    else:
        ids = ids if isinstance(ids, Sequence | np.ndarray) else list(ids)
        if isinstance(ids, Sequence) and ids and isinstance(ids[0], torch.Tensor):
            ids = np.array([torch.as_tensor(each).tolist() for each in ids])  # NumPy refuses those on a GPU.
        array = np.asarray(ids)
    if masks and array.ndim == 1 and array.dtype == np.bool_:
        if len(array) != length:
            raise ValueError(f"the mask has {len(array)} entries, and the table {length} records")
        return np.flatnonzero(array)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        hint = "; for a mask, pass mask.nonzero()" if array.dtype == np.bool_ else ""
        raise ValueError(
            f"ids must be a flat list of integers; got {array.dtype} of shape {array.shape}{hint}"
        )
    for extreme in (int(array.min()), int(array.max())) if array.size else ():
        if not (-length if from_end else 0) <= extreme < length:
            raise _out_of_range(extreme, length)
    array = array.astype(np.int64)
    array[array < 0] += length
    return array
