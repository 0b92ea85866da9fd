"""The signs that a folder's shards, or the samples in one, belong to more than one split or dataset."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Sequence

from tensoryard.packing.sources._remarks import doubt
from tensoryard.packing.sources._values import split_of, without_split
from tensoryard.storage import File

_PARTITION = re.compile(r"[^/]*=[^/]*/")
_NUMBER = re.compile(r"[0-9a-f]{8,}|[0-9]+")
_COUNTER = re.compile(r"[a-z]{0,2}")  # As `split` counts its files: aa, ab.
_HEX_COUNTER = re.compile(r"[a-f]{0,2}")  # Folders such as en/ and fr/ are none.
_ONE_OF = re.compile(r"(.*?)[0-9]+-of-([0-9]{1,9})")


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


def doubt_shard_count(path: str, files: Sequence[File]) -> None:
    """Names like train-00001-of-00004 tell when a shard is missing, or is left from an older upload."""
    matches = filter(None, (_ONE_OF.match(file.name) for file in files))
    counts = Counter((match[1], int(match[2])) for match in matches)
    for (start, total), count in counts.items():
        if count < total:
            return doubt(f"{path} has {count} of the {total} shards {start}*; to pack only those, use a glob")
    totals: dict[str, int] = {}
    for start, total in counts:
        if (other := totals.setdefault(start, total)) != total:
            return doubt(
                f"{path} has the shards {start}* as a set of {other} and as one of {total}, so records may "
                "come twice; choose one with a glob"
            )


class SplitsInKeys:
    """Finds samples whose names differ in a split, as train/1 and val/2, or a_train_1 and a_test_2."""

    def __init__(self) -> None:
        self._first: dict[tuple[str, ...], tuple[str, str]] = {}

    def clash(self, key: str) -> str | None:
        """An earlier key of another split."""
        if not (split := split_of(key)):
            return None
        parts = key.split("/")
        depth = next(number for number, part in enumerate(parts) if split_of(part))
        pattern = (*parts[:depth], *without_split(parts[depth]))
        other_split, other_key = self._first.setdefault(pattern, (split, key))
        return other_key if other_split != split else None


def _stem(name: str) -> tuple[str, ...]:
    """The name of each folder and of the file, up to its first number."""
    *folders, file = _PARTITION.sub("", name).split("/")
    return (*(_start(folder, _HEX_COUNTER) for folder in folders), _start(file.partition(".")[0], _COUNTER))


def _start(word: str, counter: re.Pattern[str]) -> str:
    start = _NUMBER.split(word, maxsplit=1)[0]
    return "" if counter.fullmatch(start) else start
