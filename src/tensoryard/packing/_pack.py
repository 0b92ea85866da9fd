"""Packing: workers write the parts of a source's pieces, and one commit makes them a table."""

from __future__ import annotations

import dataclasses
import importlib
import os
import warnings
from collections.abc import Callable, Generator, Mapping
from contextlib import closing, suppress
from itertools import starmap
from typing import Any

from tensoryard.errors import Error, MismatchError, SchemaError
from tensoryard.fields import Field, Image, Schema, checked_schema, schema_from_json, schema_to_json
from tensoryard.format import Manifest, PartEntry, new_writer_id, read_manifest
from tensoryard.packing._datasets import TableSource
from tensoryard.packing._detect import source_of
from tensoryard.packing._engine import WorkerLost
from tensoryard.packing._images import image_sizes
from tensoryard.packing._journal import Journal, Note, PackDestination
from tensoryard.packing._pool import map_in_processes
from tensoryard.packing._resume import find_pack, marked, packs_of, request_of, seed_of
from tensoryard.packing._source import Source
from tensoryard.packing._task import Packed, PackPiece, numbered_piece
from tensoryard.runtime import usable_cores
from tensoryard.storage import LocalFolder, Location, Memory, Storage, open_storage
from tensoryard.table import MODES, Destination, Stored, Table, checked_metadata, stored_schema, table_of

Progress = Callable[[int, int | None], None]  # Inputs done, and all inputs if that is known.
PACK_MODES = (*MODES, "resume")
ENGINES = ("local", "ray")
_MAY_PASS = (OSError, MemoryError, WorkerLost)  # Failures that are not the input's fault.


def pack(
    source: Any,
    path: Location | None,
    schema: Mapping[str, Field] | None = None,
    workers: int | None = None,
    mode: str = "create",
    on_error: str = "raise",
    engine: str = "local",
) -> Table:
    """Pack a path, a map-style dataset or an iterable of records into a table, in one commit.

    The result is the same for any `engine` and number of `workers`: processes, one for each core by default,
    and none for 0. With `engine="ray"` they are tasks on the Ray cluster, by default on all its CPUs.
    `on_error="skip"` leaves bad inputs out, warns, and lists them in `metadata["skipped"]`.
    `mode="resume"` continues a pack that was killed or interrupted, in the mode that it had.
    """
    return pack_with(source, path, schema, workers, mode, on_error, engine=engine)


def pack_with(
    user_source: Any,
    path: Location | None,
    schema: Mapping[str, Field] | None,
    workers: int | None,
    mode: str,
    on_error: str,
    image_options: Mapping[str, Any] | None = None,
    progress: Progress = lambda done, total: None,
    engine: str = "local",
) -> Table:
    """`pack`, with what only the command line needs. `image_options` apply to inferred image fields."""
    _check_arguments(workers, mode, on_error, engine)
    storage, image_options = open_storage(path), image_options or {}
    if mode != "resume":
        destination = PackDestination(storage, mode)  # It refuses before a long listing of the source.
    source_path = _absolute(user_source)
    source = source_of(source_path if source_path and engine == "ray" else user_source)
    metadata = checked_metadata(source.metadata())
    schema = schema if schema is None else checked_schema(schema)
    request = request_of(source, source_path, schema, {"on_error": on_error, **image_options})
    origin = source_path or f"a {type(user_source).__name__}"
    origin += "" if source.inputs is None else f" ({source.inputs:,} inputs)"

    may_fork = workers != 0 and engine == "local" and not _is_remote(source)
    found = find_pack(storage, source, request, origin, may_fork) if mode == "resume" else None
    if isinstance(found, Manifest):
        return table_of(storage, found)
    if mode == "resume":
        destination = PackDestination(storage, found.plan["mode"] if found else "create")
    before = destination.head.content["metadata"] if destination.appends else {}
    _check_classes(before, metadata, storage)
    if found:
        journal, plan = found.journal, found.plan
    else:
        journal = Journal(storage, new_writer_id())
        plan = _plan(destination, source, schema, image_options, may_fork)
        plan.update(request=request, origin=origin, earlier=list(packs_of(request, destination.head)))
    schema, source.all_fields = schema_from_json(plan["schema"]), plan["inferred"]
    destination.check_schema(schema)
    destination.journal = journal
    work = PackPiece(
        source, schema, journal.writer, on_error == "skip", resumed=bool(found and found.has_pieces)
    )
    try:
        if not found:
            journal.write_plan(plan)
        with closing(_run(work, storage, engine, workers, source_path)) as results:
            parts, bad_inputs = _collect(results, journal, lambda done: progress(done, source.inputs))
        skipped = metadata.get("skipped", []) + bad_inputs
        if skipped or on_error == "skip":
            metadata["skipped"] = before.get("skipped", []) + skipped
        if skipped:
            some = "1 input was" if len(skipped) == 1 else f"{len(skipped)} inputs were"
            warnings.warn(f"{some} left out (see metadata['skipped']), first {skipped[0]}", stacklevel=3)
        schema = _with_image_sizes(schema, storage, parts) if plan["inferred"] else schema
        destination.commit(schema, marked(parts, plan), metadata)
        head = destination.head
    except BaseException as error:
        if (finished := _after_failure(error, journal, destination.in_doubt)) is None:
            raise
        head = finished
    with suppress(OSError):  # The table is whole; `clean` gets the rest.
        journal.tidy()
    return table_of(storage, head)


def _check_arguments(workers: int | None, mode: str, on_error: str, engine: str) -> None:
    for name, value, choices in [
        ("mode", mode, PACK_MODES),
        ("on_error", on_error, ("raise", "skip")),
        ("engine", engine, ENGINES),
    ]:
        if value not in choices:
            raise ValueError(f"{name} must be one of {choices}; got {value!r}")
    fewest = 1 if engine == "ray" else 0
    if workers is not None and (not isinstance(workers, int) or workers < fewest):
        raise ValueError(f"workers must be an integer from {fewest} up on this engine; got {workers!r}")
    if engine == "ray":
        importlib.import_module("tensoryard.packing._ray")  # Without Ray, fail before any work.


def _absolute(source: Any) -> str | None:
    """A source's path as a process in another working folder needs it, or None if it is an object."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = os.path.expanduser(os.fsdecode(source))
    return path if "://" in path or os.path.isabs(path) or not path else os.path.join(os.getcwd(), path)


def _is_remote(source: Source) -> bool:
    stored = source._dataset._records.sources() if isinstance(source, TableSource) else []
    return source.is_remote or not all(isinstance(s.storage, LocalFolder | Memory) for s in stored)


def _plan(
    destination: Destination,
    source: Source,
    schema: Schema | None,
    image_options: Mapping[str, Any],
    may_fork: bool,
) -> Note:
    inferred = schema is None and not destination.appends
    if inferred:
        in_worker = may_fork and not source.needs_this_process(None)
        (schema,) = map_in_processes(lambda *_: source.infer_schema(), [None], int(in_worker))
    schema = stored_schema(destination.storage, destination.head) if schema is None else schema
    schema = {name: _with(field, image_options) for name, field in checked_schema(schema).items()}
    return {
        "mode": destination.mode,
        "schema": schema_to_json(schema),
        "inferred": inferred,
        "seed": seed_of(source),
    }


def _run(
    work: PackPiece, storage: Storage, engine: str, workers: int | None, source_path: str | None
) -> Generator[Packed, None, None]:
    pieces = starmap(numbered_piece, enumerate(work.source.pieces(work.schema)))
    shared = None if isinstance(storage, Memory) else storage
    if work.source.needs_this_process(work.schema):
        if engine == "ray":
            warnings.warn("this source can only be packed in this process, so Ray is not used", stacklevel=4)
        workers = 0
    elif engine == "ray":
        from tensoryard.packing._ray import map_on_ray

        return map_on_ray(work, pieces, workers, shared, source_path)
    workers = usable_cores() if workers is None else workers
    return map_in_processes(work, pieces, workers, shared, fresh=_is_remote(work.source))


def _collect(
    results: Generator[Packed, None, None], journal: Journal, progress: Callable[[int], None]
) -> tuple[list[PartEntry], list[str]]:
    storage, parts, skipped, done = journal.storage, [], [], 0
    progress(done)
    for packed in results:
        if isinstance(storage, Memory):
            storage.files.update(packed.files)
        parts += packed.parts
        skipped += packed.skipped
        done += len(packed.skipped) + sum(part["records"] for part in packed.parts)
        progress(done)
    if skipped and not parts:
        raise SchemaError(f"all {len(skipped)} inputs are bad; the first is {skipped[0]}")
    journal.check_open()
    for name in sorted({part["name"] for part in parts} - set(storage.names(journal.writer))):
        try:
            storage.size(name)  # A listing may lag.
        except FileNotFoundError:
            raise WorkerLost(
                f"a worker wrote {storage.where(name)}, but it is not there; all workers must share the "
                "destination with this process, and nothing may delete from it"
            ) from None
    return parts, skipped


def _after_failure(error: BaseException, journal: Journal, in_doubt: bool) -> Manifest | None:
    """The table, if the pack is committed after all. Otherwise keep or delete its finished pieces."""
    with suppress(OSError, Error):
        if isinstance(error, Exception):
            head = read_manifest(journal.storage)
            if journal.is_committed(head):
                return head
            # After bad input the source or the options will change, and no piece could be used again.
            passing = isinstance(error, _MAY_PASS) and not isinstance(error, FileNotFoundError)
            if not in_doubt and not (passing and journal.finished_pieces()):
                journal.discard()
        if not isinstance(journal.storage, Memory) and journal.is_open():
            hint = "finished pieces are kept: continue with the mode 'resume', or run `tensoryard clean`"
            error.__notes__ = [*getattr(error, "__notes__", ()), hint]  # type: ignore[attr-defined]
    return None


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
        sizes = image_sizes(stored, name, field)
        if len(sizes) == 1:
            # A size with encode="raw" would promise one plain tensor, which these parts do not hold.
            encode = None if field.encode == "raw" else field.encode
            sized[name] = dataclasses.replace(field, size=sizes.pop(), encode=encode)
    return sized
