"""From a loader's arguments to its order."""

from __future__ import annotations

from typing import Literal, get_args

import numpy as np

from tensoryard.loader.orders._order import Order, Random, Sequential
from tensoryard.loader.orders._quasi_random import QuasiRandom, run_length
from tensoryard.table import Reader

OrderName = Literal["sequential", "random", "quasi_random"]


def order_of(name: str, seed: int, reader: Reader, indices: np.ndarray | None) -> Order:
    size = len(reader if indices is None else indices)
    if name == "sequential":
        return Sequential(size, seed, adjacent=indices is None)
    if name == "random":
        return Random(size, seed)
    if name == "quasi_random":
        record_bytes = reader.summary().content_bytes // max(len(reader), 1)
        by_id = None if indices is None else np.argsort(indices, kind="stable")
        return QuasiRandom(size, seed, max(run_length(size, size * record_bytes), reader.least_run), by_id)
    raise ValueError(f"order must be one of {get_args(OrderName)}; got {name!r}")
