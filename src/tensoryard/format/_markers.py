"""Writers' markers, which make a killed writer and a lost manifest look different.

A writer's marker is there before its first uncommitted part, and goes only once each of its parts is
committed or deleted. So a part that neither a marker nor the newest manifest accounts for was committed by
a manifest that is missing.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

from tensoryard.errors import CorruptError
from tensoryard.format._part import PartEntry, numbers_of, writer_id, writer_of
from tensoryard.storage import Storage

MANIFEST_PREFIX = "manifest-"
FENCE_FILE = "-fenced"  # After a writer's id: an empty file that fences it where no manifest has room.
# That file, and the notes of an unfinished pack, also stand for a marker.
_MARKER = re.compile(
    rf"([0-9a-f]{{32}})(?:-writing(?:-([0-9]+))?|{FENCE_FILE}|-(?:plan|claim|piece-[0-9]+)\.json)"
)


class LostManifestError(CorruptError):
    """A folder has committed parts, but not the manifest that names them."""


def marker_name(writer: str, first: int = 0) -> str:
    """It covers the parts from number `first` on, and so none that the writer has committed before."""
    return f"{writer}-writing-{first:06d}" if first else f"{writer}-writing"


def marked_writer(name: str) -> str | None:
    """The writer whose marker `name` is, if it is one."""
    match = _MARKER.fullmatch(name)
    return match[1] if match else None


def mark(storage: Storage, writer: str, first: int = 0) -> None:
    """Call this before the writer adds a part. It may be called again."""
    if not storage.in_ram:
        storage.touch(marker_name(writer, first))


def unmark(storage: Storage, writer: str, first: int = 0) -> None:
    """Call this once each of the writer's parts is committed or deleted."""
    with suppress(OSError):  # The commit stands, and `clean` gets the marker.
        storage.delete(marker_name(writer, first))


def unaccounted(names: Iterable[str], parts: Sequence[PartEntry], ended: Collection[str]) -> set[str]:
    """The parts among `names` that are neither in `parts` nor anyone's leftovers.

    `ended` are the writers that the manifest lists as fenced or replaced.
    """
    listed = {part["name"] for part in parts}
    others = [name for name in names if name not in listed and not name.startswith(MANIFEST_PREFIX)]
    if not others:
        return set()
    covered_from: dict[str | None, float] = dict.fromkeys(ended, 0)
    for match in filter(None, map(_MARKER.fullmatch, others)):
        covered_from[match[1]] = min(int(match[2] or 0), covered_from.get(match[1], math.inf))
    found = {
        name
        for name in filter(writer_of, others)
        if numbers_of(name)[0] < covered_from.get(writer_id(name), math.inf)
    }
    last = last_parts(parts) if found else {}
    return {name for name in found if not _is_surplus(name, last.get(writer_of(name)))}


def last_parts(parts: Sequence[PartEntry]) -> dict[str | None, str]:
    """The name of each writer's last part."""
    return {writer_id(part["name"]): part["name"] for part in parts}


def _is_surplus(name: str, last: str | None) -> bool:
    """Whether a part is a failed try. A writer commits in order, and only once if it has several workers."""
    return last is not None and (len(numbers_of(name)) > 1 or numbers_of(name) < numbers_of(last))


def lost_manifest(storage: Storage, parts: Collection[str]) -> LostManifestError:
    return LostManifestError(
        f"{storage.where()} has committed parts that its newest manifest does not name ({len(parts):,}, such "
        f"as {min(parts)}): it is a copy that lacks a manifest, or was copied over other data. Copy it "
        "again, whole and into an empty folder; `tensoryard clean --force` deletes those parts"
    )
