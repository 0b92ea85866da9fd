"""What `mode="resume"` finds at the destination: a pack to continue, a finished one, or nothing."""

from __future__ import annotations

import errno
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from tensoryard.errors import CorruptError, MismatchError, SchemaError
from tensoryard.fields import Schema, schema_difference, schema_from_json
from tensoryard.format import Manifest, PartEntry, new_writer_id, read_manifest, writer_of
from tensoryard.packing._journal import Journal, Note, digest_of, plans_in
from tensoryard.packing.engines import call_in_worker
from tensoryard.packing.sources import Source, peek, spread
from tensoryard.storage import Storage, open_storage
from tensoryard.table import PartWriter, Stored, stored_schema

_SPOT_CHECKS = 8


class Unfinished(NamedTuple):
    journal: Journal
    plan: Note
    pieces: list[int]  # The finished ones.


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
        was_done_afresh = not set(packs_of(plan["request"], head)) <= set(plan["earlier"])
        if journal.is_committed(head):
            with suppress(OSError):
                journal.tidy()
        elif was_done_afresh:
            continue
        elif digest_of(plan["request"]) == digest_of(request):
            ours.append(Unfinished(journal, plan, journal.finished_pieces()))
        else:
            others.append(plan)
    refusal = None
    for pack in sorted(ours, key=lambda pack: len(pack.pieces), reverse=True):
        source.seed = pack.plan["seed"]
        if place := _changed_input(source, pack, may_fork):
            refusal = _refusal(storage, pack.plan, f"{place} of the source is not what it was")
        elif (pack.pieces or not refusal) and pack.journal.join():
            return pack
    if refusal:
        raise refusal
    if any(_is_start_of(source, part, storage, head) for part in packs_of(request, head).values()):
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


def _changed_input(source: Source, pack: Unfinished, may_fork: bool) -> str | None:
    """The place of an input at the start of a finished piece that is no longer what was packed."""
    if source.has_exact_fingerprint or source.is_one_shot:  # A one-shot source's pieces hold their inputs.
        return None

    def spot_check(storage: Storage) -> str | None:
        journal, schema = Journal(storage, pack.journal.writer), schema_from_json(pack.plan["schema"])
        chosen = {pack.pieces[spot] for spot in spread(len(pack.pieces), _SPOT_CHECKS)}
        for number, piece in zip(range(max(chosen, default=-1) + 1), source.pieces(schema)):
            receipt = journal.receipt(number) if number in chosen else None
            if receipt and receipt["parts"]:
                stored = Stored(storage, schema, receipt["parts"][:1])
                if place := _changed_start(source, [piece], schema, stored, receipt["skipped"]):
                    return place
        return None

    return call_in_worker(spot_check, may_fork, pack.journal.storage)


def _is_start_of(source: Source, part: PartEntry, storage: Storage, head: Manifest) -> bool:
    if source.has_exact_fingerprint:
        return True
    source.seed, schema = part["pack"]["seed"], stored_schema(storage, head)
    skipped = head.content["metadata"].get("skipped", [])
    pieces = list(islice(source.first_pieces(schema), 1))
    return not _changed_start(source, pieces, schema, Stored(storage, schema, [part]), skipped)


def _changed_start(
    source: Source, pieces: Sequence[Any], schema: Schema, stored: Stored, skipped: Iterable[str]
) -> str | None:
    """The place of the first input of `pieces`, if that is certainly not the first record of `stored`."""
    try:
        before = list(map(bytes, stored.read(0)))
    except CorruptError:
        return None
    read_again = partial(_first_input, source, pieces, schema)
    place, once = read_again()
    if once in (None, before) or any(re.match(rf"{re.escape(place)}\b", entry) for entry in skipped):
        return None
    _, twice = read_again()
    if not once or not twice:
        return place
    # A cell that is random beyond the seed, such as the time, proves nothing.
    return place if any(a == b != old for a, b, old in zip(once, twice, before)) else None


def _first_input(source: Source, pieces: Sequence[Any], schema: Schema) -> tuple[str, list[bytes] | None]:
    """Its place and cells: none if it is gone or no longer fits the schema, None if it cannot be read."""
    inputs = peek(source.read, pieces, schema, 1)
    if not inputs:
        return "the first input", []
    place, record, error = inputs[0]
    try:
        if error:
            raise error
        writer = PartWriter(open_storage(None), schema, new_writer_id())
        return place, list(map(bytes, writer.encode(record)))
    except SchemaError:
        return place, []
    except Exception:
        return place, None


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
