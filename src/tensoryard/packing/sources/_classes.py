"""Class names: numbering them, and refusing those whose numbers would not be the labels that are meant."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from tensoryard.errors import SchemaError
from tensoryard.packing.sources._values import split_of

FEWEST_ROWS_TO_JUDGE = 8  # Fewer rows may well have a class each.
INTEGER = re.compile(r"-?[0-9]{1,18}")
IF_MEANT = "if these are the classes, pass classes='sorted' (--classes sorted)"
_SEPARATOR = re.compile(r"[ ,;|]+")


def class_name(cell: Any) -> str:
    return unicodedata.normalize("NFC", str(cell).strip())


def numbered(names: Iterable[str]) -> dict[str, int]:
    return {name: number for number, name in enumerate(sorted(names))}


def check_class_names(place: str, classes: Mapping[str, int]) -> None:
    if together := _several_in_one(classes) or _combined(classes):
        cause = (
            f"the label {together!r} holds several labels; to split them, use map= with fields=, or make the "
            "field ty.Text() in schema="
        )
    elif splits := splits_among(classes):
        cause = f"the labels {splits} are splits; choose another column, or pack each split"
    elif renumbered := _renumbered(classes):
        cause = (
            f"in the order of their names as text, class {renumbered!r} would get the label "
            f"{classes[renumbered]}; if the names are the labels, pass classes='numeric' (--classes numeric)"
        )
    elif alike := _spelled_alike(classes):
        cause = f"the labels {alike[0]!r} and {alike[1]!r} would be two classes; spell them alike"
    else:
        return
    raise SchemaError(f"{place}: {cause}; {IF_MEANT}")


def check_same_numbers(place: str, classes: Mapping[str, int], other: str, its_names: Iterable[str]) -> None:
    """Refuse a split whose labels would shift, since it lacks classes that another split has."""
    theirs = numbered(its_names)
    missing = [name for name in theirs if name not in classes]
    shifted = [name for name in classes if theirs.get(name, classes[name]) != classes[name]]
    if missing and shifted:
        name = shifted[0]
        raise SchemaError(
            f"{place} lacks the classes {missing[:5]} of {other}, so {name!r} would be label {classes[name]} "
            f"here and {theirs[name]} there; pack that first, and pass its table as classes=; {IF_MEANT}"
        )


def splits_among(classes: Mapping[str, int]) -> list[str]:
    """One class among many may well be called "train"."""
    splits = [name for name in classes if split_of(name)]
    return splits if len(set(map(split_of, splits))) > 1 and 2 * len(splits) >= len(classes) else []


def _several_in_one(classes: Mapping[str, int]) -> str | None:
    for name in classes:
        words = _SEPARATOR.split(name)
        is_list = name.startswith("[") and name.endswith("]")  # As pandas writes one.
        if len(words) > 1 and (is_list or set(words) <= classes.keys() or all(map(INTEGER.fullmatch, words))):
            return name
    return None


def _combined(classes: Mapping[str, int]) -> str | None:
    """A label of a set in which many are combinations, as "a|b" beside "b|c", or "a b" beside "a b c"."""
    parts = {name: {part.strip() for part in re.split("[|;,]", name)} for name in classes}
    uses = Counter(chain.from_iterable(parts.values()))
    combined = [name for name, own in parts.items() if len(own) > 1 and any(uses[part] > 1 for part in own)]
    phrases = {frozenset(name.split()): name for name in classes if " " in name}
    combined += [name for words, name in phrases.items() if any(words - {word} in phrases for word in words)]
    # Among a thousand names, "maillot" may well stand beside "maillot, tank suit".
    return combined[0] if combined and 5 * len(combined) >= len(classes) else None


def _renumbered(classes: Mapping[str, int]) -> str | None:
    """Digits among words, as in the classes 0 to 9 and A to Z, are names like any other."""
    numerals = [name for name in classes if INTEGER.fullmatch(name)]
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
