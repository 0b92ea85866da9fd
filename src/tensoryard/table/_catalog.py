"""What a manifest says of a table, and the rules by which writers change it.

A table's `content` holds "schema" and "metadata". That of a gathered table also holds "ranks", their number,
with a "rank" in each part's entry, and "ids": true if every part has the strip SAMPLE_IDS. One that is
written in the mode "resume" holds "job", the id of the job that may add to it, and "dataset", which
names what its sample ids count.
"""

from __future__ import annotations

import errno
import json
from collections.abc import Mapping, Sequence
from typing import Any

from tensoryard.errors import CorruptError, MismatchError, SchemaError
from tensoryard.fields import Schema, naming, plain_json, schema_from_json, schema_to_json
from tensoryard.format import (
    Change,
    FencedError,
    Manifest,
    PartEntry,
    check_can_commit,
    commit,
    manifest_name,
    read_manifest,
)
from tensoryard.storage import Storage
from tensoryard.table._appending import append_difference, schema_with_parts
from tensoryard.table._part_writer import PartWriter

KIND = "table"
MODES = ("create", "append", "overwrite")


def stored_schema(storage: Storage, manifest: Manifest) -> Schema:
    manifest.expect(KIND, storage)
    try:
        return schema_from_json(manifest.content["schema"])
    except (LookupError, TypeError, SchemaError) as error:
        where = storage.where(manifest_name(manifest.number))
        raise CorruptError(f"{where} has a malformed schema ({error!r})") from None


def checked_metadata(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    with naming("metadata"):
        return plain_json(dict(metadata or {}))


def _holds(whole: dict[str, Any], items: dict[str, Any]) -> bool:
    """Compared as JSON, in which 1, 1.0 and True differ."""
    return all(key in whole and json.dumps(whole[key]) == json.dumps(value) for key, value in items.items())


class Destination:
    """One writer's commits to a table. The constructor refuses what the first commit would refuse."""

    def __init__(self, storage: Storage, mode: str) -> None:
        if mode not in MODES:
            raise ValueError(f"mode must be one of {MODES}; got {mode!r}")
        self.storage, self.mode = storage, mode
        self.head = read_manifest(storage)
        self.in_doubt = False  # A commit raised, but may have happened: its parts must stay.
        self.committed: set[str] = set()  # The names of the parts that have come since, ours among them.
        self._empty_content: dict[str, Any] | None = None  # Of our try at a first commit without parts.
        self.check_mode(self.head)
        check_can_commit(storage)

    @property
    def appends(self) -> bool:
        """Whether the next commit adds to the records of `head`."""
        return self.mode == "append" and self.head.kind is not None

    def check_schema(self, schema: Schema, with_ids: bool = False, head: Manifest | None = None) -> None:
        head = head or self.head
        if self.mode != "append" or head.kind is None:
            return
        if difference := append_difference(stored_schema(self.storage, head), schema):
            raise MismatchError(
                f"cannot append to {self.storage.where()}, whose schema differs: {difference}"
            )
        if head.content.get("ids", False) != with_ids:
            raise MismatchError(
                f"cannot append to {self.storage.where()}: all records need sample ids, or none"
            )

    def commit(
        self, schema: Schema, parts: Sequence[PartEntry], metadata: dict[str, Any], **extra: Any
    ) -> None:
        """Commit those of `parts` that are not yet, with `extra` in the content. Later commits append.

        It may be interrupted anywhere and called again, also by a signal handler: no part is added twice.
        """
        known, was_in_doubt = self.head, self.in_doubt

        def decide(head: Manifest) -> Change:
            self.in_doubt = was_in_doubt  # Any attempt before this one was refused for certain.
            if head is not known:  # Another commit came first, perhaps our own failed one.
                self.committed |= head.names_since(known)
            new = [part for part in parts if part["name"] not in self.committed]
            if len(new) < len(parts) or (not head.parts and head.content == self._empty_content):
                self.mode = "append"
            self.check_mode(head)
            self.check_schema(schema, extra.get("ids", False), head)
            change = self._change(head, schema, new, metadata, extra)
            if not (change.append or new):
                self._empty_content = change.content
            self.in_doubt = True
            return change

        try:
            head = commit(self.storage, known, decide)
        except FencedError:
            self.in_doubt = was_in_doubt
            raise
        self.mode = "append"
        self.committed.update(part["name"] for part in parts)
        self.head, self.in_doubt = head, False

    def catch_up(self) -> Manifest:
        """Read what has been committed since `head`."""
        known = self.head
        head = read_manifest(self.storage, known)
        self.committed |= head.names_since(known)
        self.head = head
        return head

    def discard(self, writer: PartWriter) -> None:
        """Delete what `writer` holds and has certainly not committed."""
        if not self.in_doubt:
            writer.discard(self.committed)

    def _change(
        self,
        head: Manifest,
        schema: Schema,
        parts: Sequence[PartEntry],
        metadata: dict[str, Any],
        extra: dict[str, Any],
    ) -> Change:
        appends = self.mode == "append" and head.kind is not None
        stored = stored_schema(self.storage, head) if appends else schema
        joined = schema_with_parts(stored, schema, self.storage, parts)
        if not appends:
            return Change(KIND, {"schema": schema_to_json(joined), "metadata": metadata, **extra}, parts)
        if schema_to_json(joined) != schema_to_json(stored):
            extra = {**extra, "schema": schema_to_json(joined)}
        content = head.content  # The same object tells the manifest that it need not hold it again.
        if not (_holds(content, extra) and _holds(content["metadata"], metadata)):
            content = {**content, **extra, "metadata": {**content["metadata"], **metadata}}
        return Change(KIND, content, parts, append=True)

    def check_mode(self, head: Manifest) -> None:
        if head.kind is None:
            return
        if self.mode == "create":
            remedy = "use the mode 'append' or 'overwrite'" if head.kind == KIND else "use another path"
            if "job" in head.content:
                remedy = "use the mode 'resume' to go on with its job, or 'overwrite' to lose its records"
            raise FileExistsError(errno.EEXIST, f"A {head.kind} exists here; {remedy}", self.storage.where())
        head.expect(KIND, self.storage)
