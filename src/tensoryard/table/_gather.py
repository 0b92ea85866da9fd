"""From the parts of all ranks to one commit on `dst`, which fetches those that it cannot see."""

from __future__ import annotations

import operator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from tensoryard.errors import CorruptError, MismatchError
from tensoryard.fields import Schema, schema_difference, schema_from_json, schema_to_json
from tensoryard.format import (
    PartEntry,
    committed_files,
    file_size,
    mark,
    new_writer_id,
    part_name,
    unmark,
    verify_part,
)
from tensoryard.ranks import Agreement, Link
from tensoryard.storage import Range
from tensoryard.table._catalog import Destination
from tensoryard.table._part_writer import PartWriter


class Gathering:
    """One rank's side of a gather, which may be run again after a failure."""

    def __init__(self, destination: Destination, schema: Schema) -> None:
        self._destination, self._storage, self._schema = destination, destination.storage, schema
        self._on_disk = not self._storage.in_ram
        self._mode = destination.mode  # As given: a commit changes the destination's.
        # Copies get new names, since the originals are deleted and the disk may be shared after all.
        self._copier = new_writer_id()
        self._copies: list[str] = []
        self.may_be_committed = False
        self.moved = False  # Whether parts of this rank are gone from its disk.

    def run(self, ranks: Agreement, dst: int, writer: PartWriter, with_ids: bool | None) -> None:
        with ranks, ExitStack() as until_committed:
            until_committed.callback(self._delete_uncommitted_copies)
            own_parts = writer.spill()
            dst = operator.index(dst)
            with_ids = agree(ranks, self._schema, self._mode, dst, with_ids, self._on_disk)
            parts: list[list[PartEntry]] = []
            hidden: list[list[int]] = []
            folders: list[str] = []

            def look_for(offers: list[tuple[str, list[PartEntry]]]) -> list[list[int]]:
                folders.extend(folder for folder, _ in offers)
                parts.extend(own for _, own in offers)
                hidden.extend([] if rank == dst else self._hidden(own) for rank, own in enumerate(parts))
                return hidden

            offer = self._storage.where(), own_parts
            to_send = [own_parts[number] for number in ranks.deal(offer, look_for, dst)]
            if to_send:
                link = until_committed.enter_context(Link(ranks, dst))
                for part in to_send:
                    link.send(file_size(part), partial(self._read, part["name"]))
            for rank, numbers in enumerate(hidden):
                if numbers:
                    self._fetch(ranks, rank, folders[rank], parts[rank], numbers)
            ranks.barrier()
            self.may_be_committed = True
            ranks.decide(None, lambda _: self._commit(parts, with_ids), dst)
            if not to_send:  # Before the last barrier, so that no marker is left when `dst` returns.
                writer.release({part["name"] for part in own_parts})
        if self._on_disk and to_send:
            self.moved = True
            if self._delete([part["name"] for part in to_send]):
                writer.release({part["name"] for part in own_parts})

    def _hidden(self, parts: list[PartEntry]) -> list[int]:
        def is_visible(part: PartEntry) -> bool:
            try:
                return self._storage.size(part["name"]) == file_size(part)
            except FileNotFoundError:
                return False

        return [number for number, part in enumerate(parts) if not is_visible(part)]

    def _read(self, name: str, start: int, into: memoryview) -> None:
        with committed_files():
            self._storage.read_ranges([Range(name, start, into)])

    def _fetch(
        self, ranks: Agreement, rank: int, folder: str, parts: list[PartEntry], numbers: list[int]
    ) -> None:
        mark(self._storage, self._copier)
        with Link(ranks, rank) as link:
            for number in numbers:
                original = parts[number]["name"]
                part = parts[number] = {**parts[number], "name": part_name(self._copier, rank, number)}
                self._copies.append(part["name"])
                self._storage.write(part["name"], link.receive(file_size(part)), file_size(part))
                try:
                    if self._on_disk:  # Now, while the original is still there.
                        verify_part(self._storage, part)
                except CorruptError as error:
                    raise CorruptError(
                        f"the file {original} of {ranks.name(rank)}, in {folder}, arrived with a wrong "
                        "checksum; if another gather fails too, it is damaged there: put its records anew"
                    ) from error

    def _commit(self, parts: list[list[PartEntry]], with_ids: bool) -> None:
        destination = self._destination
        there = {part["name"] for part in destination.head.parts}  # After a try that failed only afterwards.
        new = [
            {**part, "rank": rank}
            for rank, own in enumerate(parts)
            for number, part in enumerate(own)
            if there.isdisjoint([part["name"], part_name(self._copier, rank, number)])
        ]
        earlier_ranks = destination.head.content.get("ranks", 0) if destination.appends else 0
        destination.commit(self._schema, new, {}, ranks=max(len(parts), earlier_ranks), ids=with_ids)
        if self._copies:
            unmark(self._storage, self._copier)

    def _delete_uncommitted_copies(self) -> None:
        if self._copies and not self.may_be_committed and self._delete(self._copies):
            unmark(self._storage, self._copier)

    def _delete(self, names: list[str]) -> bool:
        with suppress(OSError):  # The marker then stays, and `clean` gets what is left.
            for name in names:
                self._storage.delete(name)
            return True
        return False


def agree(
    ranks: Agreement, schema: Schema, mode: str, dst: int, with_ids: bool | None, on_disk: bool
) -> bool:
    """Check that all ranks write the same table in the same way, and tell whether it has sample ids."""
    if not 0 <= dst < ranks.size:
        raise ValueError(f"dst is {dst}, and the group's ranks count from 0 to {ranks.size - 1}")
    terms = {"dst": dst, "ids": with_ids, "schema": schema_to_json(schema), "mode": mode, "on_disk": on_disk}
    return ranks.together(lambda: terms, partial(_compare, ranks))


def _compare(ranks: Agreement, terms: list[dict[str, Any]]) -> bool:
    first, ids = terms[0], [each["ids"] for each in terms]
    for rank, other in enumerate(terms):
        both = f"{ranks.name(0)} and {ranks.name(rank)}"
        if other["dst"] != first["dst"]:
            raise MismatchError(
                f"{both} gather to dst={first['dst']} and dst={other['dst']}; pass the same on all"
            )
        if other["mode"] != first["mode"]:
            raise MismatchError(
                f"{both} have mode={first['mode']!r} and {other['mode']!r}; pass the same on all"
            )
        if other["on_disk"] and not terms[first["dst"]]["on_disk"]:
            raise MismatchError(
                f"{ranks.name(rank)} has a path, but dst, {ranks.name(first['dst'])}, has path=None, so the "
                "records would be in RAM alone; give dst a path, or pass None on all"
            )
        schemas = first["schema"], other["schema"]
        if schemas[0] != schemas[1] and (difference := schema_difference(*map(schema_from_json, schemas))):
            raise MismatchError(f"{both} have different schemas: {difference}")
    if True in ids and False in ids:
        with_ids, without = ranks.name(ids.index(True)), ranks.name(ids.index(False))
        raise MismatchError(
            f"{with_ids} put records with sample ids and {without} without; give all one, or none"
        )
    return True in ids
