"""Manifests: the numbered files that say which parts a folder holds, and the commit that adds one."""

from __future__ import annotations

import errno
import json
import re
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from xxhash import xxh3_64_hexdigest

from tensoryard.errors import CorruptError, Error, MismatchError
from tensoryard.format._part import PartEntry, writer_of
from tensoryard.storage import Storage

FORMAT_VERSION = 1
KNOWN_FEATURES: frozenset[str] = frozenset()
_PREFIX = "manifest-"
_NAME = re.compile(_PREFIX + r"([0-9]{8,})\.json")
_SEAL = b'{"checksum":"%b",'
_SEAL_BYTES = len(_SEAL % (b"0" * 16))


class FencedError(Error):
    """A clean-up deleted parts that a writer had not yet committed."""


@dataclass(frozen=True)
class Manifest:
    """A committed state, with the manifests that it extends folded in. Number 0 is an empty folder."""

    number: int = 0
    kind: str | None = None  # "table" or "checkpoint"; None if only a clean-up has committed here.
    content: dict[str, Any] = field(default_factory=dict)
    parts: Sequence[PartEntry] = ()
    fenced: Sequence[str] = ()
    # For this manifest and those it extends, oldest first: its number, and how many parts it lists itself.
    chain: Sequence[tuple[int, int]] = ()

    def expect(self, kind: str, storage: Storage) -> Manifest:
        if self.kind is None:
            cause = f"No {kind} has been committed here"
            if any(map(writer_of, storage.names())):
                cause += ", but a writer has begun one (the mode 'resume' continues a pack that was killed)"
            raise FileNotFoundError(errno.ENOENT, cause, storage.where())
        if self.kind != kind:
            raise MismatchError(f"{storage.where()} holds a {self.kind}, not a {kind}; use another path")
        return self


@dataclass(frozen=True)
class Change:
    """What a commit does to the newest state."""

    kind: str | None
    content: dict[str, Any]
    parts: Sequence[PartEntry]
    append: bool = False  # Keep the parts that are there, before `parts`.
    fence: Sequence[str] = ()


def manifest_name(number: int) -> str:
    return f"{_PREFIX}{number:08d}.json"


def manifest_number(name: str) -> int | None:
    match = _NAME.fullmatch(name)
    return int(match[1]) if match else None


def _listed_numbers(storage: Storage) -> list[int]:
    return [number for name in storage.names(_PREFIX) if (number := manifest_number(name))]


def _seal(document: dict[str, Any]) -> bytes:
    rest = json.dumps(document, separators=(",", ":")).encode()[1:]
    return _SEAL % xxh3_64_hexdigest(rest).encode() + rest


def _damaged(storage: Storage, number: int, cause: str) -> CorruptError:
    return CorruptError(
        f"{storage.where(manifest_name(number))} {cause}; restore it from a copy, or delete the folder"
    )


def _unseal(storage: Storage, number: int, data: bytes) -> dict[str, Any]:
    if data[:_SEAL_BYTES] != _SEAL % xxh3_64_hexdigest(data[_SEAL_BYTES:]).encode():
        raise _damaged(storage, number, "is damaged: it fails its checksum")
    try:
        document: dict[str, Any] = json.loads(data)
        where = storage.where(manifest_name(number))
        if document["version"] > FORMAT_VERSION:
            raise Error(
                f"{where} has format version {document['version']}, and this release reads up to "
                f"{FORMAT_VERSION}; upgrade tensoryard"
            )
        if unknown := sorted(set(document["requires"]) - KNOWN_FEATURES):
            raise Error(
                f"{where} requires the features {unknown}, which this release lacks; upgrade tensoryard"
            )
        if document["number"] != number or not 0 <= document["extends"] < number:
            raise ValueError(f"it is number {document['number']} and extends {document['extends']}")
        for part in document["parts"]:
            sizes_fit = part["header_size"] > 0 and part["data_size"] >= 0 and part["block_size"] > 0
            if writer_of(part["name"]) is None or not sizes_fit:
                raise ValueError(f"bad part {part}")
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise _damaged(storage, number, f"is malformed ({error!r})") from None
    return document


def _read_chain(storage: Storage, number: int, data: bytes) -> Manifest:
    documents = [_unseal(storage, number, data)]
    while earlier := documents[0]["extends"]:
        data = _read_if_present(storage, earlier) or b""
        if not data:
            raise _damaged(storage, earlier, "is missing or empty, and a later manifest extends it")
        documents.insert(0, _unseal(storage, earlier, data))
    newest = documents[-1]
    parts = [part for document in documents for part in document["parts"]]
    chain = [(document["number"], len(document["parts"])) for document in documents]
    return Manifest(number, newest["kind"], newest["content"], parts, newest["fenced"], chain)


def _read_if_present(storage: Storage, number: int) -> bytes | None:
    try:
        return storage.read(manifest_name(number))
    except FileNotFoundError:
        return None


def read_manifest(storage: Storage) -> Manifest:
    """The newest committed state. Damage to it is an error, never a step back to an older one."""
    number, data = max(_listed_numbers(storage), default=0), None
    while True:
        # A listing may lag behind, on network disks above all.
        while (later := _read_if_present(storage, number + 1)) is not None:
            number, data = number + 1, later
        if number == 0:
            return Manifest()
        try:
            return _read_chain(storage, number, data or _read_if_present(storage, number) or b"")
        except CorruptError:
            # A clean-up may have emptied it under us, but then it has committed a later one first.
            if _read_if_present(storage, number + 1) is None:
                raise


def verify_manifests(storage: Storage) -> None:
    """Check superseded manifests too, which no reader needs any more."""
    for number in _listed_numbers(storage):
        if data := _read_if_present(storage, number):
            _unseal(storage, number, data)
    read_manifest(storage)


def _successor(head: Manifest, change: Change) -> tuple[Manifest, bytes]:
    parts = [*head.parts, *change.parts] if change.append else list(change.parts)
    chain = list(head.chain) if change.append else []
    # Taking over the parts of short predecessors keeps the chain logarithmic, and so quick to open.
    listed = len(change.parts)
    while chain and chain[-1][1] <= 2 * max(listed, 1):
        listed += chain.pop()[1]
    number, fenced = head.number + 1, sorted({*head.fenced, *change.fence})
    document = {
        "version": FORMAT_VERSION,
        "requires": [],
        "number": number,
        "commit": uuid.uuid4().hex,
        "extends": chain[-1][0] if chain else 0,
        "fenced": fenced,
        "kind": change.kind,
        "content": change.content,
        "parts": parts[len(parts) - listed :],
    }
    return Manifest(number, change.kind, change.content, parts, fenced, [*chain, (number, listed)]), _seal(
        document
    )


def commit(storage: Storage, head: Manifest, decide: Callable[[Manifest], Change]) -> Manifest:
    """Atomically apply `decide(newest state)`, deciding anew whenever another writer comes first.

    `head` is the newest state that the caller knows. After an exception of the storage's own the commit
    may still have happened, so its parts must not be deleted.
    """
    while True:
        change = decide(head)
        if fenced := set(head.fenced):
            kept = {part["name"] for part in head.parts}
            if any(writer_of(part["name"]) in fenced and part["name"] not in kept for part in change.parts):
                raise FencedError(
                    f"{storage.where()} was cleaned while this writer had uncommitted parts there, and they "
                    "are gone; write what came after the last commit again, with a new writer"
                )
        successor, data = _successor(head, change)
        try:
            storage.create(manifest_name(successor.number), data)
            return successor
        except OSError:
            # The create may have worked and lost its reply: the commit id in the bytes tells whose it is.
            found = _read_if_present(storage, successor.number)
            if found is None:
                raise
            if found == data:
                return successor
        new = {part["name"] for part in change.parts} - {part["name"] for part in head.parts}
        head = read_manifest(storage)
        if new and new <= {part["name"] for part in head.parts}:
            return head  # Ours after all: a clean-up emptied it before we could read it back.
