"""Packing: workers write the parts of a source's pieces, and one commit makes them a table."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensoryard.errors import MismatchError, SchemaError
from tensoryard.format._part import PartEntry, new_writer_id
from tensoryard.packing._detect import source_of
from tensoryard.packing._pool import map_in_processes
from tensoryard.packing._source import Sink, Source
from tensoryard.storage import LocalFolder, Location, Memory, Storage, open_storage
from tensoryard.table._catalog import Destination, checked_metadata, stored_schema
from tensoryard.table._cores import usable_cores
from tensoryard.table._fields import Field
from tensoryard.table._image import Image
from tensoryard.table._part_writer import PartWriter
from tensoryard.table._records import Stored
from tensoryard.table._schema import Schema, checked_schema
from tensoryard.table._table import Table, table_of

Progress = Callable[[int, int | None], None]  # Inputs done, and all inputs if that is known.
_SIZES_AT_A_TIME = 1 << 16


class Packed(NamedTuple):
    """What became of one piece."""

    parts: list[PartEntry]
    skipped: list[str]
    files: dict[str, np.ndarray]  # The parts themselves, if the worker could not store them.


@dataclass(frozen=True)
class PackPiece:
    """The task that workers run."""

    source: Source
    schema: Schema
    storage: Storage | None  # None if only the parent can write there.
    writer_id: str
    skip: bool

    def __call__(self, numbered_piece: tuple[int, Any]) -> Packed:
        number, piece = numbered_piece
        in_ram = Memory()
        sink = Sink(PartWriter(self.storage or in_ram, self.schema, self.writer_id, number), self.skip)
        self.source.read(piece, sink)
        sink.writer.spill()
        return Packed(sink.writer.parts, sink.skipped, in_ram.files)


def pack(
    source: Any,
    path: Location | None,
    schema: Mapping[str, Field] | None = None,
    workers: int | None = None,
    mode: str = "create",
    on_error: str = "raise",
) -> Table:
    """Pack a path, a map-style dataset or an iterable of records into a table, in one commit.

    The result is the same for any number of `workers`: processes, one for each core by default, and none
    for 0. `on_error="skip"` leaves bad inputs out, warns, and lists them in `metadata["skipped"]`.
    """
    return pack_with(source, path, schema, workers, mode, on_error)


def pack_with(
    user_source: Any,
    path: Location | None,
    schema: Mapping[str, Field] | None,
    workers: int | None,
    mode: str,
    on_error: str,
    image_options: Mapping[str, Any] | None = None,
    progress: Progress = lambda done, total: None,
) -> Table:
    """`pack`, with what only the command line needs. `image_options` apply to inferred image fields."""
    if on_error not in ("raise", "skip"):
        raise ValueError(f"on_error must be 'raise' or 'skip'; got {on_error!r}")
    workers = usable_cores() if workers is None else workers
    if not isinstance(workers, int) or workers < 0:
        raise ValueError(f"workers must be an integer from 0 up; got {workers!r}")
    storage = open_storage(path)
    destination = Destination(storage, mode)
    source = source_of(user_source)
    metadata = checked_metadata(source.metadata())
    before = destination.head.content["metadata"] if destination.appends else {}
    _check_classes(before, metadata, storage)
    inferred = schema is None and not destination.appends
    if schema is None:
        schema = _inferred_schema(source, workers) if inferred else stored_schema(storage, destination.head)
    schema = {name: _with(field, image_options or {}) for name, field in checked_schema(schema).items()}
    destination.check_schema(schema)
    workers = 0 if source.needs_this_process(schema) else workers
    shared = workers == 0 or isinstance(storage, LocalFolder)
    task = PackPiece(source, schema, storage if shared else None, new_writer_id(), on_error == "skip")
    try:
        parts, bad_inputs = _write_parts(task, storage, workers, progress)
        if bad_inputs and not parts:
            raise SchemaError(f"all {len(bad_inputs)} inputs are bad; the first is {bad_inputs[0]}")
        skipped = metadata.get("skipped", []) + bad_inputs
        if skipped or on_error == "skip":
            metadata["skipped"] = before.get("skipped", []) + skipped
        if skipped:
            message = f"{len(skipped)} inputs were left out (see metadata['skipped']), first {skipped[0]}"
            warnings.warn(message, stacklevel=3)
        destination.commit(_with_image_sizes(schema, storage, parts) if inferred else schema, parts, metadata)
    except BaseException:
        with suppress(OSError):
            for name in () if destination.in_doubt else storage.names(task.writer_id):
                storage.delete(name)
        raise
    return table_of(storage, destination.head)


def _inferred_schema(source: Source, workers: int) -> Schema:
    workers = 0 if source.needs_this_process(None) else workers
    (schema,) = map_in_processes(lambda _: source.infer_schema(), [None], workers)
    return schema


def _write_parts(
    task: PackPiece, storage: Storage, workers: int, progress: Progress
) -> tuple[list[PartEntry], list[str]]:
    parts, skipped, done = [], [], 0
    progress(done, task.source.inputs)
    with closing(map_in_processes(task, enumerate(task.source.pieces(task.schema)), workers)) as results:
        for packed in results:
            for name, content in packed.files.items():
                storage.write(name, [content.data], len(content))
            parts += packed.parts
            skipped += packed.skipped
            done += len(packed.skipped) + sum(part["records"] for part in packed.parts)
            progress(done, task.source.inputs)
    return parts, skipped


def _check_classes(before: dict[str, Any], new: dict[str, Any], storage: Storage) -> None:
    if "classes" in before and "classes" in new and before["classes"] != new["classes"]:
        differing = sorted(set(before["classes"]) ^ set(new["classes"]))
        raise MismatchError(
            f"cannot append to {storage.where()}: the classes differ (in {differing[:5] or 'their order'}), "
            "so labels would be mixed up; pack all the inputs together"
        )


def _with(field: Field, image_options: Mapping[str, Any]) -> Field:
    return dataclasses.replace(field, **image_options) if isinstance(field, Image) else field


def _with_image_sizes(schema: Schema, storage: Storage, parts: list[PartEntry]) -> Schema:
    """Promise a size for each image field whose images all have it."""
    stored, sized = Stored(storage, schema, parts), dict(schema)
    for name, field in schema.items():
        if not isinstance(field, Image) or field.size:
            continue
        sizes: set[tuple[int, int]] = set()
        for start in range(0, len(stored), _SIZES_AT_A_TIME):
            ids = np.arange(start, min(start + _SIZES_AT_A_TIME, len(stored)))
            info = stored.locate(field._strips(name)[1], ids).gather(np.empty((len(ids), 4), np.int32))
            sizes.update(map(tuple, np.where(info[:, 2:3] >= 5, info[:, 1::-1], info[:, :2]).tolist()))
            if len(sizes) > 1:
                break
        if len(sizes) == 1:
            # A size with encode="raw" would promise one plain tensor, which these parts do not hold.
            encode = None if field.encode == "raw" else field.encode
            sized[name] = dataclasses.replace(field, size=sizes.pop(), encode=encode)
    return sized
