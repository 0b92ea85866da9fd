"""The notes that let a killed pack be resumed, and the rules for packers that share them.

A pack has one writer id, however many processes work on it, so `clean` fences them all at once. Its notes are
a plan (what was asked for), a receipt for each finished piece, and a claim, which settles the race between a
packer that resumes the pack and a failing one that would delete it.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tensoryard.errors import Error
from tensoryard.format import FencedError, Manifest, read_manifest, writer_of
from tensoryard.packing._plan import Plan, digest_of
from tensoryard.runtime import for_each, warn_caller
from tensoryard.storage import Storage
from tensoryard.table import Destination

Note = dict[str, Any]
_VERSION = 2
_PLAN = "-plan.json"
_RESUMED, _DISCARDED = b'"resumed"', b'"discarded"'
_DELETING_THREADS = 16


@dataclass(frozen=True)
class Journal:
    storage: Storage
    writer: str

    def write_plan(self, plan: Plan) -> None:
        self._write(self.writer + _PLAN, {"plan": plan.to_json()})

    def write_receipt(self, piece: int, receipt: Note) -> None:
        """Attempts at one piece may replace each other's receipts: any of them will do."""
        self._write(self._receipt_name(piece), receipt)

    def receipt(self, piece: int) -> Note | None:
        return _read(self.storage, self._receipt_name(piece))

    def finished_pieces(self) -> list[int]:
        names = self.storage.names(f"{self.writer}-piece-")
        return sorted(int(match[1]) for name in names if (match := re.search(r"-([0-9]+)\.json$", name)))

    def is_open(self) -> bool:
        try:
            self.storage.read(self.writer + _PLAN)  # A network disk might answer `size` from its cache.
        except FileNotFoundError:
            return False
        return True

    def check_open(self) -> None:
        if not self.is_open():
            raise FencedError(
                f"{self.storage.where()} was cleaned or removed while it was being packed; pack it again"
            )

    def is_committed(self, head: Manifest) -> bool:
        return any(writer_of(part["name"]) == self.writer for part in head.parts)

    def join(self) -> bool:
        """Whether the pack can be resumed. If so, no failing packer will delete its work from now on."""
        joined = self._claim(_RESUMED)
        if joined and not self.is_open():
            self.storage.delete(self._claim_name)
            return False
        return joined

    def discard(self) -> None:
        """Delete a failed pack, unless it was ever resumed: another packer may count on its parts."""
        if self._claim(_DISCARDED):
            if not self.is_committed(read_manifest(self.storage)):
                self.storage.delete(self.writer + _PLAN)
                self._delete(set(self.storage.names(self.writer)) - {self._claim_name})
            self.storage.delete(self._claim_name)

    def tidy(self) -> None:
        """After the commit, delete the notes, and the parts of attempts that did not count."""
        self.storage.delete(self.writer + _PLAN)
        # A rival commits only on a state without our parts, and only if it then finds the plan. So if the
        # newest state has them after the plan is gone, no rival will ever commit what is deleted here.
        head, names = read_manifest(self.storage), set(self.storage.names(self.writer))
        if self.is_committed(head):
            self._delete(names - {part["name"] for part in head.parts})
        else:
            self._delete(name for name in names if not writer_of(name))

    @property
    def _claim_name(self) -> str:
        return f"{self.writer}-claim.json"

    def _receipt_name(self, piece: int) -> str:
        return f"{self.writer}-piece-{piece:06d}.json"

    def _claim(self, purpose: bytes) -> bool:
        with suppress(FileExistsError):
            self.storage.create(self._claim_name, purpose)
        with suppress(FileNotFoundError):
            return self.storage.read(self._claim_name) == purpose
        return False

    def _write(self, name: str, note: Note) -> None:
        note = {"version": _VERSION, "name": name, **note}
        data = json.dumps({"checksum": digest_of(note), **note}, separators=(",", ":")).encode()
        self.storage.write(name, [data], len(data))

    def _delete(self, names: Iterable[str]) -> None:
        for_each(self.storage.delete, names, _DELETING_THREADS)


def _read(storage: Storage, name: str) -> Note | None:
    """A note, or None if it is missing, damaged or of an earlier release."""
    try:
        note = json.loads(storage.read(name))
        if note.pop("checksum") != digest_of(note) or note["name"] != name:
            return None
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    if note["version"] > _VERSION:
        raise Error(f"{storage.where(name)} was written by a later release; upgrade tensoryard to resume")
    return note if note["version"] == _VERSION else None


def plans_in(storage: Storage, head: Manifest) -> Iterator[tuple[Journal, Plan]]:
    """The packs that left a plan here, and that no clean-up has fenced."""
    for name in sorted(storage.names()):
        writer = name.removesuffix(_PLAN)
        if writer != name and writer_of(f"{writer}-0.safetensors") and writer not in head.fenced:
            if note := _read(storage, name):
                yield Journal(storage, writer), Plan.from_json(note["plan"])
            elif Journal(storage, writer).is_open():
                warn_caller(
                    f"{storage.where(name)} is damaged or of an earlier release, so its pack's finished "
                    "pieces are not used; `tensoryard clean` deletes them"
                )


class PackDestination(Destination):
    """Commits a pack once, however many packers finish it."""

    journal: Journal | None = None

    def check_mode(self, head: Manifest) -> None:
        if self.journal is not None:
            if self.journal.is_committed(head):
                raise Error(f"another process has finished this pack into {self.storage.where()}")
            self.journal.check_open()
        super().check_mode(head)
