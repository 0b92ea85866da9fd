"""A table, or a view of one, as a source."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from tensoryard.fields import SAMPLE_IDS, Field, Schema, naming
from tensoryard.packing.sources._shards import check_fields
from tensoryard.packing.sources._sink import Sink
from tensoryard.packing.sources._source import Choices, Source, ranges_by_count
from tensoryard.storage import Buffer
from tensoryard.table import Table, reader_of


class TableSource(Source):
    """Copies stored cells where it can, and else hands images on as the files they are."""

    format = "a table"

    def __init__(self, table: Table, choices: Choices) -> None:
        self._table, self._schema, self.choices, self.inputs = table, table.schema, choices, len(table)
        ids = table.ids
        self._ids = np.empty(0, np.int64) if ids is None else ids.numpy()
        # A table with ids is read in their order, so a view in another order cannot keep both.
        self.has_ids = ids is not None and bool((np.diff(self._ids) >= 0).all())
        if ids is not None and not self.has_ids:
            self.left_out.add("sample id(s)", "to keep them, select the records in their order", len(ids))

    @property
    def is_fork_safe(self) -> bool:
        return not any(stored.storage.is_remote for stored in reader_of(self._table).sources())

    def fingerprint(self) -> Any:
        digest = reader_of(self._table).summary().digest
        # Unfinished packs have the type's name in their plans, so it stays as it first was.
        return {"type": "tensoryard.table._table.Table", "length": self.inputs, "content": f"{digest:016x}"}

    def metadata(self) -> dict[str, Any]:
        return self._table.metadata

    def infer_schema(self) -> Schema:
        return {
            name: field.with_inferred_size(None) if field.size_inferred else field
            for name, field in self._schema.items()
        }

    def pieces(self, schema: Schema) -> Iterable[range]:
        with naming("the table"):
            check_fields([*self._schema, SAMPLE_IDS.name], schema, all_fields=False)
        return ranges_by_count(len(self._table))

    def read(self, piece: range, sink: Sink) -> None:
        for index in piece:
            make_cells = partial(self._cells, index, sink.schema)
            sink.put_cells(f"item {index}", make_cells, partial(self._record, index, sink.schema))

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
        field, cells = self._schema[name], stored[name]
        file = field.stored_file(cells) if wanted.takes_files else None
        return field.from_cells(cells) if file is None else file
