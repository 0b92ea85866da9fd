"""What `mode="resume"` finds at the destination: a pack to continue, a finished one, or nothing."""

from __future__ import annotations

import errno
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from tensoryard.errors import MismatchError
from tensoryard.fields import schema_difference, schema_from_json
from tensoryard.format import Manifest, PartEntry, read_manifest, writer_of
from tensoryard.packing._journal import Journal, plans_in
from tensoryard.packing._plan import Plan, Request, digest_of
from tensoryard.storage import Storage


class Unfinished(NamedTuple):
    journal: Journal
    plan: Plan
    pieces: list[int]  # The finished ones.


def marked(parts: list[PartEntry], plan: Plan) -> list[PartEntry]:
    """The first part's entry says which pack began there, so that resuming a finished pack does nothing."""
    mark = {"request": plan.request.digest, "seed": plan.seed}
    return [{**parts[0], "pack": mark}, *parts[1:]] if parts else []


def packs_of(request: Request, head: Manifest) -> list[str]:
    """The writers of the packs in a table that had this request."""
    digest = request.digest
    return [writer_of(p["name"]) or "" for p in head.parts if p.get("pack", {}).get("request") == digest]


def was_done_since(request: Request, earlier: Collection[str], head: Manifest) -> bool:
    return any(writer not in earlier for writer in packs_of(request, head))


def find_pack(storage: Storage, request: Request) -> Unfinished | Manifest | None:
    """The pack to continue, the table if it holds this pack already, or None for a fresh start."""
    head = read_manifest(storage)
    ours, others = [], []
    for journal, plan in plans_in(storage, head):
        if journal.is_committed(head):
            with suppress(OSError):
                journal.tidy()
        elif was_done_since(plan.request, plan.earlier, head):
            continue
        elif plan.request.digest == request.digest:
            ours.append(Unfinished(journal, plan, journal.finished_pieces()))
        else:
            others.append(plan)
    for pack in sorted(ours, key=lambda pack: len(pack.pieces), reverse=True):
        if pack.journal.join():
            return pack
    if packs_of(request, head):
        return head
    if others:
        plan = min(others, key=lambda plan: plan.request.source != request.source)
        raise MismatchError(
            f"cannot resume the pack into {storage.where()}: {_difference(plan.request, request)}; give what "
            f"it was given, or start again with the mode {plan.mode!r} and free its space with `tensoryard "
            "clean`"
        )
    if head.kind is not None:
        raise FileExistsError(
            errno.EEXIST,
            f"A {head.kind} exists here, but no pack of this source as it is now, with these options, "
            "metadata and version; use the mode 'overwrite' to replace it, 'append' to add the whole source "
            "to it, or another path",
            storage.where(),
        )
    return None


def _difference(before: Request, now: Request) -> str:
    if before.source != now.source:
        if before.origin == now.origin:
            return (
                f"its source, {now.origin}, has changed since (a file counts as changed if only its date has)"
            )
        return f"its source was {before.origin}, and this is {now.origin}"
    if digest_of(before.options) != digest_of(now.options):
        return f"its options were {before.options!r:.300}, and these are {now.options!r:.300}"
    if not before.schema or not now.schema:
        return f"it was given {'a' if before.schema else 'no'} schema"
    schemas = schema_from_json(before.schema), schema_from_json(now.schema)
    return f"its schema differs: {schema_difference(*schemas) or 'the fields are in another order'}"
