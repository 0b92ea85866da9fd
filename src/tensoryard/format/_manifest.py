"""Manifests: the numbered files that say which parts a folder holds."""

from __future__ import annotations

import errno
import json
import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from tensoryard.errors import CorruptError, Error, MismatchError
from tensoryard.format._markers import MANIFEST_PREFIX, last_parts, lost_manifest, unaccounted
from tensoryard.format._part import PartEntry, is_part_name, sets_markers, writer_id, writer_of
from tensoryard.storage import Range, Storage

FORMAT_VERSION = 1
KNOWN_FEATURES = frozenset({"content_in", "in_place"})
# Content up to this size is repeated in every manifest, so that readers without "content_in" can open it.
REPEATED_CONTENT_BYTES = 64 << 10
# A checkpoint that is saved again and again keeps only so many manifests, and fenced ids without files.
MANIFESTS_KEPT, FENCED_KEPT = 128, 64
_NAME_BETWEEN_SLASHES = re.compile("/" + MANIFEST_PREFIX + r"([0-9]{8,})\.json(?=/)")
_SEAL = b'{"checksum":"%b",'
_SEAL_BYTES = len(_SEAL % (b"0" * 16))


class ChainLink(NamedTuple):
    number: int
    parts: int  # How many that manifest lists itself.
    seal: bytes  # Its first bytes, which hold its checksum.


@dataclass(frozen=True)
class Manifest:
    """A committed state, with the manifests that it extends folded in. Number 0 is an empty folder."""

    number: int = 0
    kind: str | None = None  # "table" or "checkpoint"; None if only a clean-up has committed here.
    content: dict[str, Any] = field(default_factory=dict)
    parts: Sequence[PartEntry] = ()
    fenced: Sequence[str] = ()
    chain: Sequence[ChainLink] = ()  # Those that it extends, oldest first, and then itself.
    content_in: int = 0  # The earlier manifest that holds the content, if this one does not.
    replaced: Sequence[str] = ()  # Writers whose parts a commit dropped, until a clean-up fences them.

    @property
    def forgets(self) -> bool:
        """Whether old manifests and fenced ids go. A table's stay, since its writers may rest for days."""
        return self.kind == "checkpoint"

    def expect(self, kind: str, storage: Storage) -> Manifest:
        if self.kind is None:
            cause = f"No {kind} has been committed here"
            if any(map(writer_of, storage.names())):
                cause += ", but a writer has begun one (the mode 'resume' continues a pack that was killed)"
            raise FileNotFoundError(errno.ENOENT, cause, storage.where())
        if self.kind != kind:
            raise MismatchError(f"{storage.where()} holds a {self.kind}, not a {kind}; use another path")
        return self

    def unaccounted(self, names: Iterable[str]) -> set[str]:
        """The parts in a listing that neither this state nor a marker there accounts for."""
        return unaccounted(names, self.parts, [*self.fenced, *self.replaced])

    def names_since(self, earlier: Manifest) -> set[str]:
        """The names of the parts that were appended to `earlier`, or of all if its parts were replaced."""
        count = len(earlier.parts)
        appended = self.parts[count - 1 : count] == earlier.parts[count - 1 :]
        return {part["name"] for part in (self.parts[count:] if appended else self.parts)}


@dataclass(frozen=True)
class Change:
    """What a commit does to the newest state."""

    kind: str | None
    content: dict[str, Any]  # In an append, pass the state's own object if nothing in it changes.
    parts: Sequence[PartEntry]
    append: bool = False  # Keep the parts that are there, before `parts`.
    fence: Sequence[str] = ()
    forget: Sequence[str] = ()  # Ids to take out of `fenced`.


def manifest_name(number: int) -> str:
    return f"{MANIFEST_PREFIX}{number:08d}.json"


def manifest_numbers(names: Iterable[str]) -> list[int]:
    """The numbers of the manifests among `names`. In one search, since each commit leaves one for ever."""
    return list(filter(None, map(int, _NAME_BETWEEN_SLASHES.findall(f"/{'/'.join(names)}/"))))


def manifest_number(name: str) -> int | None:
    return next(iter(manifest_numbers([name])), None)


def successor(head: Manifest, change: Change) -> tuple[Manifest, bytes]:
    """The state after `change`, and the file that commits it."""
    parts = [*head.parts, *change.parts] if change.append else list(change.parts)
    chain = list(head.chain) if change.append else []
    # Taking over the parts of short predecessors keeps the chain logarithmic, and so quick to open.
    listed = len(change.parts)
    while chain and chain[-1].parts <= 2 * max(listed, 1):
        listed += chain.pop().parts
    content_in = 0
    if change.append and change.content is head.content:
        is_large = head.content_in or len(json.dumps(head.content)) > REPEATED_CONTENT_BYTES
        content_in = (head.content_in or head.number) if is_large else 0
    number, forgotten = head.number + 1, set(change.forget)
    fenced = [writer for writer in dict.fromkeys([*head.fenced, *change.fence]) if writer not in forgotten]
    replaced = _replaced(head, change, fenced)
    requires = ["content_in"] if content_in else []
    if any("in_place" in part for part in parts[len(parts) - listed :]):
        requires.append("in_place")
    document = {
        "version": FORMAT_VERSION,
        "requires": requires,
        "number": number,
        "commit": uuid.uuid4().hex,
        "extends": chain[-1].number if chain else 0,
        "fenced": fenced,
        **({"replaced": replaced} if replaced else {}),
        "kind": change.kind,
        **({"content_in": content_in} if content_in else {"content": change.content}),
        "parts": parts[len(parts) - listed :],
    }
    rest = json.dumps(document, separators=(",", ":")).encode()[1:]
    chain.append(ChainLink(number, listed, _seal_of(rest)))
    state = Manifest(number, change.kind, change.content, parts, fenced, chain, content_in, replaced)
    return state, chain[-1].seal + rest


def _replaced(head: Manifest, change: Change, fenced: list[str]) -> list[str]:
    writers = set(head.replaced)
    if not change.append:
        dropped = {part["name"] for part in head.parts} - {part["name"] for part in change.parts}
        writers.update(map(writer_id, dropped))
    return sorted(writers.difference(fenced))


def _seal_of(rest: bytes) -> bytes:
    return _SEAL % xxh3_64_hexdigest(rest).encode()


def _damaged(storage: Storage, number: int, cause: str) -> CorruptError:
    return CorruptError(
        f"{storage.where(manifest_name(number))} {cause}; restore it from a copy, or delete the folder"
    )


def _unseal(storage: Storage, number: int, data: bytes) -> dict[str, Any]:
    if data[:_SEAL_BYTES] != _seal_of(data[_SEAL_BYTES:]):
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
        if "content" not in document and not 0 < document["content_in"] < number:
            raise ValueError(f"its content is in {document['content_in']}")
        for part in document["parts"]:
            sizes_fit = part["header_size"] > 0 and part["data_size"] >= 0 and part["block_size"] > 0
            if not (sizes_fit and is_part_name(part["name"])):
                raise ValueError(f"bad part {part}")
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise _damaged(storage, number, f"is malformed ({error!r})") from None
    return document


def _read_if_present(storage: Storage, number: int) -> bytes | None:
    try:
        return storage.read(manifest_name(number))
    except FileNotFoundError:
        return None


def _read_earlier(storage: Storage, number: int) -> dict[str, Any]:
    if not (data := _read_if_present(storage, number)):
        raise _damaged(storage, number, "is missing or empty, and a later manifest extends it")
    return _unseal(storage, number, data)


def _known_chain(storage: Storage, number: int, known: Manifest) -> list[ChainLink]:
    """The chain of `known` up to manifest `number`, if it has that one and the folder still does."""
    chain = [link for link in known.chain if link.number <= number]
    if chain and chain[-1].number == number:
        with suppress(FileNotFoundError, EOFError):
            seal = bytearray(_SEAL_BYTES)
            storage.read_ranges([Range(manifest_name(number), 0, memoryview(seal))])
            if seal == chain[-1].seal:
                return chain
    return []


def _read_chain(storage: Storage, number: int, data: bytes, known: Manifest) -> Manifest:
    try:
        newest = _unseal(storage, number, data)
    except CorruptError as error:
        if not _read_if_present(storage, number - 1):
            raise
        raise CorruptError(
            f"{error}. Moving only that file away, and then `tensoryard clean --force`, gives the commit "
            "before it"
        ) from None
    documents, shared = [newest], list[ChainLink]()
    while (earlier := documents[0]["extends"]) and not (shared := _known_chain(storage, earlier, known)):
        documents.insert(0, _read_earlier(storage, earlier))
    chain, parts = list(shared), list(known.parts[: sum(link.parts for link in shared)])
    for document in documents:
        chain.append(
            ChainLink(document["number"], len(document["parts"]), _SEAL % document["checksum"].encode())
        )
        parts += document["parts"]
    content, content_in = newest.get("content"), 0
    if content is None:
        content_in = newest["content_in"]
        is_known = shared and content_in == (known.content_in or known.number)
        content = known.content if is_known else _read_earlier(storage, content_in).get("content", {})
    fenced, replaced = newest["fenced"], newest.get("replaced", [])
    return Manifest(number, newest["kind"], content, parts, fenced, chain, content_in, replaced)


def newest_listed(storage: Storage) -> int:
    return max(manifest_numbers(storage.names(MANIFEST_PREFIX)), default=0)


def _newest_from(storage: Storage, number: int) -> int:
    """A table's numbers have no gaps, so growing steps find the newest sooner than a listing would."""
    step = 1
    while step:
        try:
            storage.size(manifest_name(number + step))
            number, step = number + step, 2 * step
        except FileNotFoundError:
            step //= 4
    return number


def read_manifest(storage: Storage, known: Manifest | None = None) -> Manifest:
    """The newest committed state. Damage to it, or its loss, is an error, never a step back to an older one.

    With a `known` earlier state, only what has been added since is read, and no loss is looked for.
    """
    if known is not None:
        number = _newest_from(storage, known.number) if known.kind == "table" else newest_listed(storage)
        return _read_from(storage, number, known)
    names, has_more = storage.names_from("")
    head = newest_state(storage, None if has_more else names)
    if has_more:
        names += _further_names(storage, names[-1], head)
    check_not_lost(storage, head.unaccounted(names))
    return head


def newest_state(storage: Storage, names: list[str] | None = None) -> Manifest:
    """What the newest manifest says, whatever lies beside it. `names` is a listing that the caller has."""
    if names is None:
        return _read_from(storage, newest_listed(storage), Manifest())
    numbers = manifest_numbers([name for name in names if name.startswith(MANIFEST_PREFIX)])
    return _read_from(storage, max(numbers, default=0), Manifest())


def _further_names(storage: Storage, after: str, head: Manifest) -> list[str]:
    """The rest of a listing in pages, without the stretches that hold only what `head` accounts for."""
    names, has_more, last = list[str](), True, last_parts(head.parts)
    while has_more and after < "g":  # Writers' ids are hexadecimal.
        page, has_more = storage.names_from(max(after, last.get(writer_of(after), "")))
        names += page
        after = names[-1] if has_more else after
    return names


def check_not_lost(storage: Storage, suspects: set[str]) -> None:
    """Raise if parts that one look found unaccounted for really are.

    A listing is no snapshot. The second look settles a race with a writer, the third one with `erase`.
    """
    suspects = set(filter(sets_markers, suspects))
    for _ in range(2):
        if suspects:
            names = storage.names()
            suspects &= newest_state(storage, names).unaccounted(names)
    for name in suspects:
        with suppress(FileNotFoundError):
            storage.size(name)
            raise lost_manifest(storage, suspects)


def _read_from(storage: Storage, number: int, known: Manifest) -> Manifest:
    data = None
    while True:
        # A listing may lag behind, on network disks above all.
        while (later := _read_if_present(storage, number + 1)) is not None:
            number, data = number + 1, later
        if number == 0:
            return Manifest()
        if data is None:
            data = _read_if_present(storage, number)
        if data is None and (listed := newest_listed(storage)) != number:  # The folder is being erased.
            number = listed
            continue
        try:
            return _read_chain(storage, number, data or b"", known)
        except CorruptError:
            # A clean-up may have emptied it under us, but then it has committed a later one first.
            if _read_if_present(storage, number + 1) is None:
                raise


def parts_listed_in(storage: Storage, numbers: Iterable[int]) -> Iterator[PartEntry]:
    """The parts of those of these manifests that have not been emptied."""
    for number in numbers:
        if data := _read_if_present(storage, number):
            yield from _unseal(storage, number, data)["parts"]
