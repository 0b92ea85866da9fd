"""What lies beside a folder's images: captions in .txt files, or Hugging Face's metadata.jsonl or .csv."""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from tensoryard.errors import SchemaError
from tensoryard.fields import Array, Field, Optional, Schema, Text, naming
from tensoryard.packing.sources._classes import numbered
from tensoryard.packing.sources._csv_header import open_table_of_text
from tensoryard.packing.sources._list_columns import Column, cell_reader
from tensoryard.packing.sources._row_files import RowFile
from tensoryard.packing.sources._source import Choices
from tensoryard.packing.sources._text_files import decoded
from tensoryard.storage import File, file_in, files_at

METADATA_NAMES = ("metadata.jsonl", "metadata.csv")
CAPTION_FIELDS = ("caption", "text", "txt")
_KEY = "file_name"


class _Row(NamedTuple):
    file: RowFile
    number: int
    cells: dict[str, Any]

    @property
    def place(self) -> str:
        return self.file.place(self.number)


def caption_name(image_name: str) -> str:
    return posixpath.splitext(image_name)[0] + ".txt"


class Sidecars:
    """Gives those of the fields `wanted` that it can. A column of the metadata comes before a .txt file."""

    def __init__(
        self, images: Sequence[File], wanted: Collection[str] | None, choices: Choices, main: str
    ) -> None:
        """For `wanted=None`, all columns of the metadata. `main` is the field of the files themselves."""
        self._main = main
        self._storage, self._encoding = images[0].storage, choices.encoding
        self._rows: dict[str, list[_Row]] = {}
        self.files = self._metadata_files(images) if wanted or wanted is None else []
        self.schema: Schema = {}
        self.classes: dict[str, int] = {}
        for name, column in self._read_metadata(choices).items():
            if name not in (main, "path") and (name != "label" or wanted is None or name in wanted):
                self.schema[name] = column.field(len(self._rows))
            if name == "label" and self.schema.get(name) == Text():
                self.classes, self.schema[name] = numbered(column.names), Array("int64")
        self.skipped = self._rows_without_images(images) if choices.is_whole_folder else []
        if self.skipped and not choices.skips:
            raise FileNotFoundError(f"{self.skipped[0]}; to leave such rows out, pass on_error='skip'")
        self._captions = [
            name for name in CAPTION_FIELDS if name in (wanted or ()) and name not in self.schema
        ]
        if self._captions:
            names = [caption_name(image.name) for image in images]
            found = files_at(map(self._storage.where, names))
            captions = [File(self._storage, n, file.size, file.version) for n, file in zip(names, found)]
            if any(file.size or file.version for file in captions):
                self.files += captions
                self.schema |= dict.fromkeys(self._captions, Text())

    def _metadata_files(self, images: Sequence[File]) -> list[File]:
        folders = {""}
        for image in images:
            folder = posixpath.dirname(image.name)
            while folder not in folders:
                folders.add(folder)
                folder = posixpath.dirname(folder)
        names = sorted(posixpath.join(folder, name) for folder in folders for name in METADATA_NAMES)
        return [file for name in names if (file := file_in(self._storage, name)).size]

    def _read_metadata(self, choices: Choices) -> dict[str, Column]:
        columns: dict[str, Column] = {}
        for file in self.files:
            opened = open_table_of_text(file, choices.encoding)
            for number, cells in opened.rows():
                if isinstance(cells, str):
                    raise SchemaError(f"{opened.place(number)}: {cells}")
                if not isinstance(path := cells.pop(_KEY, None), str):
                    raise SchemaError(f"{opened.place(number)}: it lacks {_KEY!r}; pack this file as a list")
                name = posixpath.join(posixpath.dirname(file.name), path.replace("\\", "/"))
                self._rows.setdefault(posixpath.normpath(name), []).append(_Row(opened, number, cells))
                for key, cell in cells.items():
                    if key not in columns:
                        columns[key] = Column(key, is_label=key == "label", classes=choices.classes)
                    columns[key].add(cell, opened)
        if choices.infers_classes and "label" in columns:
            columns["label"].check_not_mixed(self.files[0].name)
        return columns

    def _rows_without_images(self, images: Sequence[File]) -> list[str]:
        names = {image.name for image in images} if self._rows else ()
        absent = {name: rows for name, rows in self._rows.items() if name not in names}
        return [
            f"{row.place}: there is no {self._main} {name!r}" for name, rows in absent.items() for row in rows
        ]

    def value(self, image: File, name: str, field: Field, as_is: bool) -> Any:
        may_lack = as_is or isinstance(field, Optional)
        if name in self._captions:
            return self._caption(caption_name(image.name), may_lack)
        rows = self._rows.get(image.name, [])
        if not rows and may_lack:
            return None
        if len(rows) != 1:
            places = " and ".join(row.place for row in rows[:2])
            cause = f"several rows ({places}); pack that file as a list" if rows else "no row"
            raise SchemaError(f"in the metadata it has {cause}")
        classes = self.classes if name == "label" else None
        return cell_reader(name, field, rows[0].file, classes, as_is)(rows[0].cells.get(name))

    def _caption(self, name: str, may_lack: bool) -> str | None:
        try:
            with naming(name):
                return decoded(self._storage.read(name), self._encoding).rstrip("\r\n")
        except FileNotFoundError:
            if may_lack:
                return None
            raise FileNotFoundError(
                f"there is no caption {name}; if it may be missing, make its field ty.Optional(ty.Text())"
            ) from None
