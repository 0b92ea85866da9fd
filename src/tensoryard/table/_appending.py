"""Which schemas may be appended to a table, and what new parts do to an image size that was only inferred."""

from __future__ import annotations

from collections.abc import Sequence

from tensoryard.errors import MismatchError
from tensoryard.fields import Schema, schema_difference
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
        if field.decoded_bytes is None or not (field.size_inferred or written[name].size_inferred):
            continue  # There is no size, or the writer has checked it.
        reader = Reader(Stored(storage, {name: written[name]}, parts), {name: written[name]})
        if others := [size for size in reader.image_sizes(name) if (3, *size) != field.decoded_shape]:
            if not field.size_inferred:
                raise MismatchError(
                    f"cannot append an image of size {others[0]} to {storage.where()}, whose field {name!r} "
                    f"is {field}"
                )
            schema[name] = field.with_inferred_size(None)
    return schema
