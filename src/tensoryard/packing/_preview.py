"""How a source would be packed, from a look at its start: the command line's --dry-run."""

from __future__ import annotations

from typing import Any

from tensoryard.format import new_writer_id
from tensoryard.packing._options import PackOptions
from tensoryard.packing.sources import LeftOut, PartSink, Reading, Source, peek
from tensoryard.storage import open_storage
from tensoryard.table import PartWriter

MOST_INPUTS = 20_000
_RECORDS_SHOWN, _RECORDS_CHECKED = 3, 16


def preview(given: Any, options: PackOptions) -> dict[str, Any]:
    """JSON values. Nothing is written."""
    source = options.open(given, MOST_INPUTS)
    about, schema, left_out = source.about, options.new_schema(source), LeftOut(source.about.unused)
    for name in source.infer_schema() if options.fields else ():
        if name not in schema:
            left_out.add(f"column {name!r}", "it is not in fields")
    records, skipped = _first_records(source, Reading(schema, all_fields=options.wanted is None), left_out)
    inputs = "not known before packing" if about.inputs is None else about.inputs
    return {
        "format": about.format,
        **about.details,
        "inputs": "not counted: only a part of the source was looked at" if about.is_partial else inputs,
        "fields": {name: repr(field) for name, field in schema.items()},
        "classes": about.metadata.get("classes", []),
        "records": records,
        "left out": [*left_out.lines(), *about.metadata.get("skipped", []), *skipped],
    }


def _first_records(source: Source, reading: Reading, left_out: LeftOut) -> tuple[dict[str, Any], list[str]]:
    """A few records in words, by their places, and the bad inputs among the first."""
    schema = reading.schema
    writer = PartWriter(open_storage(None), schema, new_writer_id())
    sink, shown = PartSink(writer, reading, skip=True), dict[str, Any]()
    for one in peek(source.read, source.first_pieces(schema), reading, _RECORDS_CHECKED, left_out=left_out):
        number = writer.next_id
        sink.put(one.place, one.get)
        if writer.next_id > number < _RECORDS_SHOWN:
            record = writer.get(number)
            shown[one.place] = {name: field.describe(record[name]) for name, field in schema.items()}
    return shown, sink.skipped
