"""What `mode="resume"` finds at the destination: a pack to continue, a finished one, or nothing."""

from __future__ import annotations

import errno
import os
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from tensoryard.errors import MismatchError
from tensoryard.fields import Schema, schema_difference, schema_from_json, schema_to_json
from tensoryard.format import Manifest, PartEntry, read_manifest, writer_of
from tensoryard.packing._datasets import DatasetSource, IterableSource
from tensoryard.packing._journal import Journal, Note, digest_of, plans_in
from tensoryard.packing._pool import map_in_processes
from tensoryard.packing._source import Source
from tensoryard.packing._spot_check import changed_item, differs
from tensoryard.storage import Storage
from tensoryard.table import stored_schema


class Unfinished(NamedTuple):
    journal: Journal
    plan: Note
    has_pieces: bool  # If not, there was nothing to check the source against.


def request_of(source: Source, path: str | None, schema: Schema | None, options: Mapping[str, Any]) -> Note:
    """All that decides a pack's records."""
    known = [source.identity(), source.metadata()]
    if path is not None:  # Shards of two datasets often have the same names and sizes.
        known.append(path.rstrip("/") if "://" in path else os.path.realpath(path))
    return {
        "source": digest_of(known),
        "schema": schema and schema_to_json(schema),
        "options": dict(options),
    }


def seed_of(source: Source) -> int | None:
    """A dataset's random numbers come from this, and a resumed pack must go on drawing the same ones."""
    return source._seed if type(source) is DatasetSource else None


def marked(parts: list[PartEntry], plan: Note) -> list[PartEntry]:
    """The first part's entry says which pack began there, so that resuming a finished pack does nothing."""
    mark = {"request": digest_of(plan["request"]), "seed": plan["seed"]}
    return [{**parts[0], "pack": mark}, *parts[1:]] if parts else []


def packs_of(request: Note, head: Manifest) -> dict[str | None, PartEntry]:
    """The packs in a table that had this request: their writers and first parts."""
    digest = digest_of(request)
    return {writer_of(p["name"]): p for p in head.parts if p.get("pack", {}).get("request") == digest}


def find_pack(
    storage: Storage, source: Source, request: Note, origin: str, may_fork: bool
) -> Unfinished | Manifest | None:
    """The pack to continue, the table if it holds this pack already, or None for a fresh start."""
    head = read_manifest(storage)
    ours, others = [], []
    for journal, plan in plans_in(storage, head):
        if journal.is_committed(head):
            with suppress(OSError):
                journal.tidy()
        elif set(packs_of(plan["request"], head)) <= set(plan["earlier"]):  # Or it was since done afresh.
            if digest_of(plan["request"]) == digest_of(request):
                ours.append((journal.finished_pieces(), journal, plan))
            else:
                others.append(plan)
    refusal = None
    for pieces, journal, plan in sorted(ours, key=lambda pack: -len(pack[0])):
        if (item := _changed_item(source, journal, plan, pieces, may_fork)) is not None:
            refusal = _refusal(storage, plan, f"item {item} of the source is not what it was")
        elif (pieces or not refusal) and journal.join():
            return Unfinished(journal, plan, bool(pieces))
    if refusal:
        raise refusal
    if _holds(storage, head, source, list(packs_of(request, head).values())):
        return head
    if others:
        plan = min(others, key=lambda plan: plan["request"]["source"] != request["source"])
        raise _refusal(storage, plan, _difference(plan, request, origin))
    if head.kind is not None:
        raise FileExistsError(
            errno.EEXIST,
            f"A {head.kind} exists here, but no pack of this source as it is now, with these options; use "
            "the mode 'overwrite' to replace it, 'append' to add the whole source to it, or another path",
            storage.where(),
        )
    return None


def _changed_item(
    source: Source, journal: Journal, plan: Note, pieces: list[int], may_fork: bool
) -> int | None:
    if type(source) is not DatasetSource:
        return None
    source._seed, schema = plan["seed"], schema_from_json(plan["schema"])

    def check(_: None, storage: Any) -> int | None:
        return changed_item(source, schema, Journal(storage, journal.writer), pieces)

    # In a worker: handles that a dataset opens lazily must not be shared by a later fork.
    (item,) = map_in_processes(check, [None], int(may_fork), journal.storage)
    return item


def _holds(storage: Storage, head: Manifest, source: Source, first_parts: list[PartEntry]) -> bool:
    if first_parts and isinstance(source, IterableSource):
        source = DatasetSource(list(islice(source._items, 1)))
    if type(source) is not DatasetSource:
        return bool(first_parts)
    skipped = head.content.get("metadata", {}).get("skipped", [])
    for part in first_parts:
        source._seed = source._seed if part["pack"]["seed"] is None else part["pack"]["seed"]
        if source.inputs and not differs(source, 0, stored_schema(storage, head), storage, part, skipped):
            return True
    return False


def _refusal(storage: Storage, plan: Note, cause: str) -> MismatchError:
    return MismatchError(
        f"cannot resume the pack into {storage.where()}: {cause}; give what it was given, or start again "
        f"with the mode {plan['mode']!r} and free its space with `tensoryard clean`"
    )


def _difference(plan: Note, request: Note, origin: str) -> str:
    before = plan["request"]
    if before["source"] != request["source"]:
        if plan["origin"] == origin:
            return f"its source, {origin}, has changed since (a file counts as changed if only its date has)"
        return f"its source was {plan['origin']}, and this is {origin}"
    if before["options"] != request["options"]:
        return f"its options were {before['options']}, and these are {request['options']}"
    if not before["schema"] or not request["schema"]:
        return f"it was given {'a' if before['schema'] else 'no'} schema"
    schemas = schema_from_json(before["schema"]), schema_from_json(request["schema"])
    return f"its schema differs: {schema_difference(*schemas) or 'the fields are in another order'}"
