"""Packing: workers write the parts of a source's pieces, and one commit makes them a table."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Callable, Generator, Mapping
from contextlib import closing, suppress
from itertools import starmap
from typing import Any

from tensoryard.errors import Error, MismatchError, SchemaError
from tensoryard.fields import Field, Image, Schema, checked_schema, schema_from_json, schema_to_json
from tensoryard.format import Manifest, PartEntry, new_writer_id, read_manifest
from tensoryard.packing._journal import Journal, Note, PackDestination, digest_of
from tensoryard.packing._options import PackOptions
from tensoryard.packing._resume import find_pack, marked, packs_of
from tensoryard.packing._task import Packed, PackPiece, numbered_piece
from tensoryard.packing.engines import WorkerLost, call_in_worker, engine_named
from tensoryard.packing.sources import Source, source_of
from tensoryard.storage import Location, Storage, is_url, open_storage
from tensoryard.table import Destination, Reader, Stored, Table, checked_metadata, stored_schema, table_of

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
    checked = None if schema is None else checked_schema(schema)
    return pack_with(source, path, PackOptions(checked, workers, mode, on_error, engine))


def pack_with(given: Any, path: Location | None, options: PackOptions) -> Table:
    storage, resumes = open_storage(path), options.mode == "resume"
    if not resumes:
        destination = PackDestination(storage, options.mode)  # It refuses before a long listing.
    source = source_of(given)
    metadata = checked_metadata(source.metadata())
    request, origin = _request(given, source, options)
    may_fork = options.workers != 0 and options.engine == "local" and source.is_fork_safe

    found = find_pack(storage, source, request, origin, may_fork) if resumes else None
    if isinstance(found, Manifest):
        return table_of(storage, found)
    if resumes:
        destination = PackDestination(storage, found.plan["mode"] if found else "create")
    before = destination.head.content["metadata"] if destination.appends else {}
    _check_classes(before, metadata, storage)
    if found:
        journal, plan = found.journal, found.plan
    else:
        journal, plan = Journal(storage, new_writer_id()), _plan(destination, source, options, may_fork)
        plan.update(request=request, origin=origin, earlier=list(packs_of(request, destination.head)))
    schema, source.all_fields = schema_from_json(plan["schema"]), plan["inferred"]
    destination.check_schema(schema)
    destination.journal = journal
    skip = options.on_error == "skip"
    work = PackPiece(source, schema, journal.writer, skip, resumed=bool(found and found.pieces))
    try:
        if not found:
            journal.write_plan(plan)
        with closing(_run(work, storage, options)) as results:
            parts, bad_inputs = _collect(results, journal, lambda done: options.progress(done, source.inputs))
        skipped = metadata.get("skipped", []) + bad_inputs
        if skipped or skip:
            metadata["skipped"] = before.get("skipped", []) + skipped
        if skipped:
            some = "1 input was" if len(skipped) == 1 else f"{len(skipped)} inputs were"
            warnings.warn(f"{some} left out (see metadata['skipped']), first {skipped[0]}", stacklevel=3)
        schema = _with_image_sizes(schema, storage, parts) if plan["inferred"] else schema
        destination.commit(schema, marked(parts, plan), metadata)
        head = destination.head
    except BaseException as error:
        if (finished := _after_failure(error, journal, destination.in_doubt, source.can_resume)) is None:
            raise
        head = finished
    with suppress(OSError):  # The table is whole; `clean` gets the rest.
        journal.tidy()
    return table_of(storage, head)


def _request(given: Any, source: Source, options: PackOptions) -> tuple[Note, str]:
    """All that decides a pack's records, and its source in words."""
    known, origin = [source.fingerprint(), source.metadata()], f"a {type(given).__name__}"
    if isinstance(given, str | os.PathLike):  # Shards of two datasets often have the same names and sizes.
        path = os.path.expanduser(os.fsdecode(given))
        origin = path.rstrip("/") if is_url(path) else os.path.realpath(path)
        known.append(origin)
    request = {
        "source": digest_of(known),
        "schema": options.schema and schema_to_json(options.schema),
        "options": {"on_error": options.on_error, **options.image_options},
    }
    return request, origin if source.inputs is None else f"{origin} ({source.inputs:,} inputs)"


def _plan(destination: Destination, source: Source, options: PackOptions, may_fork: bool) -> Note:
    inferred = options.schema is None and not destination.appends
    if inferred:
        in_worker = may_fork and not source.needs_this_process(None)
        schema = checked_schema(call_in_worker(lambda _: source.infer_schema(), in_worker))
    else:
        schema = options.schema or stored_schema(destination.storage, destination.head)
    schema = {name: field.with_options(**options.image_options) for name, field in schema.items()}
    return {
        "mode": destination.mode,
        "schema": schema_to_json(schema),
        "inferred": inferred,
        "seed": source.seed,
    }


def _run(work: PackPiece, storage: Storage, options: PackOptions) -> Generator[Packed, None, None]:
    pieces = starmap(numbered_piece, enumerate(work.source.pieces(work.schema)))
    engine, workers = engine_named(options.engine), options.workers
    if work.source.needs_this_process(work.schema):
        if engine.is_cluster:
            warnings.warn("this source can only be packed in this process, so Ray is not used", stacklevel=4)
        engine, workers = engine_named("local"), 0
    task = work.on_cluster if engine.is_cluster else work
    return engine.map(task, pieces, workers, None if storage.in_ram else storage, work.source.is_fork_safe)


def _collect(
    results: Generator[Packed, None, None], journal: Journal, progress: Callable[[int], None]
) -> tuple[list[PartEntry], list[str]]:
    storage, parts, skipped, done = journal.storage, [], [], 0
    progress(done)
    for packed in results:
        if packed.storage is not None:
            for name in packed.storage.names():
                storage.copy(name, packed.storage, name)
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


def _after_failure(
    error: BaseException, journal: Journal, in_doubt: bool, can_resume: bool
) -> Manifest | None:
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
        if not journal.storage.in_ram and journal.is_open():
            hint = "finished pieces are kept: continue with the mode 'resume', or run `tensoryard clean`"
            if not can_resume:
                hint = f"unfinished files are left in {journal.storage.where()}; run `tensoryard clean` on it"
            error.__notes__ = [*getattr(error, "__notes__", ()), hint]  # type: ignore[attr-defined]
    return None


def _check_classes(before: dict[str, Any], new: dict[str, Any], storage: Storage) -> None:
    if "classes" in before and "classes" in new and before["classes"] != new["classes"]:
        differing = sorted(set(before["classes"]) ^ set(new["classes"]))
        raise MismatchError(
            f"cannot append to {storage.where()}: the classes differ (in {differing[:5] or 'their order'}), "
            "so labels would be mixed up; pack all the inputs together"
        )


def _with_image_sizes(schema: Schema, storage: Storage, parts: list[PartEntry]) -> Schema:
    """Promise a size for each image field whose images all have it."""
    reader, sized = Reader(Stored(storage, schema, parts), schema), dict(schema)
    for name, field in schema.items():
        if isinstance(field, Image) and not field.size and len(sizes := reader.image_sizes(name)) == 1:
            # A size with encode="raw" would promise one plain tensor, which these parts do not hold.
            encode = None if field.encode == "raw" else field.encode
            sized[name] = dataclasses.replace(field, size=sizes.pop(), encode=encode)
    return sized
