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


class TableWriter:
    """Writes records to a table at `path`, or in RAM for None.

        with ty.TableWriter("data", {"x": ty.Array("float32", (3,)), "name": ty.Text()}) as writer:
            writer.put({"x": [1, 2, 3], "name": "first"})

    `schema` maps names to fields. `mode` is "create" (which refuses an existing table), "append" or
    "overwrite". `metadata` is a dict of JSON values; an append adds its keys to the table's.

    Readers see nothing until `flush` or `close`, each of which commits atomically. A `put` that raises
    leaves nothing behind, and a `flush` that raises may be tried again. Any number of writers may append at
    once; each counts ids from the table's length when it began.
    """

    def __init__(
        self,
        path: Location | None,
        schema: Mapping[str, Field],
        mode: str = "create",
        *,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self._closed, self._in_ram = True, path is None
        self._metadata = checked_metadata(metadata)
        self._schema = checked_schema(schema)
        storage = open_storage(path)
        self._destination = Destination(storage, mode)
        self._destination.check_schema(self._schema)
        self._before = table_of(storage, self._destination.head) if self._destination.appends else ()
        self._parts = PartWriter(storage, self._schema, new_writer_id(), first_id=len(self._before))
        self._committed_parts = 0
        self._committed_records: int | None = None
        self._table: Table | None = None
        self._lock = threading.RLock()
        self._closed = False

    def put(self, record: Record) -> int:
        """Add a dict, or a tuple in schema order, and return its id."""
        with self._lock:
            return self._open_parts().put(record)

    def put_batch(self, columns: Record) -> range:
        """Add all the records of a dict of columns, or none, and return their ids."""
        with self._lock:
            return self._open_parts().put_batch(columns)

    def get(self, record_id: int) -> dict[str, Any]:
        """Read a record back, committed or not."""
        with self._lock:
            record_id = checked_id(record_id, self._parts.next_id)
            return self._before[record_id] if record_id < len(self._before) else self._parts.get(record_id)

    def flush(self) -> None:
        """Commit what was put so far."""
        with self._lock:
            writer = self._open_parts()
            if self._committed_records != writer.next_id:
                writer.spill()
                self._destination.commit(self._schema, writer.parts[self._committed_parts :], self._metadata)
                self._committed_parts, self._committed_records = len(writer.parts), writer.next_id
                self._metadata = {}  # The table has it now.

    def close(self) -> Table:
        """Commit, and return the table as of that commit."""
        with self._lock:
            if self._table is None:
                self.flush()
                self._closed = True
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
                self._closed = True
                in_doubt = self._destination.in_doubt
                self._parts.discard(keep=len(self._parts.parts) if in_doubt else self._committed_parts)

    def __del__(self) -> None:
        if self._closed or self._in_ram:
            return
        if lost := self._parts.next_id - (self._committed_records or len(self._before)):
            self._destination.warn_of_uncommitted(lost, "close")

    def _open_parts(self) -> PartWriter:
        if self._closed:
            raise ValueError("the writer is closed; to add more, make a new one with mode='append'")
        return self._parts
