"""A folder of images as a source, with a sub-folder for each class or with none."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from tensoryard.errors import DecodeError, SchemaError
from tensoryard.packing._source import Sink, Source, ranges_by_size
from tensoryard.table._array import Array
from tensoryard.table._fields import Text
from tensoryard.table._image import Image
from tensoryard.table._image_files import EXTENSIONS
from tensoryard.table._schema import Schema

_THUMBNAIL_FOLDERS = ("@eaDir",)  # Synology disks keep one in every folder, full of JPEGs.


class _File(NamedTuple):
    folder: str  # Relative to the root.
    name: str
    size: int


def _image_files(root: str) -> Iterator[_File]:
    todo = [("", frozenset([_identity(root)]))]
    while todo:
        folder, ancestors = todo.pop()
        with os.scandir(os.path.join(root, folder)) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name in _THUMBNAIL_FOLDERS:
                    continue
                if os.path.isdir(entry):
                    if (identity := _identity(entry.path)) not in ancestors:  # Or a link would loop.
                        todo.append((os.path.join(folder, entry.name), ancestors | {identity}))
                elif os.path.splitext(entry.name)[1].lower() in EXTENSIONS:
                    size = 0
                    with suppress(OSError):  # Packing reports a broken link.
                        size = entry.stat().st_size
                    yield _File(folder, entry.name, size)


def _identity(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _class_of(file: _File) -> str:
    return file.folder.partition(os.sep)[0]


class FolderSource(Source):
    def __init__(self, root: str) -> None:
        self._root = root
        # torchvision's ImageFolder order: by class, then by folder, then by name.
        files = sorted(_image_files(root), key=lambda file: (_class_of(file), file))
        if not files:
            raise ValueError(
                f"{root} holds no images; those are files that end in {' '.join(sorted(EXTENSIONS))}"
            )
        self._labels = {
            name: label for label, name in enumerate(dict.fromkeys(filter(None, map(_class_of, files))))
        }
        self._files = [file for file in files if file.folder or not self._labels]
        self._strays = [file.name for file in files if not file.folder and self._labels]
        self.inputs = len(self._files)

    def metadata(self) -> dict[str, Any]:
        metadata: dict[str, Any] = {"classes": list(self._labels)} if self._labels else {}
        if self._strays:
            metadata["skipped"] = [
                f"{name}: it lies beside the class folders, in none" for name in self._strays
            ]
        return metadata

    def infer_schema(self) -> Schema:
        return {"image": Image(), **({"label": Array("int64")} if self._labels else {}), "path": Text()}

    def pieces(self, schema: Schema) -> Iterable[range]:
        if not schema.keys() <= self.infer_schema().keys():
            raise SchemaError(
                f"{self._root} gives the fields {list(self.infer_schema())}, not {list(schema)}"
            )
        return ranges_by_size([file.size for file in self._files])

    def read(self, piece: range, sink: Sink) -> None:
        for file in self._files[piece.start : piece.stop]:
            path = os.path.join(file.folder, file.name)
            sink.put(path, partial(self._record, path, self._labels.get(_class_of(file)), sink.schema))

    def _record(self, path: str, label: int | None, schema: Schema) -> dict[str, Any]:
        full_path = os.path.join(self._root, path)
        if os.path.exists(full_path) and not os.path.isfile(full_path):
            raise DecodeError(f"{path} is not a regular file")  # Opening a pipe would wait for ever.
        record = {"image": full_path, "label": label, "path": path}
        return {name: record[name] for name in schema}
