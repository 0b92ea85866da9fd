"""A folder of images as a source, with a sub-folder for each class or with none."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from tensoryard.errors import SchemaError
from tensoryard.fields import Array, Image, Schema, Text, field_for_file
from tensoryard.packing.sources._classes import check_class_names, numbered
from tensoryard.packing.sources._folder_checks import check_class_folders, check_no_companions, empty_folders
from tensoryard.packing.sources._media import files_name, media_at_each, usual_name
from tensoryard.packing.sources._sidecars import Sidecars
from tensoryard.packing.sources._sink import Reading, Sink
from tensoryard.packing.sources._source import About, Choices, Source, ranges_by_size
from tensoryard.storage import File


def _class_of(file: File) -> str:
    folder, slash, _ = file.name.partition("/")
    return folder if slash else ""


class FolderSource(Source):
    def __init__(self, files: Sequence[File], choices: Choices) -> None:
        # torchvision's ImageFolder order: by class, then by folder, then by name.
        files = sorted(files, key=lambda file: (_class_of(file), file.name.rpartition("/")))
        self._storage, field = files[0].storage, field_for_file(files[0].name)
        assert field is not None
        self._main = usual_name(field)
        extras = set(choices.wanted or ()) - {self._main, "path"}
        if not choices.fields and _class_of(files[-1]):
            extras.discard("label")  # A schema's label is the folder's, if there are folders.
        # A sound's transcript is the point of its folder, while images often have metadata to spare.
        takes_all = choices.wanted is None and not isinstance(field, Image)
        self._sidecars = Sidecars(files, None if takes_all else extras, choices, self._main)
        self._labels = self._class_folders(files, choices)
        self._files = [file for file in files if _class_of(file) or not self._labels]
        strays = [file.name for file in files if not _class_of(file) and self._labels]
        self._check(strays, choices)

        label = {"label": Array("int64")} if self._labels else {}
        self._schema = {self._main: field, **label, **self._sidecars.schema, "path": Text()}
        metadata: dict[str, Any] = {}
        if classes := self._labels or self._sidecars.classes:
            metadata["classes"] = list(classes)
        skipped = [f"{name}: it lies beside the class folders, in none" for name in strays]
        if skipped := skipped + self._sidecars.skipped:
            metadata["skipped"] = skipped
        self.about = About(
            files_name(field), len(self._files), [*self._files, *self._sidecars.files], metadata
        )

    def _class_folders(self, files: Sequence[File], choices: Choices) -> dict[str, int]:
        """The folders are classes, unless something else labels the images or no label is asked for."""
        if "label" in self._sidecars.schema or "label" not in (choices.fields or ["label"]):
            return {}
        folders = set(map(_class_of, files)) - {""}
        if folders and choices.classes == "sorted" and choices.is_whole_folder:
            folders.update(empty_folders(self._storage, folders))
        return numbered(folders)

    def _check(self, strays: Sequence[str], choices: Choices) -> None:
        root = self._storage.where()
        if strays and (not choices.skips or len(strays) > len(self._files)):
            raise SchemaError(
                f"{root} holds {len(strays)} file(s) itself, such as {strays[0]!r}, and {len(self._files)} "
                f"in the folders {list(self._labels)[:3]}; put them all into class folders, or choose with a "
                f"glob, such as {self._storage.where('*/*')!r} for those in the folders"
            )
        if choices.is_whole_folder:
            check_no_companions(self._files)
        if choices.infers_classes and self._labels:
            check_class_folders(self._files, self._labels, self._main, choices.is_whole_folder)
        elif choices.infers_classes:
            check_class_names(root, self._sidecars.classes)

    def infer_schema(self) -> Schema:
        return self._schema

    def pieces(self, schema: Schema) -> Iterable[range]:
        if not schema.keys() <= self._schema.keys():
            raise SchemaError(
                f"{self._storage.where()} gives the fields {list(self._schema)}, not {list(schema)}; files "
                "beside them are read only if fields= or schema= asks for them"
            )
        return ranges_by_size([file.size for file in self._files])

    def read(self, piece: range, sink: Sink) -> None:
        files = self._files[piece.start : piece.stop]
        for file, content in zip(files, media_at_each([file.where for file in files])):
            sink.put(file.name, partial(self._record, file, content, sink.reading), file.where)

    def _record(self, file: File, content: Callable[[], Any], reading: Reading) -> dict[str, Any]:
        schema, beside = reading.schema, self._sidecars
        label = _class_of(file) if schema.get("label") == Text() else self._labels.get(_class_of(file))
        own = {self._main: content(), "label": label, "path": file.name}
        return {
            name: beside.value(file, name, field, reading.as_is) if name in beside.schema else own[name]
            for name, field in schema.items()
        }
