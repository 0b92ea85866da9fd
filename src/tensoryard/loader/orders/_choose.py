"""From a loader's arguments to its order."""

from __future__ import annotations

import math
from numbers import Real
from typing import Literal, NamedTuple, get_args

import numpy as np

from tensoryard.loader.orders._bucketed import Bucketed
from tensoryard.loader.orders._columns import Keys, Numbers, keys_of, numbered, numbers_of, values_of
from tensoryard.loader.orders._grouped import Grouped
from tensoryard.loader.orders._order import Order, Random, Sequential
from tensoryard.loader.orders._quasi_random import QuasiRandom, run_of
from tensoryard.loader.orders._repeated import Repeated
from tensoryard.loader.orders._weighted import QuasiWeighted, Weighted
from tensoryard.table import Table

OrderName = Literal["sequential", "random", "quasi_random"]


class Sampling(NamedTuple):
    """The arguments that change an order. None is not given."""

    weights: Numbers | None
    repeats: int | None
    bucket_by: str | Numbers | None
    budget: float | None
    group_by: str | Keys | None
    shapes: np.ndarray | None  # Of each record of the table: the bucket that a step will resize it to.

    @property
    def given(self) -> list[str]:
        names = [*self._fields[:-1], "T.ResizeToBucket"]
        return [name for name, value in zip(names, self) if value is not None]


def order_of(name: str, seed: int, table: Table, indices: np.ndarray | None, sampling: Sampling) -> Order:
    size, given = len(table if indices is None else indices), sampling.given
    _check(name, given)
    run = run_of(table, size)
    by_id = None if indices is None or name != "quasi_random" else np.argsort(indices, kind="stable")
    values = None if sampling.bucket_by is None else values_of(sampling.bucket_by, table, indices)
    weights = (
        None if sampling.weights is None else numbers_of("weights", sampling.weights, size).astype(float)
    )

    keys = _keys(sampling, table, indices)
    if keys is not None or sampling.budget is not None or (values is not None and name != "random"):
        budget = 0 if sampling.budget is None else _checked_budget(sampling.budget, values, indices)
        return Grouped(name, size, seed, keys, values, budget, run, by_id)
    if name == "sequential":
        return Sequential(size, seed, adjacent=indices is None)
    if name == "quasi_random":
        return (
            QuasiRandom(size, seed, run, by_id)
            if weights is None
            else QuasiWeighted(weights, seed, run, by_id)
        )
    order: Order = Random(size, seed) if weights is None else Weighted(weights, seed)
    if values is not None:
        order = Bucketed(order, values.astype(float), seed)
    return order if sampling.repeats is None else Repeated(order, sampling.repeats)


def _check(name: str, given: list[str]) -> None:
    if name not in get_args(OrderName):
        raise ValueError(f"order must be one of {get_args(OrderName)}; got {name!r}")
    if "repeats" in given and name != "random":
        raise ValueError(f'repeats needs order="random"; got order={name!r}')
    if "weights" in given and name == "sequential":
        raise ValueError(f'weights needs order="random" or "quasi_random"; got order={name!r}')
    uneven = [each for each in given if each in ("budget", "group_by", "T.ResizeToBucket")]
    if "bucket_by" in given and not uneven:
        if name == "sequential":
            raise ValueError('bucket_by needs order="random" or "quasi_random", or else a budget')
        if name == "quasi_random" and "weights" in given:
            raise ValueError('weights and bucket_by together need order="random"')
    if uneven and given[0] in ("weights", "repeats"):
        raise ValueError(
            f"{uneven[0]} cannot be combined with {given[0]}; to load a record more often, repeat its id in "
            "indices"
        )


def _keys(sampling: Sampling, table: Table, indices: np.ndarray | None) -> np.ndarray | None:
    keys = None if sampling.group_by is None else keys_of(sampling.group_by, table, indices)
    if sampling.shapes is None:
        return keys
    shapes = numbered(iter([sampling.shapes if indices is None else sampling.shapes[indices]]))
    return shapes if keys is None else numbered(iter([keys.astype(np.int64) << 32 | shapes]))


def _checked_budget(budget: float, values: np.ndarray | None, indices: np.ndarray | None) -> float:
    if isinstance(budget, bool) or not isinstance(budget, Real) or not 0 < budget < math.inf:
        raise ValueError(f"budget must be a finite number above 0; got {budget!r}")
    if values is None:
        raise ValueError('budget needs bucket_by, which gives its unit: bucket_by="tokens" counts tokens')
    if len(values) and not 0 <= values.min() <= values.max() <= budget:
        place = int(values.argmin() if values.min() < 0 else values.argmax())
        record = place if indices is None else int(indices[place])
        if values[place] < 0:
            raise ValueError(
                f"with a budget, bucket_by must not be negative; record {record} has {values[place]}"
            )
        raise ValueError(
            f"record {record} has {values[place]:g} by bucket_by, which is over the budget of {budget:g}, as "
            f"{np.count_nonzero(values > budget)} in all are; raise the budget, or leave them out by indices"
        )
    return int(budget) if budget == int(budget) else float(budget)
