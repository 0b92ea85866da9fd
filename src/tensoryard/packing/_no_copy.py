"""What `copy=False` needs of a pack: fields that keep their files, and the folder that those lie in."""

from __future__ import annotations

from typing import cast

from tensoryard.errors import SchemaError
from tensoryard.fields import Schema
from tensoryard.packing.sources import PartSink, Reading, Sink, Source
from tensoryard.table import IndexWriter, PartWriter, may_stay_in_place


def check_can_stay(schema: Schema) -> None:
    staying = {name: field for name, field in schema.items() if may_stay_in_place(field)}
    if not staying:
        raise SchemaError(
            "copy=False leaves images, sounds and other files in place, and none of the fields "
            f"{list(schema)} holds such; pack this source without it"
        )
    for name, field in staying.items():
        if changes := [
            option for option in ("encode", "max_side", "short_side") if field.leaf.options().get(option)
        ]:
            raise SchemaError(f"field {name!r} would change its files for {changes[0]}, so it needs a copy")


def root_of(source: Source) -> str:
    """The folder that the names of its files start from. A Python object's may lie anywhere."""
    about = source.about
    return about.folder or (about.files[-1].storage.where() if about.files else "/")


class IndexSink(PartSink):
    """Takes records one by one, since only their values know where they lie."""

    def __init__(self, writer: IndexWriter, reading: Reading, skip: bool) -> None:
        super().__init__(cast(PartWriter, writer), reading, skip)

    def reject(self, place: str, error: Exception) -> None:
        if isinstance(error, IndexWriter.NeedsCopy):
            raise error
        super().reject(place, error)

    put_columns, put_cells = Sink.put_columns, Sink.put_cells
