"""Refusing shards, or the samples in one, that are not one whole split of one dataset."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile

from tensoryard.packing.sources._values import split_of, without_split
from tensoryard.storage import File, walk

_PARTITION = re.compile(r"[^/]*=[^/]*/")
_NUMBER = re.compile(r"[0-9a-f]{8,}|[0-9]+")
_COUNTER = re.compile(r"[a-z]{0,2}")  # As `split` counts its files: aa, ab.
_HEX_COUNTER = re.compile(r"[a-f]{0,2}")  # Folders such as en/ and fr/ are none.
_ONE_OF = re.compile(r"(.*?)[0-9]+-of-([0-9]{1,9})")
_NUMBERED = re.compile(r"((?:.*/)?[^0-9/]*)([0-9]{1,9})\.[^/]*")


def check_one_set(path: str, files: Sequence[File], has_one_stem: bool = True) -> None:
    """Refuse a folder's shards if their names show two splits, two sets, or that one is missing."""
    cause = _two_sets(files, has_one_stem) or _missing_shard(files, has_one_stem)
    if cause:
        everything = os.path.join(path, "**")
        raise ValueError(f"{path} {cause}; choose with a glob, or pass {everything!r} to pack what is there")


def _two_sets(files: Sequence[File], has_one_stem: bool) -> str | None:
    splits = {split: file.name for file in reversed(files) if (split := split_of(file.name))}
    if len(splits) > 1:
        return f"holds more than one split ({', '.join(sorted(splits.values()))})"
    stems = {_stem(file.name): file.name for file in reversed(files)}
    if has_one_stem and len(stems) > 1:
        return f"holds more than one set of shards ({', '.join(sorted(stems.values())[:4])})"
    totals: dict[str, int] = {}
    for start, total in _counts(files):
        if (other := totals.setdefault(start, total)) != total:
            return f"holds the shards {start}* as a set of {other} and as one of {total}"
    return None


def _counts(files: Sequence[File]) -> Counter[tuple[str, int]]:
    """How many shards there are of each set named like train-00001-of-00004."""
    return Counter((match[1], int(match[2])) for file in files if (match := _ONE_OF.match(file.name)))


def _missing_shard(files: Sequence[File], has_one_stem: bool) -> str | None:
    for (start, total), count in _counts(files).items():
        if count < total:
            return f"has {count} of the {total} shards {start}*"
    numbered = defaultdict(list)
    for match in filter(None, (_NUMBERED.fullmatch(file.name) for file in files)):
        start = match[1] if has_one_stem else match[1].rpartition("/")[0] + "/*"  # As x-0.npy, y-0.npy.
        numbered[start.lstrip("/")].append(match[2])
    for start, texts in numbered.items():
        numbers, first = set(map(int, texts)), min(texts, key=int)
        # Years and offsets do not count shards: they start high, or leave most numbers out.
        counts = (first.startswith("0") or first == "1") and max(numbers) - int(first) < 2 * len(numbers)
        if counts and (gaps := set(range(int(first), max(numbers))) - numbers):
            return f"lacks the shard {start}{min(gaps):0{len(first)}}.*"
    return None


def refuse_versioned_tables(files: Sequence[File]) -> None:
    """Their folders keep the files of all versions, and only a log says which rows are current."""
    for folder in sorted({folder for file in files for folder in _folders_above(file.name)}):
        storage = files[0].storage.subfolder(folder) if folder else files[0].storage
        with suppress(FileNotFoundError, NotADirectoryError):
            names = set(storage.names())
            is_iceberg = {"data", "metadata"} <= names and any(
                file.name.endswith(".metadata.json") for file in walk(storage, "metadata")
            )
            if is_iceberg or names & {"_delta_log", ".hoodie"}:
                raise ValueError(
                    f"{storage.where()} is a table of Delta Lake, Iceberg or Hudi (it has a _delta_log or "
                    "the like), whose files also hold deleted and replaced rows; read it with its own "
                    "library, and write the current rows as Parquet or pass them as an iterable"
                )


def _folders_above(name: str) -> list[str]:
    """Up to the first partition, of which there may be thousands."""
    folders = list(takewhile(lambda folder: "=" not in folder, name.split("/")[:-1]))
    return ["/".join(folders[:depth]) for depth in range(len(folders) + 1)]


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
