"""Which fields the columns of a list of images give, from one pass over its rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from tensoryard.errors import SchemaError
from tensoryard.fields import Array, Field, ListOf, Optional, Schema, Text, required
from tensoryard.packing.sources._classes import IF_MEANT, check_class_names, numbered
from tensoryard.packing.sources._list_columns import LABEL_NAMES, PROSE_NAME, Column
from tensoryard.packing.sources._list_images import as_path, is_image_column, list_option
from tensoryard.packing.sources._list_layout import ImageList
from tensoryard.packing.sources._media import is_media_name, usual_name
from tensoryard.packing.sources._row_files import Row
from tensoryard.packing.sources._source import Choices
from tensoryard.packing.sources._text_files import encoding_advice

_FOLDER = "the image's folder"  # A column that a list of bare paths gains.


@dataclass(frozen=True)
class Survey:
    count: int  # Of rows.
    image: str  # The main column of images.
    columns: dict[str, str]  # For each field but `path`.
    schema: Schema
    classes: dict[str, int]


def rows_of(lists: Sequence[ImageList], most: int | None) -> Iterator[tuple[int, Row]]:
    """Each with the number of its list."""
    for number, row in islice(((n, row) for n, one in enumerate(lists) for row in one.rows.rows()), most):
        if len(names := lists[0].names) == 1 and isinstance(row.cells, dict):
            *folders, _ = as_path(row.cells.get(names[0])).replace("\\", "/").split("/")
            if folders and folders[-1].strip("."):
                row.cells[_FOLDER] = folders[-1]
        yield number, row


def survey(lists: Sequence[ImageList], choices: Choices) -> Survey:
    first, place = lists[0], lists[0].rows.text.file.name
    images = sorted(first.folders, key=lambda name: (name != first.image, not is_image_column(name)))
    others = [name for name in first.names if name not in images]
    label, is_guess = _label_column(first, others, choices)

    undecoded = encoding_advice(choices.encoding)
    count, columns, shapes = 0, dict[str, Column](), {name: Counter[type]() for name in images}
    for number, (line, cells) in rows_of(lists, choices.most_inputs):
        count += 1
        if cells == undecoded:  # To skip such rows would leave out whole classes.
            raise SchemaError(f"{lists[number].rows.place(line)}: {undecoded}")
        if isinstance(cells, str):
            continue
        for name, shape in shapes.items():
            shape[_shape_of(cells.get(name))] += 1
        for name, cell in cells.items():
            if name not in shapes:
                if name not in columns:
                    columns[name] = Column(name, name == label, choices.classes)
                columns[name].add(cell, lists[number].rows)
    readable = shapes[images[0]].total()

    # A row without its main image is a mistake, unless the file says with null that it has none.
    fields = {
        n: _file_field(first.fields[n], shapes[n], n != images[0] or first.rows.is_typed) for n in images
    }
    has_lists = isinstance(required(fields[images[0]]), ListOf)
    if label not in columns or (
        is_guess and (has_lists or _is_no_label(label, columns[label], count, choices))
    ):
        label = None
    fields |= {name: column.field(readable) for name, column in columns.items()}
    if label != _FOLDER:
        fields.pop(_FOLDER, None)

    names = {images[0] if has_lists else usual_name(first.fields[images[0]]): images[0]}
    names |= {"label": label} if label else {}
    for name in fields:
        if name not in (images[0], label):
            names[name + "_" * (name in names)] = name
    schema, classes = {field: fields[name] for field, name in names.items()}, {}
    if not has_lists:
        schema.setdefault("path", Optional(Text()) if isinstance(fields[images[0]], Optional) else Text())
    if label and fields[label] == Text():
        schema["label"], classes = Array("int64"), numbered(columns[label].names)
    if label and choices.infers_classes and count != choices.most_inputs:
        _check_labels(place, label, columns[label], classes, count, is_guess)
    return Survey(count, images[0], names, schema, classes)


def _label_column(first: ImageList, others: Sequence[str], choices: Choices) -> tuple[str | None, bool]:
    """Its name, and whether it is the label only for lack of other columns."""
    called = {name.lower(): name for name in others}
    if named := first.label or next((called[name] for name in LABEL_NAMES if name in called), None):
        return named, False
    is_asked_for = choices.classes is not None or "label" in (choices.wanted or ())
    if not others:
        return _FOLDER if is_asked_for else None, False
    if (
        len(others) == 1
        and not is_image_column(others[0])
        and (is_asked_for or not PROSE_NAME.search(others[0]))
    ):
        return others[0], not is_asked_for
    return None, False


def _is_no_label(name: str, column: Column, rows: int, choices: Choices) -> bool:
    if column.field(rows) != Text():
        return False
    if column.names and all(map(is_media_name, column.names)) and not choices.wanted:
        raise FileNotFoundError(
            f"the images of column {name!r}, such as {min(column.names)!r}, were not found; name their "
            f"folder with {list_option('root')}, or keep just their names by listing the column in fields="
        )
    return name in (choices.wanted or ()) or column.is_free_text(rows)


def _shape_of(cell: Any) -> type:
    if isinstance(cell, list):
        return list
    return type(None) if cell in (None, "") else str


def _file_field(field: Field, shapes: Counter[type], may_be_null: bool) -> Field:
    field = ListOf(field) if shapes[list] else field
    return Optional(field) if may_be_null and shapes[type(None)] else field


def _check_labels(
    place: str, name: str, column: Column, classes: dict[str, int], rows: int, is_guess: bool
) -> None:
    another = f"choose another column with {list_option('label')}"
    column.check_not_mixed(place)
    if len(classes) == 1 and rows > 1:
        raise SchemaError(f"{place} has only the class {min(classes)!r}; name all with classes=; {IF_MEANT}")
    if classes and column.is_free_text(rows):
        raise SchemaError(
            f"{place}: column {name!r} gives {len(classes)} classes for {rows} rows; if it is text, make "
            f"'label' a ty.Text() in schema=, or {another}; {IF_MEANT}"
        )
    if not classes and is_guess and column.counts_rows(rows):
        raise SchemaError(
            f"{place}: column {name!r} would be the label, but it counts the rows; {another}, or leave it "
            "out with fields=['image', 'path']"
        )
    check_class_names(place, classes)
