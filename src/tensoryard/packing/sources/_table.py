"""A table, or a view of one, as a source."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from tensoryard.fields import SAMPLE_IDS, Field, Image, RecordEncoder, Schema, naming
from tensoryard.packing.sources._left_out import Unused
from tensoryard.packing.sources._sink import Sink
from tensoryard.packing.sources._source import About, Source, ranges_by_count
from tensoryard.packing.sources._values import check_fields, takes_files
from tensoryard.storage import Buffer
from tensoryard.table import Table, reader_of


class TableSource(Source):
    """Copies stored cells where it can, and else hands images on as the files they are."""

    def __init__(self, table: Table) -> None:
        self._table, self._schema = table, table.schema
        ids = table.ids
        self._ids = np.empty(0, np.int64) if ids is None else ids.numpy()
        # A table with ids is read in their order, so a view in another order cannot keep both.
        keeps_ids = ids is not None and bool((np.diff(self._ids) >= 0).all())
        lost = Unused("sample id(s)", "to keep them, select the records in their order", len(self._ids))
        self.about = About(
            "a table",
            inputs=len(table),
            metadata=table.metadata,
            unused=[lost] if lost.number and not keeps_ids else [],
            is_typed=True,
            has_ids=keeps_ids,
            is_fork_safe=not any(stored.storage.is_remote for stored in reader_of(table).sources()),
        )

    def fingerprint(self) -> Any:
        digest = reader_of(self._table).summary().digest
        # Stored tables say by this which pack made them, so the type's name stays as it is.
        return {
            "type": "tensoryard.table._table.Table",
            "length": len(self._table),
            "content": f"{digest:016x}",
        }

    def infer_schema(self) -> Schema:
        return {
            name: field.with_inferred_size(None)
            if isinstance(field, Image) and field.size_inferred
            else field
            for name, field in self._schema.items()
        }

    def pieces(self, schema: Schema) -> Iterable[range]:
        with naming("the table"):
            check_fields([*self._schema, SAMPLE_IDS.name], schema)
        return ranges_by_count(len(self._table))

    def read(self, piece: range, sink: Sink) -> None:
        # Fields that shrink together, or are checked against each other, are copied only if none changes.
        linked = RecordEncoder(sink.schema).linked
        copies = all(
            name in self._schema and sink.schema[name].accepts(self._schema[name]) for name in linked
        )
        for index in piece:
            make_record = partial(self._record, index, sink.schema)
            if copies:
                sink.put_cells(f"item {index}", partial(self._cells, index, sink.schema), make_record)
            else:
                sink.put(f"item {index}", make_record)

    def _cells(self, index: int, schema: Schema) -> list[Buffer]:
        stored, cells = reader_of(self._table).cells(index), list[Buffer]()
        for name, field in schema.items():
            if name in stored and field.can_keep(self._schema[name], stored[name]):
                cells += stored[name]
            else:
                with naming(f"item {index}, field {name!r}"):
                    cells += field.to_cells(self._value(index, name, stored, field))
        return cells

    def _record(self, index: int, schema: Schema) -> dict[str, Any]:
        stored = reader_of(self._table).cells(index)
        return {name: self._value(index, name, stored, field) for name, field in schema.items()}

    def _value(self, index: int, name: str, stored: dict[str, list[memoryview]], wanted: Field) -> Any:
        if name == SAMPLE_IDS.name:
            return self._ids[index]
        if name not in self._schema:
            return None  # The wanted field is Optional.
        field, cells = self._schema[name], stored[name]
        file = field.stored_file(cells) if takes_files(wanted) else None
        return field.from_cells(cells) if file is None else file
