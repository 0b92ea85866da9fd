"""The signs that a folder's shards belong to more than one split or dataset."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from tensoryard.packing.sources._remarks import doubt
from tensoryard.packing.sources._values import split_of
from tensoryard.storage import File

_PARTITION = re.compile(r"[^/]*=[^/]*/")
_NUMBER = re.compile(r"[0-9a-f]{8,}|[0-9]+")
_COUNTER = re.compile(r"[a-z]{0,2}")  # As `split` counts its files: aa, ab.


def check_one_split(path: str, files: Sequence[File], has_one_stem: bool = True) -> None:
    """Refuse shards that are named for two splits, and warn of those that differ in more than numbers."""
    remedy = f"choose with a glob, or pass {os.path.join(path, '**')!r} to mix them"
    splits = {split: file.name for file in reversed(files) if (split := split_of(file.name))}
    if len(splits) > 1:
        raise ValueError(f"{path} holds more than one split ({', '.join(sorted(splits.values()))}); {remedy}")
    stems = {_stem(file.name): file.name for file in reversed(files)}
    if has_one_stem and len(stems) > 1:
        examples = ", ".join(sorted(stems.values())[:4])
        doubt(f"the shards in {path} have different stems ({examples}), so they may be splits; {remedy}")


def _stem(name: str) -> tuple[str, ...]:
    """The name of each folder and of the file, up to its first number."""
    *folders, file = _PARTITION.sub("", name).split("/")
    starts = (_NUMBER.split(word, maxsplit=1)[0] for word in [*folders, file.partition(".")[0]])
    return tuple("" if _COUNTER.fullmatch(start) else start for start in starts)
