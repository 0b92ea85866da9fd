"""Which schemas may be appended to a table, and what new parts do to an image size that was only inferred."""

from __future__ import annotations

from collections.abc import Sequence

from tensoryard.errors import MismatchError
from tensoryard.fields import Image, Schema, schema_difference
from tensoryard.format import PartEntry
from tensoryard.storage import Storage
from tensoryard.table._reader import Reader
from tensoryard.table._stored import Stored


def append_difference(stored: Schema, written: Schema) -> str | None:
    """Why records of the schema `written` cannot join a table, in words; or None."""
    accepted = {
        name: stored[name] for name in stored if name in written and stored[name].accepts(written[name])
    }
    return schema_difference(stored, {**written, **accepted})


def schema_with_parts(
    stored: Schema, written: Schema, storage: Storage, parts: Sequence[PartEntry]
) -> Schema:
    """A table's schema once it has these parts: without any inferred size that their images contradict.

    For a table's first commit, `stored` is `written`.
    """
    schema = dict(stored)
    for name, field in stored.items():
        new = written[name]
        if not isinstance(field, Image) or not isinstance(new, Image) or not field.size:
            continue
        if not (field.size_inferred or new.size_inferred):
            continue  # The writer has checked the size.
        reader = Reader(Stored(storage, {name: new}, parts), {name: new})
        if others := [shape[:2] for shape in reader.image_shapes(name) if shape[:2] != field.size]:
            if not field.size_inferred:
                raise MismatchError(
                    f"cannot append an image of size {others[0]} to {storage.where()}, whose field {name!r} "
                    f"is {field}"
                )
            schema[name] = field.with_inferred_size(None)
    return schema
