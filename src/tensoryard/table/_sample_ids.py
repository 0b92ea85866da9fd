"""The sample ids of a gathered table: reading them, and matching records by them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensoryard.errors import MismatchError
from tensoryard.fields import SAMPLE_IDS, Array
from tensoryard.format import PartEntry
from tensoryard.storage import Storage
from tensoryard.table._ranges import in_chunks
from tensoryard.table._stored import Stored
from tensoryard.table._views import Selected

_IDS_NAMED_IN_ERRORS = 10
_IDS_AT_A_TIME = 1 << 16


def stored_sample_ids(storage: Storage, parts: Sequence[PartEntry]) -> np.ndarray:
    """The sample id of each record in `parts`, in their order."""
    stored = Stored(storage, {SAMPLE_IDS.name: Array("int64")}, parts)
    sample_ids = np.empty(len(stored), np.int64)
    for rows in in_chunks(len(stored), _IDS_AT_A_TIME):
        stored.find([SAMPLE_IDS], np.arange(rows.start, rows.stop))[0].gather(sample_ids[rows])
    return sample_ids


class BySampleId(Selected):
    """Stored records sorted by their sample ids, which are read on first use and not when a table opens."""

    base: Stored

    def __init__(self, base: Stored) -> None:
        super().__init__(base, np.empty(0, np.int64))
        self._sample_ids: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.base)

    @property
    def ids(self) -> np.ndarray:
        self.sample_ids()
        return self._ids

    def sample_ids(self) -> np.ndarray:
        if self._sample_ids is None:
            sample_ids = stored_sample_ids(self.base.storage, self.base.entries)
            self._ids = np.argsort(sample_ids, kind="stable")
            sample_ids.sort()
            self._sample_ids = sample_ids
        return self._sample_ids


def rows_of_samples(present: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    samples, rows, counts = np.unique(present, return_index=True, return_counts=True)
    faults = {
        "missing": np.setdiff1d(wanted, samples),
        "repeated": samples[counts > 1],
        "not in the first table": np.setdiff1d(samples, wanted),
    }
    named = [
        f"{len(ids)} {fault}: {ids[:_IDS_NAMED_IN_ERRORS].tolist()}"
        for fault, ids in faults.items()
        if len(ids)
    ]
    if named:
        raise MismatchError(f"each sample needs exactly one record, but of the sample ids {'; '.join(named)}")
    return rows[np.searchsorted(samples, wanted)]


def checked_samples(sample_ids: np.ndarray, length: int) -> np.ndarray:
    if len(outside := np.unique(sample_ids[(sample_ids < 0) | (sample_ids >= length)])):
        raise MismatchError(
            f"each record is paired with the sample that its id names, but {len(outside)} ids are out of "
            f"range for {length} samples: {outside[:_IDS_NAMED_IN_ERRORS].tolist()}; pass the whole dataset"
        )
    return sample_ids
