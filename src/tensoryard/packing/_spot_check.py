"""A Python object has no size or date that would show a change, so some of its items are compared instead."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tensoryard.errors import CorruptError, SchemaError
from tensoryard.fields import Schema
from tensoryard.format import PartEntry, new_writer_id
from tensoryard.packing._datasets import DatasetSource
from tensoryard.packing._infer import spread
from tensoryard.packing._journal import Journal
from tensoryard.packing._source import Sink
from tensoryard.storage import Memory, Storage
from tensoryard.table import PartWriter, Stored

_SPOTS = 8


def changed_item(source: DatasetSource, schema: Schema, journal: Journal, pieces: list[int]) -> int | None:
    """An item at the start of a finished piece that is no longer what was packed."""
    starts = [piece.start for piece in source.pieces(schema)]
    for number in [pieces[spot] for spot in spread(len(pieces), _SPOTS)]:
        receipt = journal.receipt(number)
        if receipt and receipt["parts"] and number < len(starts):
            stored = journal.storage, receipt["parts"][0], receipt["skipped"]
            if differs(source, starts[number], schema, *stored):
                return starts[number]
    return None


def differs(
    source: DatasetSource,
    index: int,
    schema: Schema,
    storage: Storage,
    part: PartEntry,
    skipped: Sequence[str],
) -> bool:
    """Whether an item is certainly not the first record of `part`."""
    if any(re.match(rf"item {index}\b", entry) for entry in skipped):
        return False
    try:
        stored = list(map(bytes, Stored(storage, schema, [part]).read(0)))
    except CorruptError:
        return False
    once = _cells(source, index, schema)
    if once in (None, stored):
        return False
    # What is random beyond the seed, such as the time, proves nothing.
    twice = _cells(source, index, schema)
    return not (once and twice) or any(a == b != c for a, b, c in zip(once, twice, stored))


def _cells(source: DatasetSource, index: int, schema: Schema) -> list[bytes] | None:
    """An item as it would be stored: empty if it no longer fits the schema, None if it cannot be read."""
    writer = PartWriter(Memory(), schema, new_writer_id())
    try:
        source.read(range(index, index + 1), Sink(writer, skip=False))
    except SchemaError:
        return []
    except Exception:
        return None
    writer.spill()
    return list(map(bytes, Stored(writer.storage, schema, writer.parts).read(0)))
