"""How a source would be packed, from a look at its start: the command line's --dry-run."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from tensoryard.fields import Field, Schema
from tensoryard.format import new_writer_id
from tensoryard.packing._options import PackOptions
from tensoryard.packing.sources import PartSink, Source, peek
from tensoryard.storage import open_storage
from tensoryard.table import PartWriter

_RECORDS_SHOWN, _RECORDS_CHECKED = 3, 16
_CHARACTERS_SHOWN = 60


def preview(given: Any, options: PackOptions) -> dict[str, Any]:
    """JSON values. Nothing is written, and the time does not grow with the source."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        source = options.open(given, is_preview=True)
        schema = options.final_schema({} if options.has_whole_schema else source.chosen_schema())
        source.all_fields = options.schema is None and options.fields is None
        records, sink = _first_records(source, schema)
    metadata = source.metadata()
    inputs = "not known before packing" if source.inputs is None else source.inputs
    return {
        "format": source.format,
        **source.describe(),
        "inputs": "not counted: only a part of the source was looked at" if source.is_partial else inputs,
        "fields": {name: repr(field) for name, field in schema.items()},
        "classes": metadata.get("classes", []),
        "records": records,
        "left out": [*source.left_out.lines(), *metadata.get("skipped", []), *sink.skipped],
        "warnings": [*dict.fromkeys(str(warning.message) for warning in said), *sink.doubts.values()],
    }


def _first_records(source: Source, schema: Schema) -> tuple[dict[str, Any], PartSink]:
    writer = PartWriter(open_storage(None), schema, new_writer_id())
    sink, shown = PartSink(writer, skip=True), dict[str, Any]()
    inputs = peek(
        source.read, source.first_pieces(schema), schema, _RECORDS_CHECKED, left_out=source.left_out
    )
    for one in inputs:
        number = writer.next_id
        sink.put(one.place, one.get)
        if writer.next_id > number < _RECORDS_SHOWN:
            record = writer.get(number)
            shown[one.place] = {name: _summary(record[name], field) for name, field in schema.items()}
    return shown, sink


def _summary(value: Any, field: Field) -> Any:
    if field.takes_files:
        return f"{value.shape[-1]} x {value.shape[-2]} pixels"
    if isinstance(value, torch.Tensor):
        if value.ndim == 0 and not value.is_complex():
            return value.item()
        return f"{tuple(value.shape)}: {str(value.flatten()[:8].tolist())[1:-1]}" + ", ..." * (
            value.numel() > 8
        )
    text = value if isinstance(value, str) else repr(value)
    return text if len(text) <= _CHARACTERS_SHOWN else text[:_CHARACTERS_SHOWN] + "..."
