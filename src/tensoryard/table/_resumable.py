"""A RankWriter's mode "resume": each rank commits by itself, and a new job goes on from there."""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from tensoryard.errors import MismatchError
from tensoryard.fields import Schema
from tensoryard.format import FencedError, Manifest, PartEntry, new_writer_id
from tensoryard.ranks import Agreement
from tensoryard.runtime import polls
from tensoryard.storage import Storage
from tensoryard.table._catalog import Destination
from tensoryard.table._dataset_names import Dataset
from tensoryard.table._part_writer import PartWriter
from tensoryard.table._sample_ids import stored_sample_ids

_LATE_FILE_SECONDS = 10.0  # How long a network disk may take to show another machine's file.
_RECORDS_AT_ONCE, _PARTS_AT_ONCE = 1 << 20, 512


class ResumableDestination(Destination):
    """The table's content names the job that may add to it.

    A new job commits its own name before it reads what is there. So a rank of an earlier one that is still
    alive cannot flush a sample that the new job has set out to compute.
    """

    def __init__(self, storage: Storage, schema: Schema) -> None:
        if storage.in_ram:
            raise ValueError("mode='resume' needs a path, since records in RAM do not outlive the job")
        self._schema, self._job = schema, ""
        self._flushed_parts = 0  # At least so many.
        self._earlier_parts: Sequence[PartEntry] = ()
        self._which_done: Callable[[np.ndarray], np.ndarray] | None = None
        super().__init__(storage, "append")

    def check_mode(self, head: Manifest) -> None:
        if self._job and head.content.get("job") != self._job:
            raise FencedError(
                f"another job has resumed or replaced {self.storage.where()}; end this one, whose records "
                "since its last flush are not stored"
            )
        super().check_mode(head)

    def take_over(self, ranks: Agreement) -> None:
        """Collective."""

        def commit_name(_: object) -> tuple[str, int]:
            most_ranks = max(ranks.size, self.head.content.get("ranks", 0))
            self.commit(self._schema, [], {}, ranks=most_ranks, ids=True, job=(job := new_writer_id()))
            return job, self.head.number

        self._job, number = ranks.together(lambda: None, commit_name)
        ranks.together(lambda: self._catch_up(number))
        self._earlier_parts = self.head.parts

    def check_new(self, sample_ids: np.ndarray) -> None:
        """Refuse a sample that an earlier job finished, or that `remaining` has found to be done."""
        if self._which_done is None:
            if not self._earlier_parts:
                return
            done = [stored_sample_ids(self.storage, parts) for parts in _in_groups(self._earlier_parts)]
            self._which_done = partial(_in_sorted, np.sort(np.concatenate(done)))
        if len(repeated := sample_ids[self._which_done(sample_ids)]):
            raise MismatchError(
                f"sample {repeated[0]} is already done in {self.storage.where()}, and would be there twice; "
                "give the loader indices=writer.remaining(table), or start afresh in another path"
            )

    def flush(self, writer: PartWriter, rank: int) -> None:
        done, parts = self._flushed_parts, writer.spill()
        if new := parts[done:]:
            self.catch_up()  # Other ranks have most likely committed, and a lost race costs a write.
            self.commit(self._schema, [{**part, "rank": rank} for part in new], {}, ids=True)
            self._flushed_parts = len(parts)
        writer.release(self.committed)

    def collect(self, ranks: Agreement, dst: int) -> None:
        """Collective: on `dst`, `head` comes to hold what every rank has flushed."""
        ranks.together(lambda: self.head.number, lambda numbers: self._catch_up(max(numbers)), dst)

    def remaining(self, ranks: Agreement, dataset: Dataset) -> np.ndarray:
        """Collective: the ids of the samples that no record has. One rank reads, and sends a bit mask."""
        self.collect(ranks, 0)
        missing = ranks.together(lambda: tuple(dataset), self._missing_bits)
        samples = dataset.samples
        self._which_done = partial(_not_missing, missing, samples)
        return np.flatnonzero(np.unpackbits(missing, count=samples))

    def _missing_bits(self, datasets: list[tuple[int, str | None]]) -> np.ndarray:
        counts = [samples for samples, _ in datasets]
        if min(counts) != max(counts):
            raise MismatchError(
                f"the ranks passed tables of {min(counts)} and {max(counts)} samples to remaining(); pass "
                "the whole dataset on all"
            )
        if len({name for _, name in datasets}) > 1:
            raise MismatchError("the ranks passed different datasets to remaining(); pass the same on all")
        missing = np.ones(counts[0], np.bool_)
        for parts in _in_groups(self.head.parts):
            ids = stored_sample_ids(self.storage, parts)
            if len(outside := ids[(ids < 0) | (ids >= len(missing))]):
                raise MismatchError(
                    f"{self.storage.where()} has a record of sample {outside[0]}, and the table has "
                    f"{len(missing)} samples; pass the dataset that the job began with, or use another path"
                )
            missing[ids] = False
        self._check_dataset(Dataset(*datasets[0]))
        return np.packbits(missing)

    def _check_dataset(self, dataset: Dataset) -> None:
        """Refuse one that the stored records may not belong to, and note it for the next job."""
        stored = self.head.content.get("dataset")
        if self._earlier_parts:
            dataset.check_against(stored, self.storage.where())
        if dataset.name not in (None, stored):
            self.commit(self._schema, [], {}, ids=True, dataset=dataset.name)

    def _catch_up(self, number: int) -> None:
        """Read the state that another rank has committed as `number`, or a later one."""
        for _ in polls(_LATE_FILE_SECONDS):
            if (head := self.catch_up()).number >= number:
                self.check_mode(head)
                return
        raise FileNotFoundError(
            errno.ENOENT,
            "One rank cannot see what another has just committed; mode='resume' needs a folder that all "
            "ranks share, or S3",
            self.storage.where(),
        )


def _in_sorted(done: np.ndarray, ids: np.ndarray) -> np.ndarray:
    return np.searchsorted(done, ids) != np.searchsorted(done, ids, "right")


def _not_missing(missing_bits: np.ndarray, samples: int, ids: np.ndarray) -> np.ndarray:
    done = (ids >= 0) & (ids < samples)
    done[done] = missing_bits[ids[done] // 8] & (0x80 >> ids[done] % 8) == 0
    return done


def _in_groups(parts: Sequence[PartEntry]) -> Iterator[Sequence[PartEntry]]:
    """So that neither memory nor mappings grow with the table."""
    first = records = 0
    for stop, part in enumerate(parts, 1):
        records += part["records"]
        if records >= _RECORDS_AT_ONCE or stop - first == _PARTS_AT_ONCE or stop == len(parts):
            yield parts[first:stop]
            first, records = stop, 0
