"""Writing a table from one process."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from types import TracebackType
from typing import Any

from tensoryard.fields import Field, checked_schema
from tensoryard.format import new_writer_id
from tensoryard.storage import Location, open_storage
from tensoryard.table._catalog import Destination, checked_metadata
from tensoryard.table._ids import checked_id
from tensoryard.table._part_writer import PartWriter, Record
from tensoryard.table._table import Table, table_of
from tensoryard.table._uncommitted import Uncommitted


class TableWriter:
    """Writes records to a table at `path`, or in RAM for None.

        with ty.TableWriter("data", {"x": ty.Array("float32", (3,)), "name": ty.Text()}) as writer:
            writer.put({"x": [1, 2, 3], "name": "first"})

    `schema` maps names to fields. `mode` is "create" (which refuses an existing table), "append" or
    "overwrite". `metadata` is a dict of JSON values; an append adds its keys to the table's.

    Readers see nothing until `flush` or `close`, each of which commits atomically. A `put` that raises
    leaves nothing behind, and a `flush` that raises may be tried again. Any number of writers may append at
    once; each counts ids from the table's length when it began. A Ctrl-C, or a signal handler that calls the
    writer, may come at any moment. Records that are never flushed make the process's exit status 1.
    """

    def __init__(
        self,
        path: Location | None,
        schema: Mapping[str, Field],
        mode: str = "create",
        *,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self._metadata = checked_metadata(metadata)
        self._schema = checked_schema(schema)
        storage = open_storage(path)
        self._destination = Destination(storage, mode)
        self._destination.check_schema(self._schema)
        self._before = table_of(storage, self._destination.head) if self._destination.appends else ()
        self._parts = PartWriter(storage, self._schema, new_writer_id(), first_id=len(self._before))
        self._uncommitted = Uncommitted(self, "close", self._parts)
        self._committed_parts: int | None = None  # At least so many; None before the first commit.
        self._table: Table | None = None
        self._lock = threading.RLock()
        self._closed = self._is_discarded = False

    def put(self, record: Record) -> int:
        """Add a dict, or a tuple in schema order, and return its id."""
        with self._lock:
            self._check_open()
            record_id = self._parts.add(self._parts.encode(record))
            if self._closed:  # By a signal handler, in the midst of this call.
                self.flush()
            return record_id

    def put_batch(self, columns: Record) -> range:
        """Add all the records of a dict of columns, or none, and return their ids."""
        with self._lock:
            self._check_open()
            record_ids = self._parts.put_batch(columns)
            if self._closed:
                self.flush()
            return record_ids

    def get(self, record_id: int) -> dict[str, Any]:
        """Read a record back, committed or not."""
        with self._lock:
            record_id = checked_id(record_id, self._parts.next_id)
            return self._before[record_id] if record_id < len(self._before) else self._parts.get(record_id)

    def flush(self) -> None:
        """Commit what was put so far."""
        with self._lock:
            if self._is_discarded:
                self._check_open()
            self._uncommitted.settle()
            done, parts = self._committed_parts, self._parts.spill()
            if done != len(parts):
                self._destination.commit(self._schema, parts[done:], self._metadata)
                self._committed_parts, self._metadata = len(parts), {}  # The table has the metadata now.
            self._parts.release(self._destination.committed)

    def close(self) -> Table:
        """Commit, and return the table as of that commit."""
        with self._lock:
            if self._table is None:
                self.flush()
                self._closed = True
                self.flush()  # A signal handler may have put more.
                self._table = table_of(self._destination.storage, self._destination.head)
            return self._table

    def __enter__(self) -> TableWriter:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if error is None:
                self.close()
        finally:
            if not self._closed:
                self._closed = self._is_discarded = True
                self._uncommitted.abandon(error)
                self._destination.discard(self._parts)

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("the writer is closed; to add more, make a new one with mode='append'")
