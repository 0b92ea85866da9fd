"""What the cells of a list mean: numbers, text or classes."""

from __future__ import annotations

import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from tensoryard.fields import Array, Field, Json, Text
from tensoryard.packing.sources._infer import guess_field, merged_field
from tensoryard.packing.sources._list_files import ListFile
from tensoryard.packing.sources._list_images import is_image_column

_LABEL_NAMES = ("label", "labels", "class", "target", "category", "class_name", "classname", "class_id")
_PROSE_NAME = re.compile("caption|text|prompt|description|sentence|title|comment|pixels|url", re.IGNORECASE)
_NULLS = ("", "na", "n/a", "#n/a", "nan", "null", "none")
_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d{1,3})?|inf|infinity)", re.ASCII)
_CODE = re.compile(r"0\d+|[-+]?\d{19,}", re.ASCII)  # Digits that an int64 would not give back.
_LOCAL_NUMBER = re.compile(r"[-+]?(\d{1,3}([.,'\xa0\u202f]\d{3})+([.,]\d+)?|\d+[.,]\d+)", re.ASCII)
_NUMBERS_FOR_ONE_TYPO = 3
_SCALAR_FIELDS = {str: Text(), float: Array("float64"), bool: Array("bool"), int: Array("int64")}


def label_column(names: Sequence[str]) -> str | None:
    """One that is called so, or the only one, unless it holds prose or another id."""
    called = {name.lower(): name for name in names}
    only = names[0] if len(names) == 1 and not _PROSE_NAME.search(names[0]) else None
    only = None if only is None or is_image_column(only) else only
    return next((called[name] for name in _LABEL_NAMES if name in called), only)


def scalar(cell: Any, decimal_commas: bool) -> Any:
    """The number, boolean or null that a cell's text spells; else the cell."""
    if not isinstance(cell, str):
        return cell
    if (word := cell.strip().lower()) in _NULLS or word in ("true", "false"):
        return None if word in _NULLS else word == "true"
    if decimal_commas:
        word = "" if "." in word else word.replace(",", ".")
    if len(word) > 400 or not _NUMBER.fullmatch(word):
        return cell
    return int(word) if word.lstrip("+-").isdigit() else float(word)


def class_name(cell: Any) -> str:
    return unicodedata.normalize("NFC", str(cell).strip())


def numbered_classes(names: Iterable[str], place: str) -> dict[str, int]:
    names = sorted(names)
    spelled: dict[str, str] = {}
    for name in names:
        other = spelled.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if other != name and len(name) > 1:
            warnings.warn(f"{place}: the labels {other!r} and {name!r} are two classes", stacklevel=1)
            break
    return {name: number for number, name in enumerate(names)}


class Column:
    """What all of a column's cells have in common."""

    def __init__(self, is_label: bool) -> None:
        self._is_label = is_label
        self._guesses: Counter[Field | None] = Counter()
        self._is_whole, self._has_codes = True, False
        self.names: set[str] = set()  # Only of a label.

    def add(self, cell: Any, file: ListFile) -> None:
        value = cell
        if isinstance(cell, str) and (self._is_label or not file.is_typed):
            value = scalar(cell, file.has_decimal_commas)
            self._has_codes |= bool(_CODE.fullmatch(cell))
            if isinstance(value, str) and _LOCAL_NUMBER.fullmatch(value):
                value = 0.5  # 1,234 may mean two things, so packing refuses it by its line.
        if self._is_label and cell is not None and not isinstance(cell, list | dict) and class_name(cell):
            self.names.add(class_name(cell))  # "None" and "NA" too, which among other words are classes.
        if value is not None:
            self._guesses[_SCALAR_FIELDS.get(type(value)) or guess_field("", value)] += 1
            self._is_whole &= not isinstance(value, float) or (value.is_integer() and abs(value) < 2**53)

    def field(self, rows: int, is_typed: bool) -> Field:
        texts, cells = self._guesses[Text()], self._guesses.total()
        if is_typed and not self._is_label and (2 * cells < rows or 0 < texts < cells):
            return Json()
        # A few words among numbers are mistakes, which packing names.
        if self._has_codes or not cells or texts * _NUMBERS_FOR_ONE_TYPO > cells - texts:
            return Text()
        field = merged_field([guess for guess in self._guesses if guess != Text()])
        return Array("int64") if self._is_label and self._is_whole and field == Array("float64") else field
