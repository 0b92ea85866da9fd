"""A table, or a view of one, as a source."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

from tensoryard.fields import Schema
from tensoryard.packing.sources._sink import Sink
from tensoryard.packing.sources._source import Source, ranges_by_count
from tensoryard.table import Table, reader_of


class TableSource(Source):
    """Copies stored cells, so that images stay the files they are."""

    def __init__(self, table: Table) -> None:
        self._table, self.inputs = table, len(table)

    @property
    def is_fork_safe(self) -> bool:
        return all(stored.storage.is_fork_safe for stored in reader_of(self._table).sources())

    def fingerprint(self) -> Any:
        digest = reader_of(self._table).summary().digest
        # Unfinished packs have the type's name in their plans, so it stays as it first was.
        return {"type": "tensoryard.table._table.Table", "length": self.inputs, "content": f"{digest:016x}"}

    def metadata(self) -> dict[str, Any]:
        return self._table.metadata

    def infer_schema(self) -> Schema:
        return self._table.schema

    def pieces(self, schema: Schema) -> Iterable[range]:
        return ranges_by_count(len(self._table))

    def read(self, piece: range, sink: Sink) -> None:
        reader = reader_of(self._table)
        is_copy = list(sink.schema.items()) == list(reader.schema.items())
        for index in piece:
            place, record = f"item {index}", partial(self._table.__getitem__, index)
            if is_copy:
                sink.put_cells(place, partial(reader.records.read, index), record)
            else:
                sink.put(place, record)
