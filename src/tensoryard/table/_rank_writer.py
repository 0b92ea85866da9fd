"""Writing one table from all the ranks of a group."""

from __future__ import annotations

import operator
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from tensoryard.errors import SchemaError
from tensoryard.fields import SAMPLE_IDS, Array, Field, RecordEncoder, checked_schema, exactly_as, naming
from tensoryard.format import INT64, DType, dtype_of, new_writer_id
from tensoryard.ranks import Agreement
from tensoryard.storage import Location, open_storage
from tensoryard.table._catalog import MODES, Destination
from tensoryard.table._dataset_names import named_dataset
from tensoryard.table._gather import Gathering, agree
from tensoryard.table._ids import checked_id
from tensoryard.table._part_writer import PartWriter, Record
from tensoryard.table._resumable import ResumableDestination
from tensoryard.table._stored import Stored
from tensoryard.table._table import Table, table_of
from tensoryard.table._uncommitted import Uncommitted

_WHAT = "RankWriter.gather"
_MODES = (*MODES, "resume")


class RankWriter:
    """Each rank of `group` puts its records, at `path` or in RAM for None; `gather` makes them one table.

        with ty.RankWriter("runs/eval", {"logits": ty.Array("float32", (10,))}, mode="resume") as writer:
            for batch in ty.Loader(dataset, 256, indices=writer.remaining(dataset), pad=True):
                writer.put_batch({"logits": model(batch["image"])}, ids=batch.ids, valid=batch.valid)
                writer.flush()
            predictions = writer.gather()  # None, except on rank 0

    `schema` maps names to fields. `mode` is "create", "append" or "overwrite", in which only `gather`
    commits; or "resume", which keeps what earlier jobs flushed and offers `flush` and `remaining`. That mode
    needs sample ids and a path that all ranks share, and its constructor waits for all ranks.

    Every rank makes one, and `gather` waits for the others: for the group's timeout, or as long as records
    are copied. An exception in the constructor, in `gather` or inside `with` is a PeerError in the other
    ranks' `gather`. Ranks count within the group.

    A Ctrl-C, or a signal handler that calls `flush`, may come at any moment. Records that are neither flushed
    nor gathered make the process's exit status 1.
    """

    def __init__(
        self,
        path: Location | None,
        schema: Mapping[str, Field],
        mode: str = "create",
        group: dist.ProcessGroup | None = None,
    ) -> None:
        self._ranks = ranks = Agreement(_WHAT, group)
        try:
            self._schema, storage = checked_schema(schema), open_storage(path)
            RecordEncoder(self._schema)  # It may refuse the schema, and the other ranks must hear of that.
            if mode not in _MODES:
                raise ValueError(f"mode must be one of {_MODES}; got {mode!r}")
            self._resumable = ResumableDestination(storage, self._schema) if mode == "resume" else None
            self._destination = destination = self._resumable or Destination(storage, mode)
            self._with_ids: bool | None = True if self._resumable else None
            if destination.appends and not self._resumable:
                self._with_ids = destination.head.content.get("ids", False)
            destination.check_schema(self._schema, bool(self._with_ids))
        except BaseException as error:
            ranks.abandon(error)
            raise
        if self._resumable:
            with self._next_call() as ranks, ranks:
                agree(ranks, self._schema, mode, dst=0, with_ids=True, on_disk=True)
                self._resumable.take_over(ranks)
        own = [
            part for part in destination.head.parts if destination.appends and part.get("rank") == ranks.rank
        ]
        self._before = Table(Stored(storage, self._schema, own), self._schema, {})
        # The first record decides which of the two is used.
        self._plain, self._identified = (
            PartWriter(storage, fields, new_writer_id(), first_id=len(self._before))
            for fields in (self._schema, {**self._schema, SAMPLE_IDS.name: Array("int64")})
        )
        self._gathering = Gathering(destination, self._schema)
        self._lock = threading.RLock()
        self._uncommitted = Uncommitted(self, "gather", self._plain, self._identified)
        self._closed = self._is_gathered = False

    def put(self, record: Record, id: int | None = None) -> int:
        """Add a record, which belongs to the sample `id`, and return its number on this rank."""
        with self._lock:
            if id is None and self._with_ids is False and not self._closed:
                return self._plain.add(self._plain.encode(record))
            parts = self._parts_for(with_id := id is not None)
            place = f"record {parts.next_id}" if with_id else None
            cells = self._plain.encode(record, place)
            if with_id:
                cells.append(_id_cell(id, place))
                if self._resumable:
                    self._resumable.check_new(np.frombuffer(cells[-1], "<i8"))
            self._with_ids = with_id
            return parts.add(cells)

    def put_batch(self, columns: Record, ids: Any = None, valid: Any = None) -> range:
        """Add the rows of a dict of columns where `valid` is true, all or none, and return their numbers."""
        with self._lock:
            parts = self._parts_for(ids is not None)
            count, values = self._plain.columns_of(columns)
            if ids is not None:
                values.append(_one_per_row("ids", ids, INT64, count))
            if (
                valid is not None
                and not (mask := _one_per_row("valid", valid, dtype_of("bool"), count)).all()
            ):
                values = [_rows(column, np.flatnonzero(mask)) for column in values]
            if self._resumable:
                self._resumable.check_new(values[-1])
            before, first_id = self._with_ids, parts.next_id
            try:
                self._with_ids = ids is not None  # First, or an interrupt could hide the records.
                record_ids = parts.put_batch(values)
            except BaseException:
                self._with_ids = before if parts.next_id == first_id else self._with_ids
                raise
            if not record_ids and ids is None:
                self._with_ids = before
            return record_ids

    def get(self, record_id: int) -> dict[str, Any]:
        """Read back a record that this rank put."""
        with self._lock:
            record_id = checked_id(record_id, self._parts.next_id)
            if record_id < len(self._before):
                return self._before[record_id]
            if self._gathering.moved:
                raise ValueError("gather moved this rank's records to dst's disk; read them there")
            record = self._parts.get(record_id)
            record.pop(SAMPLE_IDS.name, None)
            return record

    def flush(self) -> None:
        """Commit what this rank has put, without waiting for another. It needs mode="resume".

        From then on those records outlive any kill, and `ty.open` shows them. Call it between samples, never
        between two records of one. It takes time in proportion to what it adds, and may be tried again.
        """
        with self._lock:
            if self._is_gathered and self._resumable:  # A signal handler cannot know.
                return
            destination = self._resuming("flush")
            self._uncommitted.settle()
            destination.flush(self._parts, self._ranks.rank)

    def remaining(self, table: Table | Location, *, version: str | None = None) -> torch.Tensor:
        """The ids of the samples of `table` that have no record yet, ascending, for a loader's `indices`.

        `table` is the whole dataset, or its path. Every rank calls this, and gets the same int64 tensor. It
        flushes first, and needs mode="resume". From then on, putting a sample that is done raises.

        Another dataset than that of the stored records is a MismatchError. A dataset object cannot be
        compared, so it needs a `version`, which you change with it.
        """
        with self._lock:
            destination = self._resuming("remaining")
            with self._next_call() as ranks, ranks:
                self.flush()
                return torch.from_numpy(destination.remaining(ranks, named_dataset(table, version)))

    def gather(self, dst: int = 0) -> Table | None:
        """Commit all ranks' records as one table, and return it on `dst`. Every rank calls this.

        If it raises, it does so on every rank, and the records are kept for another try.
        """
        with self._lock:
            self._check_open()
            self._uncommitted.settle()
            with self._next_call() as ranks:
                if self._resumable is None:
                    self._gathering.run(ranks, dst, self._parts, self._with_ids)
                else:
                    with ranks:
                        self.flush()
                        agree(ranks, self._schema, "resume", operator.index(dst), with_ids=True, on_disk=True)
                        self._resumable.collect(ranks, operator.index(dst))
            self._closed = self._is_gathered = True
            destination = self._destination
            return table_of(destination.storage, destination.head) if self._ranks.rank == dst else None

    def __enter__(self) -> RankWriter:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        """After an exception, tell the other ranks and delete what was neither flushed nor gathered."""
        if error is None or self._closed:
            return
        self._closed = True
        self._uncommitted.abandon(error)
        if not self._gathering.may_be_committed:
            self._destination.discard(self._parts)
        self._ranks.abandon(error)

    @property
    def _parts(self) -> PartWriter:
        return self._identified if self._with_ids else self._plain

    @contextmanager
    def _next_call(self) -> Iterator[Agreement]:
        """An agreement for one call that all ranks make."""
        try:
            yield self._ranks
        finally:
            self._ranks = self._ranks.again()

    def _resuming(self, method: str) -> ResumableDestination:
        self._check_open()
        if self._resumable is None:
            raise ValueError(f"{method}() needs a RankWriter with mode='resume', also in the first job")
        return self._resumable

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("the writer is closed; to add more, make a new one with mode='append'")

    def _parts_for(self, with_ids: bool) -> PartWriter:
        self._check_open()
        if self._resumable and not with_ids:
            raise SchemaError("mode='resume' tells what is done by sample ids; pass ids=batch.ids, or id=")
        if self._with_ids is (not with_ids):
            raise SchemaError(
                f"record {self._parts.next_id} has {'a' if with_ids else 'no'} sample id, unlike those "
                "before it; give all records one, or none"
            )
        return self._identified if with_ids else self._plain


def _id_cell(sample_id: Any, place: str | None) -> bytes:
    try:
        return operator.index(sample_id).to_bytes(8, "little", signed=True)
    except (TypeError, OverflowError):
        raise SchemaError(f"{place}: a sample id is a 64-bit integer, not {sample_id!r:.60}") from None


def _one_per_row(name: str, values: Any, dtype: DType, count: int) -> np.ndarray:
    with naming(f"the batch, {name}"):
        array = exactly_as(values, dtype)
        if array.shape != (count,):
            raise SchemaError(f"the shape is {array.shape}, and the columns have {count} rows")
    return array


def _rows(column: Sequence[Any] | np.ndarray | torch.Tensor, rows: np.ndarray) -> Any:
    if isinstance(column, torch.Tensor):
        return column.detach()[torch.from_numpy(rows)]
    return column[rows] if isinstance(column, np.ndarray) else [column[row] for row in rows.tolist()]
