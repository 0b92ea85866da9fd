"""From a loader's arguments to its order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch

from tensoryard.loader.orders._bucketed import Bucketed
from tensoryard.loader.orders._order import Order, Random, Sequential
from tensoryard.loader.orders._quasi_random import QuasiRandom, run_length
from tensoryard.loader.orders._repeated import Repeated
from tensoryard.loader.orders._weighted import Weighted
from tensoryard.table import Table, reader_of

OrderName = Literal["sequential", "random", "quasi_random"]
Numbers = Sequence[float] | np.ndarray | torch.Tensor


class Sampling(NamedTuple):
    """The arguments that change random order."""

    weights: Numbers | None
    repeats: int
    bucket_by: str | Numbers | None

    @property
    def given(self) -> list[str]:
        changed = self.weights is not None, self.repeats != 1, self.bucket_by is not None
        return [name for name, is_given in zip(self._fields, changed) if is_given]


def order_of(name: str, seed: int, table: Table, indices: np.ndarray | None, sampling: Sampling) -> Order:
    size = len(table if indices is None else indices)
    if name not in get_args(OrderName):
        raise ValueError(f"order must be one of {get_args(OrderName)}; got {name!r}")
    if name != "random" and sampling.given:
        raise ValueError(f'{sampling.given[0]} needs order="random"; got order={name!r}')
    if name == "sequential":
        return Sequential(size, seed, adjacent=indices is None)
    if name == "quasi_random":
        reader = reader_of(table)
        record_bytes = reader.summary().content_bytes // max(len(reader), 1)
        by_id = None if indices is None else np.argsort(indices, kind="stable")
        return QuasiRandom(size, seed, max(run_length(size, size * record_bytes), reader.least_run), by_id)

    weights, repeats, bucket_by = sampling
    order = Random(size, seed) if weights is None else Weighted(_one_each("weights", weights, size), seed)
    if isinstance(bucket_by, str):
        lengths = table.lengths(bucket_by).numpy()
        bucket_by = lengths if indices is None else lengths[indices]
    bucketed = order if bucket_by is None else Bucketed(order, _one_each("bucket_by", bucket_by, size), seed)
    return bucketed if repeats == 1 else Repeated(bucketed, repeats)


def _one_each(name: str, given: Numbers, size: int) -> np.ndarray:
    """A private float64 copy."""
    try:
        values = np.array(
            given.detach().cpu().double().numpy() if torch.is_tensor(given) else given, np.float64
        )
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be numbers, one for each sample; got {given!r:.60}") from None
    if values.shape != (size,):
        raise ValueError(
            f"{name} must have one number for each of the {size} samples; got shape {values.shape}"
        )
    if not np.isfinite(values).all():
        place = int(np.isfinite(values).argmin())
        raise ValueError(f"{name} must be finite, and sample {place} has {values[place]}")
    return values
