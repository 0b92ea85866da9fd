"""How a resumed RankWriter knows that its sample ids count the same dataset as before."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from tensoryard.errors import MismatchError, SchemaError
from tensoryard.format import encode
from tensoryard.table._table import Table, reader_of
from tensoryard.table._table import open as open_table

_VERSION = "version "


class Dataset(NamedTuple):
    samples: int
    name: str | None  # `COUNT:DIGEST`, or the user's version. None where only running it would tell.

    def check_against(self, stored: str | None, where: str) -> None:
        """A first version is the user's word that the dataset is the one of the stored records."""
        if self.name is None:
            raise MismatchError(
                f"cannot tell whether the records in {where} are those of this dataset, which is no table; "
                "pass remaining(dataset, version='1'), and change the version whenever the dataset changes"
            )
        vouched_for = self.name.startswith(_VERSION) and not (stored or "").startswith(_VERSION)
        if stored not in (None, self.name) and not vouched_for:
            raise MismatchError(
                f"the records in {where} are those of another dataset ({stored}, and this is {self.name}); "
                "use another path, or if the dataset has only grown, pass remaining() "
                + ("the same version" if stored.startswith(_VERSION) else "a version")
            )


def named_dataset(dataset: Any, version: str | None) -> Dataset:
    if isinstance(dataset, str | os.PathLike):
        dataset = open_table(dataset)
    # A loader has a length too, of batches, and a dict one of splits.
    if isinstance(dataset, Mapping | bytes) or not hasattr(dataset, "__getitem__"):
        raise TypeError(f"remaining() takes the whole dataset or its path; got a {type(dataset).__name__}")
    samples = len(dataset)
    if version is not None:
        return Dataset(samples, f"{_VERSION}{version}")
    if isinstance(dataset, Table):
        return Dataset(samples, f"{samples}:{reader_of(dataset).summary().digest:016x}")
    if isinstance(dataset, range):
        return Dataset(samples, repr(dataset))
    with suppress(SchemaError):  # A list of paths, say, or an array.
        return Dataset(samples, f"{samples}:{xxh3_64_hexdigest(encode(dataset, sort_dicts=True))}")
    return Dataset(samples, None)
