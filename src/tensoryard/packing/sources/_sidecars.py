"""What lies beside a folder's images: captions in .txt files, or Hugging Face's metadata.jsonl or .csv."""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Sequence
from itertools import islice
from typing import Any, NamedTuple

from tensoryard.errors import SchemaError
from tensoryard.fields import Array, Field, Schema, Text
from tensoryard.packing.sources._classes import numbered
from tensoryard.packing.sources._list_columns import Column, cell_value
from tensoryard.packing.sources._list_files import ListFile, open_text
from tensoryard.packing.sources._remarks import doubt
from tensoryard.packing.sources._source import PREVIEW_INPUTS, Choices
from tensoryard.storage import File, file_in, files_at

METADATA_NAMES = ("metadata.jsonl", "metadata.csv")
CAPTION_FIELDS = ("caption", "text", "txt")
_KEY = "file_name"


class _Row(NamedTuple):
    file: ListFile
    line: int
    cells: dict[str, Any]


def caption_name(image_name: str) -> str:
    return posixpath.splitext(image_name)[0] + ".txt"


class Sidecars:
    """Gives those of the fields `wanted` that it can. A column of the metadata comes before a .txt file."""

    def __init__(self, images: Sequence[File], wanted: Collection[str], choices: Choices) -> None:
        self._storage, self._is_preview = images[0].storage, choices.is_preview
        self.is_partial = False  # A preview has read only the first rows.
        self._rows: dict[str, list[_Row]] = {}
        self.files = self._metadata_files(images) if wanted else []
        self.schema = self._read_metadata()
        self.classes: dict[str, int] = {}
        if "label" not in wanted:
            self.schema.pop("label", None)
        elif self.schema.get("label") == Text():
            self.classes, self.schema["label"] = numbered(self._labels), Array("int64")
        has_all_images = choices.is_whole_folder and not choices.is_preview
        if has_all_images and (strays := self._rows.keys() - {image.name for image in images}):
            doubt(
                f"the metadata names {len(strays)} image(s) that are not there, such as {min(strays)!r}; to "
                "make each a bad input, pack that file as a list"
            )
        self._captions = [name for name in CAPTION_FIELDS if name in wanted and name not in self.schema]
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

    def _read_metadata(self) -> Schema:
        columns: dict[str, Column] = {}
        is_typed = False
        for file in self.files:
            opened = open_text(file)
            is_typed |= opened.is_typed
            rows = opened.rows()
            most = max(2, PREVIEW_INPUTS // len(self.files)) if self._is_preview else None
            for line, cells in islice(rows, most):
                if isinstance(cells, str) or not isinstance(path := cells.pop(_KEY, None), str):
                    cause = (
                        cells if isinstance(cells, str) else f"it lacks {_KEY!r}; pack this file as a list"
                    )
                    raise SchemaError(f"{file.name}, line {line}: {cause}")
                name = posixpath.join(posixpath.dirname(file.name), path.replace("\\", "/"))
                self._rows.setdefault(posixpath.normpath(name), []).append(_Row(opened, line, cells))
                for key, cell in cells.items():
                    columns.setdefault(key, Column(is_label=key == "label")).add(cell, opened)
            self.is_partial |= next(rows, None) is not None
        self._labels = columns["label"].names if "label" in columns else set()
        fields = {name: column.field(len(self._rows), is_typed) for name, column in columns.items()}
        return {name: field for name, field in fields.items() if name not in ("image", "path")}

    def describes(self, image: File) -> bool:
        return image.name in self._rows

    def value(self, image: File, name: str, field: Field) -> Any:
        if name in self._captions:
            return self._caption(caption_name(image.name))
        rows = self._rows.get(image.name, [])
        if not rows and self.is_partial:
            raise SchemaError("a dry run reads only the metadata's first rows, and its row is not among them")
        if len(rows) != 1:
            places = " and ".join(f"{row.file.file.name}, line {row.line}" for row in rows[:2])
            cause = f"several rows ({places}); pack that file as a list" if rows else "no row"
            raise SchemaError(f"in the metadata it has {cause}")
        classes = self.classes if name == "label" else None
        return cell_value(name, rows[0].cells.get(name), field, rows[0].file, classes)

    def _caption(self, name: str) -> str:
        try:
            return self._storage.read(name).decode("utf-8-sig").rstrip("\r\n")
        except FileNotFoundError:
            raise FileNotFoundError(f"there is no caption {name}") from None
        except UnicodeDecodeError as error:
            raise SchemaError(f"{name} is not UTF-8 ({error}); save it as that") from None
