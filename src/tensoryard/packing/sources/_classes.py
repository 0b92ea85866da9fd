"""Class names: numbering them, and the signs that they are not the classes that the user means."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensoryard.packing.sources._remarks import doubt
from tensoryard.packing.sources._values import split_of

FEWEST_ROWS_TO_JUDGE = 8  # Fewer rows may well have a class each.
_INTEGER = re.compile(r"-?[0-9]{1,18}")
_SEPARATOR = re.compile(r"[ ,;|]+")


def class_name(cell: Any) -> str:
    return unicodedata.normalize("NFC", str(cell).strip())


def numbered(names: Iterable[str]) -> dict[str, int]:
    return {name: number for number, name in enumerate(sorted(names))}


def doubt_classes(place: str, classes: Mapping[str, int]) -> None:
    """Warn of the first thing about the names that makes their numbers misleading."""
    if together := _several_in_one(classes):
        doubt(
            f"{place}: the label {together!r} looks like several labels, but is one class of {len(classes)}; "
            "to split such labels, make the field ty.Text() in schema=, or use map="
        )
    elif splits := splits_among(classes):
        doubt(
            f"{place}: the labels {splits} look like splits; if they are the classes, name them with classes="
        )
    elif renumbered := _renumbered(classes):
        doubt(
            f"{place}: classes are numbered in the order of their names as text, so {renumbered!r} gets the "
            f"label {classes[renumbered]}; to choose the numbers, list the names in order with classes="
        )
    elif alike := _spelled_alike(classes):
        doubt(f"{place}: the labels {alike[0]!r} and {alike[1]!r} are two classes")


def doubt_shift(place: str, classes: Mapping[str, int], other_place: str, others: Iterable[str]) -> None:
    """Warn if another split of the dataset has classes that this one lacks, and so gives other numbers."""
    theirs = numbered(others)
    missing = [name for name in theirs if name not in classes]
    shifted = [name for name in classes if theirs.get(name, classes[name]) != classes[name]]
    if missing and shifted:
        name = shifted[0]
        doubt(
            f"{place} lacks the classes {missing[:5]} of {other_place}, so {name!r} is label {classes[name]} "
            f"here and {theirs[name]} there; pack that first, and pass its table as classes="
        )


def splits_among(classes: Mapping[str, int]) -> list[str]:
    """One class among many may well be called "train"."""
    splits = [name for name in classes if split_of(name)]
    return splits if len(set(map(split_of, splits))) > 1 and 2 * len(splits) >= len(classes) else []


def _several_in_one(classes: Mapping[str, int]) -> str | None:
    for name in classes:
        words = _SEPARATOR.split(name)
        is_list = name.startswith("[") and name.endswith("]")  # As pandas writes one.
        if len(words) > 1 and (is_list or all(word in classes or _INTEGER.fullmatch(word) for word in words)):
            return name
    return None


def _renumbered(classes: Mapping[str, int]) -> str | None:
    """Digits among words, as in the classes 0 to 9 and A to Z, are names like any other."""
    numerals = [name for name in classes if _INTEGER.fullmatch(name)]
    if 2 * len(numerals) <= len(classes):
        return None
    return next((name for name in numerals if int(name) != classes[name]), None)


def _spelled_alike(classes: Iterable[str]) -> Sequence[str]:
    spelled: dict[str, str] = {}
    for name in classes:
        other = spelled.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if other != name and len(name) > 1:
            return other, name
    return ()
