"""A Hugging Face Dataset, read as the Arrow columns that it keeps, so that no image is decoded."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from tensoryard.fields import Json, Schema, naming
from tensoryard.packing.sources._arrow import BatchPacker, arrow_fields, class_metadata, item_features
from tensoryard.packing.sources._shards import columns_to_read
from tensoryard.packing.sources._sink import Sink
from tensoryard.packing.sources._source import (
    BATCH_BYTES,
    About,
    Choices,
    Source,
    even_spans,
    piece_bytes_for,
    ranges_by_count,
)
from tensoryard.packing.sources._values import check_fields, takes_files


class HuggingFaceSource(Source):
    def __init__(self, dataset: Any, choices: Choices) -> None:
        self._choices = choices
        shown = None if dataset.format["output_all_columns"] else dataset.format["columns"]
        self._names, features = list(shown or dataset.column_names), dataset.features.to_dict()
        self._features = item_features({name: features[name] for name in self._names})
        self._dataset, self._fingerprint = dataset.with_format("arrow"), dataset._fingerprint
        self._row_bytes = dataset.data.nbytes // max(dataset.data.num_rows, 1) + 1
        self._length, self._folder = len(dataset), os.getcwd()
        self.about = About("a Hugging Face Dataset", self._length, metadata=class_metadata(self._features))

    def fingerprint(self) -> Any:
        return {"type": "datasets.Dataset", "length": self._length, "fingerprint": self._fingerprint}

    def infer_schema(self) -> Schema:
        wanted = [name for name in self._names if name in (self._choices.wanted or self._names)]
        fields = arrow_fields(self._dataset.data.table.select(wanted), self._features, self._choices.has_map)
        return {name: fields.get(name, Json()) for name in self._names}

    def pieces(self, schema: Schema) -> Iterable[range]:
        with naming("the dataset"):
            check_fields(self._names, schema)
        size = self._length * self._row_bytes
        spans = even_spans(self._length, size, piece_bytes_for(size))
        has_files = any(map(takes_files, schema.values()))
        # Images that are only paths take no room here, and still make work.
        return ranges_by_count(self._length) if has_files and self._row_bytes < 1024 else spans

    def read(self, piece: range, sink: Sink) -> None:
        packer, row = BatchPacker(sink, "row", [self._folder]), piece.start
        for span in even_spans(len(piece), len(piece) * self._row_bytes, BATCH_BYTES):
            table = self._dataset[piece.start + span.start : piece.start + span.stop].select(
                columns_to_read(self._names, sink)
            )
            for batch in table.combine_chunks().to_batches():
                packer.put(batch, row)
                row += len(batch)
