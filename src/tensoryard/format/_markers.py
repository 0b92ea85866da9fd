"""Writers' markers, which make a killed writer and a lost manifest look different.

A writer's marker is there before its first uncommitted part, and goes only once each of its parts is
committed or deleted. So a part that neither a marker nor the newest manifest accounts for was committed by
a manifest that is missing.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

from tensoryard.errors import CorruptError
from tensoryard.format._part import PartEntry, numbers_of, writer_of
from tensoryard.storage import Storage

FENCE_MARKER = "-fenced"  # After a writer's id: an empty file that fences it where no manifest has room.
# The notes of an unfinished pack stand for its marker.
_MARKER = re.compile(rf"([0-9a-f]{{32}})(-writing|{FENCE_MARKER}|-(plan|claim|piece-[0-9]+)\.json)")


class LostManifestError(CorruptError):
    """A folder has committed parts, but not the manifest that names them."""


def marker_name(writer: str) -> str:
    return writer + "-writing"


def marked_writer(name: str) -> str | None:
    """The writer whose marker `name` is, if it is one."""
    match = _MARKER.fullmatch(name)
    return match[1] if match else None


def mark(storage: Storage, writer: str) -> None:
    """Call this before the writer adds a part. It may be called again."""
    if not storage.in_ram:
        storage.touch(marker_name(writer))


def unmark(storage: Storage, writer: str) -> None:
    """Call this once each of the writer's parts is committed or deleted."""
    with suppress(OSError):  # A marker that stays does no harm, and `clean` gets it.
        storage.delete(marker_name(writer))


def unaccounted(names: Iterable[str], parts: Sequence[PartEntry], ended: Collection[str]) -> set[str]:
    """The parts among `names` that are neither in `parts` nor anyone's leftovers.

    `ended` are the writers that the manifest lists as fenced or replaced.
    """
    listed = {part["name"] for part in parts}
    others = [name for name in names if name not in listed and name[0] != "m"]  # "m": the manifests.
    if not others:
        return set()
    known = {*ended, *map(marked_writer, others), None}
    found = {name for name in others if writer_of(name) not in known}
    last = last_parts(parts) if found else {}
    return {name for name in found if not _is_surplus(name, last.get(writer_of(name)))}


def last_parts(parts: Sequence[PartEntry]) -> dict[str | None, str]:
    """The name of each writer's last part."""
    return {part["name"][:32]: part["name"] for part in parts}


def _is_surplus(name: str, last: str | None) -> bool:
    """Whether a part is a failed try. A writer commits in order, and only once if it has several workers."""
    return last is not None and (len(numbers_of(name)) > 1 or numbers_of(name) < numbers_of(last))


def lost_manifest(storage: Storage, parts: Collection[str]) -> LostManifestError:
    return LostManifestError(
        f"{storage.where()} has committed parts that its newest manifest does not name ({len(parts):,}, such "
        f"as {min(parts)}): it is a copy that lacks a manifest, or was copied over other data. Copy it "
        "again, whole and into an empty folder; `tensoryard clean --force` deletes those parts"
    )
