"""A folder of images as a source, with a sub-folder for each class or with none."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from tensoryard.errors import SchemaError
from tensoryard.fields import Array, Image, Schema, Text
from tensoryard.packing.sources._images import images_at
from tensoryard.packing.sources._sink import Sink
from tensoryard.packing.sources._source import Source, ranges_by_size
from tensoryard.storage import File


def _class_of(file: File) -> str:
    folder, slash, _ = file.name.partition("/")
    return folder if slash else ""


class FolderSource(Source):
    def __init__(self, images: Sequence[File]) -> None:
        self._root = images[0].storage.where()
        # torchvision's ImageFolder order: by class, then by folder, then by name.
        files = sorted(images, key=lambda file: (_class_of(file), file.name.rpartition("/")))
        self._labels = {
            name: label for label, name in enumerate(dict.fromkeys(filter(None, map(_class_of, files))))
        }
        self.files = [file for file in files if _class_of(file) or not self._labels]
        self._strays = [file.name for file in files if not _class_of(file) and self._labels]
        self.inputs = len(self.files)
        if len(self._strays) > self.inputs:
            pattern = images[0].storage.where("*" + os.path.splitext(self._strays[0])[1])
            raise ValueError(
                f"{self._root} holds {len(self._strays)} images itself and {self.inputs} in the folders "
                f"{list(self._labels)[:3]}; put them all into class folders, or choose with {pattern!r}"
            )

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
        return ranges_by_size([file.size for file in self.files])

    def read(self, piece: range, sink: Sink) -> None:
        files = self.files[piece.start : piece.stop]
        for file, image in zip(files, images_at([file.where for file in files])):
            sink.put(file.name, partial(self._record, file, image, sink.schema), file.where)

    def _record(self, file: File, image: Callable[[], Any], schema: Schema) -> dict[str, Any]:
        record = {"image": image(), "label": self._labels.get(_class_of(file)), "path": file.name}
        return {name: record[name] for name in schema}
