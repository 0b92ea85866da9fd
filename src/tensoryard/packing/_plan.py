"""A pack's plan: what was asked for, and all that its first run decides and a resumed one must keep."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

from tensoryard.errors import Error
from tensoryard.fields import SAMPLE_IDS, Array, Schema, schema_from_json, schema_to_json
from tensoryard.packing._journal import Note, digest_of
from tensoryard.packing._options import PackOptions
from tensoryard.packing.engines import call_in_worker
from tensoryard.packing.sources import Described, Source
from tensoryard.storage import is_url
from tensoryard.table import Destination, stored_schema


def request_of(given: Any, source: Source, options: PackOptions) -> tuple[Note, str]:
    """All that decides a pack's records, and its source in words."""
    known, origin = [source.fingerprint(), source.metadata()], f"a {type(given).__name__}"
    if isinstance(given, Described):
        known.append({name: str(value) for name, value in vars(given).items() if name != "path"})
        given = given.path
    if isinstance(given, str | os.PathLike):  # Shards of two datasets often have the same names and sizes.
        path = os.path.expanduser(os.fsdecode(given))
        origin = path.rstrip("/") if is_url(path) else os.path.realpath(path)
        known.append(origin)
    request = {"source": digest_of(known), **options.request()}
    return request, origin if source.inputs is None else f"{origin} ({source.inputs:,} inputs)"


def new_plan(destination: Destination, source: Source, options: PackOptions, may_fork: bool) -> Note:
    inferred = not options.has_whole_schema and not destination.appends
    if options.has_whole_schema:
        schema = options.final_schema({})
    elif destination.appends:
        schema = options.final_schema(stored_schema(destination.storage, destination.head), appends=True)
        _count_other_columns(source, schema)
    else:
        in_worker = may_fork and not source.needs_this_process(None)
        schema = options.final_schema(call_in_worker(lambda _: source.chosen_schema(), in_worker))
    keeps_ids = source.has_ids and (not destination.appends or destination.head.content.get("ids", False))
    if source.has_ids and not keeps_ids:
        source.left_out.add("sample id(s)", "the table that is appended to has none", source.inputs or 1)
    return {
        "ids": keeps_ids,
        "mode": destination.mode,
        "schema": schema_to_json(schema),
        "inferred": inferred,
        "seed": source.seed,
    }


def written_schema(plan: Note) -> Schema:
    """With the hidden field of sample ids, if the table gets them."""
    schema = schema_from_json(plan["schema"])
    return {**schema, SAMPLE_IDS.name: Array("int64")} if plan.get("ids") else schema


def _count_other_columns(source: Source, schema: Schema) -> None:
    with suppress(Error):  # The table's schema may fit where inference fails.
        for name in source.chosen_schema() if source.needs_schema else ():
            if name not in schema:
                source.left_out.add(f"column {name!r}", "the table that is appended to lacks it")
