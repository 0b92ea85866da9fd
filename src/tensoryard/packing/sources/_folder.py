"""A folder of images as a source, with a sub-folder for each class or with none."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from tensoryard.errors import SchemaError
from tensoryard.fields import Array, Image, Schema, Text
from tensoryard.packing.sources._classes import doubt_classes
from tensoryard.packing.sources._folder_checks import check_class_folders, doubt_companions
from tensoryard.packing.sources._images import images_at
from tensoryard.packing.sources._sidecars import Sidecars
from tensoryard.packing.sources._sink import Sink
from tensoryard.packing.sources._source import Choices, Source, ranges_by_size
from tensoryard.storage import File


def _class_of(file: File) -> str:
    folder, slash, _ = file.name.partition("/")
    return folder if slash else ""


class FolderSource(Source):
    def __init__(self, images: Sequence[File], choices: Choices) -> None:
        self._root, self.choices = images[0].storage.where(), choices
        # torchvision's ImageFolder order: by class, then by folder, then by name.
        files = sorted(images, key=lambda file: (_class_of(file), file.name.rpartition("/")))
        extras = set(choices.wanted or ()) - {"image", "path"}
        if not choices.fields and _class_of(files[-1]):
            extras.discard("label")  # A schema's label is the folder's, if there are folders.
        self._sidecars = Sidecars(files, extras, choices)
        # The folders are classes, unless something else labels the images or no label is asked for.
        is_labelled = "label" not in self._sidecars.schema and "label" in (choices.fields or ["label"])
        folders = dict.fromkeys(filter(None, map(_class_of, files))) if is_labelled else {}
        self._labels = {name: label for label, name in enumerate(folders)}
        self._images = [file for file in files if _class_of(file) or not self._labels]
        self._strays = [file.name for file in files if not _class_of(file) and self._labels]
        self.files, self.inputs = [*self._images, *self._sidecars.files], len(self._images)
        if len(self._strays) > self.inputs:
            pattern = images[0].storage.where("*" + os.path.splitext(self._strays[0])[1])
            raise ValueError(
                f"{self._root} holds {len(self._strays)} images itself and {self.inputs} in the folders "
                f"{list(self._labels)[:3]}; put them all into class folders, or choose with {pattern!r}"
            )
        if choices.doubts_labels and self._labels:
            check_class_folders(self._images, self._labels, choices.is_whole_folder)
        elif choices.doubts_labels:
            doubt_classes(self._root, self._sidecars.classes)
        if choices.is_whole_folder:
            doubt_companions(self._images)
        if self._sidecars.is_partial:
            self.is_partial = True
            self._images = list(filter(self._sidecars.describes, self._images)) or self._images

    def metadata(self) -> dict[str, Any]:
        classes = self._labels or self._sidecars.classes
        metadata: dict[str, Any] = {"classes": list(classes)} if classes else {}
        if self._strays:
            metadata["skipped"] = [
                f"{name}: it lies beside the class folders, in none" for name in self._strays
            ]
        return metadata

    def infer_schema(self) -> Schema:
        label = {"label": Array("int64")} if self._labels else {}
        return {"image": Image(), **label, **self._sidecars.schema, "path": Text()}

    def pieces(self, schema: Schema) -> Iterable[range]:
        if not schema.keys() <= self.infer_schema().keys():
            raise SchemaError(
                f"{self._root} gives the fields {list(self.infer_schema())}, not {list(schema)}; files "
                "beside the images are read only if fields= or schema= asks for them"
            )
        return ranges_by_size([file.size for file in self._images])

    def read(self, piece: range, sink: Sink) -> None:
        files = self._images[piece.start : piece.stop]
        for file, image in zip(files, images_at([file.where for file in files])):
            sink.put(file.name, partial(self._record, file, image, sink.schema), file.where)

    def _record(self, file: File, image: Callable[[], Any], schema: Schema) -> dict[str, Any]:
        label = _class_of(file) if schema.get("label") == Text() else self._labels.get(_class_of(file))
        own = {"image": image(), "label": label, "path": file.name}
        return {
            name: self._sidecars.value(file, name, field) if name in self._sidecars.schema else own[name]
            for name, field in schema.items()
        }
