"""`ty.mix`: its arguments, and the object that a loader takes."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from numbers import Real
from typing import Any, get_args

from tensoryard.fields import Field
from tensoryard.loader import Dataset, Order, OrderName, run_of
from tensoryard.mixture._order import MixtureOrder, Source
from tensoryard.mixture._quasi_random import QuasiRandomMixture
from tensoryard.storage import Location
from tensoryard.table import Table, concat_named, reader_of
from tensoryard.table import open as open_table


class Mixture(Dataset):
    """Tables with weights, for `ty.Loader`. See `ty.mix`, which makes one."""

    def __init__(self, tables: Mapping[str, Table], weights: Mapping[str, float], size: int) -> None:
        self._tables, self._weights, self._size = tables, weights, size
        self.table = concat_named("sources", {repr(name): table for name, table in tables.items()})

    def __len__(self) -> int:
        return self._size

    def __repr__(self) -> str:
        return f"Mixture({self._size} samples an epoch, weights {self._weights})"

    @property
    def names(self) -> list[str]:
        """The sources' names. `batch.source` counts in this list."""
        return list(self._tables)

    @property
    def schema(self) -> dict[str, Field]:
        return self.table.schema

    def order(self, name: str, seed: int, multiple: int) -> Order:
        if name not in get_args(OrderName):
            raise ValueError(f"order must be one of {get_args(OrderName)}; got {name!r}")
        sources = []
        for source, table in self._tables.items():
            summary = reader_of(table).summary()
            records = f"{summary.records}:{summary.digest:016x}"
            sources.append(Source(source, len(table), self._weights[source], records))
        if name == "quasi_random":
            runs = [run_of(table, len(table)) for table in self._tables.values()]
            return QuasiRandomMixture(sources, runs, self._size, seed, multiple)
        return MixtureOrder(sources, self._size, name == "random", seed, multiple)


def mix(sources: Mapping[str, tuple[Table | Location, float]], size: int | None = None) -> Mixture:
    """A mixture of tables with the same fields, for `ty.Loader` in any order.

    Each source is an endless stream, shuffled anew for each pass, and every stretch of the mixture has the
    weights' shares, to within the number of sources. The streams run on across epochs. A loader's state holds
    a cursor for each name, so after a resume with other weights, other sources or another world size, each
    source goes on where it stood. `batch.source` is each sample's source, by its position in `sources`, and
    `batch.ids` count within it.

    The streams go on from their last sample, however an epoch was left. So only a state knows where they
    stand, and a new loader refuses to start beyond 0 by `set_epoch` or `skip` alone.

    Args:
        sources: For each name, a table (or its path) and a weight. Only the weights' ratios matter.
        size: The samples in an epoch. By default, all the sources' records together.

    Example:
        data = ty.mix({"web": (web_rows, 0.7), "code": (code_rows, 0.3)})
        loader = ty.Loader(data, 8, order="random")
    """
    if not isinstance(sources, Mapping) or not sources:
        raise ValueError(f"sources must be a dict like {{'web': (table, 0.7)}}; got {sources!r:.80}")
    tables, weights = {}, {}
    for name, source in sources.items():
        tables[name], weights[name] = _checked_source(name, source)
    if not any(weights.values()):
        raise ValueError(f"the weights of {list(weights)} are all zero; at least one must be positive")
    if size is None:
        size = sum(map(len, tables.values()))
    elif not hasattr(size, "__index__") or not 1 <= size < 1 << 62:
        raise ValueError(f"size must be an integer from 1 up; got {size!r}")
    return Mixture(tables, weights, int(size))


def _checked_source(name: Any, source: Any) -> tuple[Table, float]:
    if not isinstance(name, str):
        raise ValueError(f"a source's name must be a string, since states keep it; got {name!r}")
    if not isinstance(source, tuple | list) or len(source) != 2:
        raise ValueError(f"source {name!r} must be a pair (table, weight); got {source!r:.80}")
    table, weight = source
    table = open_table(table) if isinstance(table, str | os.PathLike) else table
    if not isinstance(table, Table):
        raise TypeError(f"source {name!r} must be a table or its path; got {type(table).__name__}")
    if getattr(weight, "shape", None) == ():  # As from a tensor of weights.
        weight = weight.item()
    if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
        raise ValueError(f"the weight of source {name!r} must be a finite number from 0 up; got {weight!r}")
    if not len(table):
        raise ValueError(f"source {name!r} is empty; leave it out")
    return table, float(weight)
