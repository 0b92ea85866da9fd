"""What the cells of a list mean: numbers, text or classes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from tensoryard.errors import SchemaError
from tensoryard.fields import Array, Field, Json, Optional, Text, required
from tensoryard.packing.sources._classes import FEWEST_ROWS_TO_JUDGE, IF_MEANT, class_name
from tensoryard.packing.sources._infer import guess_field, merged_field
from tensoryard.packing.sources._row_files import RowFile
from tensoryard.packing.sources._values import SCHEMA_ARGUMENT, null_error, nullable, without_nan

LABEL_NAMES = ("label", "labels", "class", "target", "category", "class_name", "classname", "class_id")
PROSE_NAME = re.compile(
    "caption|text|prompt|description|sentence|title|comment|pixels|url|transcri", re.IGNORECASE
)
# Of a column whose cells are text even where they spell numbers. Not text_length or has_text.
_TEXT_NAME = re.compile(
    r"(?!(has|is|n|num)[-_ ])(.*[-_ ])?"
    r"(caption|text|prompt|description|sentence|title|comment|transcript(ion)?)\d?",
    re.IGNORECASE,
)
_NULLS = ("", "na", "n/a", "#n/a", "nan", "null", "none")
_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d{1,3})?|inf|infinity)", re.ASCII)
_CODE = re.compile(r"0\d+|[-+]?\d{19,}", re.ASCII)  # Digits that an int64 would not give back.
_LOCAL_NUMBER = re.compile(r"[-+]?(\d{1,3}([.,'\xa0\u202f]\d{3})+([.,]\d+)?|\d+[.,]\d+)", re.ASCII)
_WORD = re.compile(r"[^\W\d]\S*")
_NUMBERS_FOR_ONE_TYPO = 3
_WORDS_OF_PROSE = 2.5  # On average. The names of classes have fewer.
_SCALAR_FIELDS = {str: Text(), float: Array("float64"), bool: Array("bool"), int: Array("int64")}


def is_prose(cells: Sequence[Any]) -> bool:
    words = sum(len(_WORD.findall(cell[:200])) for cell in cells if isinstance(cell, str))
    return words > _WORDS_OF_PROSE * len(cells)


def _scalar(cell: Any, decimal_commas: bool) -> Any:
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


def cell_reader(
    name: str, field: Field, file: RowFile, classes: Mapping[str, int] | None = None, as_is: bool = False
) -> Callable[[Any], Any]:
    """From a cell to what `field` takes. With `classes`, a cell names one. With `as_is`, none is refused."""
    may_be_null, field = as_is or isinstance(field, Optional), required(field)
    decimal_commas = file.has_decimal_commas

    def null() -> None:
        if not may_be_null:
            raise null_error(name)

    def text(cell: Any) -> Any:
        if cell is None:
            return null()
        return cell if isinstance(cell, (str, list, dict)) else str(cell)

    def label(cell: Any) -> Any:
        number = None if cell is None or not classes else classes.get(class_name(cell))
        return null() if number is None else number

    def number(cell: Any) -> Any:
        value = _scalar(cell, decimal_commas)
        if isinstance(value, str) and not as_is:
            raise SchemaError(
                f"field {name!r} is {cell!r:.60}, not a plain number; correct it, leave out thousands "
                f"separators, or with {SCHEMA_ARGUMENT} make the field ty.Text()"
            )
        return null() if value is None else value

    if as_is and file.is_typed and not classes:
        return lambda cell: cell
    if isinstance(field, Json):
        return without_nan if file.is_typed else partial(_scalar, decimal_commas=decimal_commas)
    if isinstance(field, Text):
        return text
    return label if classes else number


class Column:
    """What all of a column's cells have in common. For a label, `classes` is the user's choice."""

    def __init__(self, name: str, is_label: bool = False, classes: str | Sequence[str] | None = None) -> None:
        self._name, self._is_label, self._classes = name, is_label, classes
        self._is_named_text = not is_label and bool(_TEXT_NAME.fullmatch(name))
        self._guesses: Counter[Field | None] = Counter()
        self._is_typed, self._is_whole, self._has_codes = False, True, False
        self._spelled_nulls = 0  # Strings such as "n/a" in a typed file.
        self._first_word = ""
        self.names: set[str] = set()  # Only of a label.

    def add(self, cell: Any, file: RowFile) -> None:
        value = cell
        self._is_typed |= file.is_typed
        if isinstance(cell, str) and (self._is_label or not (file.is_typed or self._is_named_text)):
            value = _scalar(cell, file.has_decimal_commas)
            self._has_codes |= bool(_CODE.fullmatch(cell))
            if isinstance(value, str) and _LOCAL_NUMBER.fullmatch(value):
                value = 0.5  # 1,234 may mean two things, so packing refuses it by its line.
        if self._is_label and cell is not None and not isinstance(cell, list | dict) and class_name(cell):
            self.names.add(class_name(cell))  # "None" and "NA" too, which among other words are classes.
        if value is not None:
            if isinstance(value, str) and not self._first_word:
                self._first_word = value
            self._spelled_nulls += isinstance(value, str) and value[:8].strip().lower() in _NULLS
            self._guesses[_SCALAR_FIELDS.get(type(value)) or _guess(value)] += 1
            self._is_whole &= not isinstance(value, float) or (value.is_integer() and abs(value) < 2**53)

    def field(self, rows: int) -> Field:
        """The field for so many rows, of which those without a cell are null. A label is never Optional."""
        field = self._field_of_values()
        # In a CSV file, an empty cell among words is the empty text.
        has_nulls = self._guesses.total() < rows and (self._is_typed or field != Text())
        return nullable(field) if has_nulls and not self._is_label else field

    def _field_of_values(self) -> Field:
        texts, cells = self._guesses[Text()], self._guesses.total()
        others = [guess for guess in self._guesses if guess != Text()]
        # A few words among numbers are mistakes, which packing names.
        has_typos_at_most = bool(others) and self._words * _NUMBERS_FOR_ONE_TYPO <= cells - texts
        if self._is_typed and not self._is_label:
            has_numbers = all(isinstance(guess, Array) for guess in others)
            if not cells or (0 < texts < cells and not (has_numbers and has_typos_at_most)):
                return Json()
        if self._has_codes or not has_typos_at_most or self._has_word_for_a_class:
            return Text()
        field = merged_field(others)
        return Array("int64") if self._is_label and self._is_whole and field == Array("float64") else field

    @property
    def _words(self) -> int:
        return self._guesses[Text()] - self._spelled_nulls

    @property
    def _has_word_for_a_class(self) -> bool:
        if not self._is_label or not self._first_word or self._classes in (None, "numeric"):
            return False
        return self._classes == "sorted" or class_name(self._first_word) in (self._classes or ())

    def check_not_mixed(self, place: str) -> None:
        """Refuse labels that are mostly numbers, and would all be numbered anew because of some words."""
        numbers = sum(self._guesses[_SCALAR_FIELDS[kind]] for kind in (int, float))
        if 0 < self._words <= numbers and not self._has_codes and self._field_of_values() == Text():
            raise SchemaError(
                f"{place}: the labels in column {self._name!r} are numbers, but for "
                f"{self._first_word!r:.60}; correct that, or leave such rows out with classes='numeric' and "
                f"on_error='skip'; {IF_MEANT}"
            )

    def has_a_class_for_each(self, rows: int) -> bool:
        return rows >= FEWEST_ROWS_TO_JUDGE and 10 * len(self.names) > 9 * rows

    def counts_rows(self, rows: int) -> bool:
        return self.has_a_class_for_each(rows) and all(str(row) in self.names for row in range(1, rows))

    def is_free_text(self, rows: int) -> bool:
        """Whether a column that might be the label holds sentences, or something else for each row."""
        has_words = any(map(_WORD.search, self.names)) or self._has_codes
        is_varied_prose = 2 * len(self.names) > rows and is_prose(list(self.names))
        return has_words and (is_varied_prose or self.has_a_class_for_each(rows))


def _guess(value: Any) -> Field | None:
    try:
        return guess_field("", value)
    except SchemaError:
        return Json()
