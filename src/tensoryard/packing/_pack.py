"""Packing: workers write the parts of a source's pieces, and one commit makes them a table."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing, suppress
from importlib.util import find_spec
from itertools import starmap
from typing import Any

from tensoryard.errors import Error, MismatchError, SchemaError
from tensoryard.fields import Field, Schema, schema_from_json
from tensoryard.format import Manifest, PartEntry, new_writer_id, read_manifest
from tensoryard.packing._journal import Journal, Note, PackDestination
from tensoryard.packing._options import PackOptions
from tensoryard.packing._plan import new_plan, request_of, written_schema
from tensoryard.packing._progress import Progress, progress_for
from tensoryard.packing._resume import find_pack, marked, packs_of
from tensoryard.packing._task import Packed, PackPiece, numbered_piece
from tensoryard.packing.engines import WorkerLost, engine_named, map_on_threads
from tensoryard.packing.sources import LeftOut, Source
from tensoryard.runtime import warn_caller
from tensoryard.storage import Location, Storage, open_storage
from tensoryard.table import Destination, Reader, Stored, Table, checked_metadata, table_of

_MAY_PASS = (OSError, MemoryError, WorkerLost)  # Failures that are not the input's fault.


def pack(
    source: Any,
    path: Location | None,
    schema: Mapping[str, Field] | None = None,
    workers: int | None = None,
    mode: str = "create",
    on_error: str = "raise",
    engine: str = "local",
    *,
    fields: Iterable[str] | None = None,
    classes: Iterable[str] | Table | None = None,
    map: Callable[[Any], Any] | None = None,
    metadata: Mapping[str, Any] | None = None,
    progress: bool | Progress | None = None,
) -> Table:
    """Pack a dataset into a table at `path` (a folder, an s3:// URL, or None for RAM), in one commit.

    Image files are kept byte for byte. The table is the same for any `engine` and number of `workers`. A
    result that is in doubt, and data that was not used, bring a warning that names the option to use.

        train = ty.pack("pets/train", "train.ty")
        val = ty.pack("pets/val", "val.ty", classes=train)
        text = ty.pack("web-*.jsonl.gz", "web.ty", map=lambda r: {"tokens": tokenizer.encode(r["text"])})

    Args:
        source: A file, folder or glob; one of `ty.sources`; a table; a map-style dataset; or an iterable.
        schema: The fields and their types, inferred if left out. Beside `fields` it may give only some.
        workers: Processes, one for each core by default, and none for 0. On Ray, tasks at once.
        mode: "create", "append", "overwrite", or "resume" to continue a pack that was interrupted.
        on_error: "skip" leaves bad inputs out, warns, and lists them in `metadata["skipped"]`.
        engine: "local", or "ray" for the Ray cluster.
        fields: The source's columns to use, in this order.
        classes: The names that number the labels, or a table whose classes to use. Another is a bad input.
        map: Runs on the workers, after `fields`. It takes a record, with images as their files' bytes, and
            returns a record, or None to drop it. `schema` then describes what it returns.
        metadata: JSON values to store with the table.
        progress: True draws a bar on standard error. A function gets the inputs done and their total.
    """
    with progress_for(progress) as report:
        options = PackOptions(schema, workers, mode, on_error, engine, report, fields, classes, map, metadata)
        return pack_with(source, path, options)


def pack_with(given: Any, path: Location | None, options: PackOptions) -> Table:
    storage, resumes = open_storage(path), options.mode == "resume"
    if not resumes:
        destination = PackDestination(storage, options.mode)  # It refuses before a long listing.
    source = options.open(given)
    metadata = {**checked_metadata(source.metadata()), **(options.metadata or {})}
    request, origin = request_of(given, source, options)
    may_fork = options.workers != 0 and options.engine == "local" and source.is_fork_safe

    found = find_pack(storage, source, request, origin, may_fork) if resumes else None
    if isinstance(found, Manifest):
        return table_of(storage, found)
    if resumes:
        destination = PackDestination(storage, found.plan["mode"] if found else "create")
    _check_classes(destination, metadata)
    if found:
        journal, plan = found.journal, found.plan
    else:
        journal, plan = Journal(storage, new_writer_id()), new_plan(destination, source, options, may_fork)
        plan.update(request=request, origin=origin, earlier=list(packs_of(request, destination.head)))
    destination.check_schema(schema_from_json(plan["schema"]), plan.get("ids", False))
    destination.journal = journal
    source.all_fields = plan["inferred"] and options.fields is None
    source.left_out.warn()

    skip, resumed = options.on_error == "skip", bool(found and found.pieces)
    work = PackPiece(source, written_schema(plan), journal.writer, skip, resumed)
    try:
        if not found:
            journal.write_plan(plan)
        with closing(_run(work, storage, options)) as results:
            parts, bad_inputs = _collect(results, journal, source, options)
        _list_skipped(metadata, bad_inputs, destination, skip)
        _commit(destination, plan, parts, metadata)
        head = destination.head
    except BaseException as error:
        if (finished := _after_failure(error, journal, destination.in_doubt, source.can_resume)) is None:
            raise
        head = finished
    with suppress(OSError):  # The table is whole; `clean` gets the rest.
        journal.tidy()
    return table_of(storage, head)


def _run(work: PackPiece, storage: Storage, options: PackOptions) -> Generator[Packed, None, None]:
    pieces = starmap(numbered_piece, enumerate(work.source.pieces(work.schema)))
    engine, workers = engine_named(options.engine), options.workers
    if work.source.needs_this_process(work.schema):
        if engine.is_cluster:
            warn_caller("this source can only be packed in this process, so Ray is not used")
        engine, workers = engine_named("local"), 0
    shared = None if storage.in_ram else storage
    if not engine.is_cluster and workers != 0 and work.source.reads_columns(work.schema):
        return map_on_threads(work, pieces, workers, shared)
    starts_afresh = workers != 0 and not engine.is_cluster and not work.source.is_fork_safe
    if options.map and starts_afresh and find_spec("cloudpickle") is None:
        raise ImportError("map needs cloudpickle for a source on S3: pip install cloudpickle, or workers=0")
    task = work.on_cluster if engine.is_cluster else work
    return engine.map(task, pieces, workers, shared, work.source.is_fork_safe)


def _collect(
    results: Generator[Packed, None, None], journal: Journal, source: Source, options: PackOptions
) -> tuple[list[PartEntry], list[str]]:
    storage, parts, skipped, done = journal.storage, [], [], 0
    left_out, doubted = LeftOut(), set[str]()
    options.progress(done, source.inputs)
    for packed in results:
        if packed.storage is not None:
            for name in packed.storage.names():
                storage.copy(name, packed.storage, name)
        parts += packed.parts
        skipped += packed.skipped
        done += packed.dropped + len(packed.skipped) + sum(part["records"] for part in packed.parts)
        options.progress(done, source.inputs)
        left_out.update(packed.left_out)
        for name, text in packed.doubts.items():
            if name not in doubted:
                doubted.add(name)
                warn_caller(text)
    left_out.warn()
    if skipped and not parts:
        raise SchemaError(f"all {len(skipped)} inputs are bad; the first is {skipped[0]}")
    if done and not parts:
        warn_caller(f"map returned None for all {done:,} inputs, so there are no records")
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


def _metadata_before(destination: Destination) -> dict[str, Any]:
    return destination.head.content["metadata"] if destination.appends else {}


def _list_skipped(metadata: Note, bad_inputs: list[str], destination: Destination, skips: bool) -> None:
    skipped = metadata.get("skipped", []) + bad_inputs
    if skipped or skips:
        metadata["skipped"] = _metadata_before(destination).get("skipped", []) + skipped
    if skipped:
        some = "1 input was" if len(skipped) == 1 else f"{len(skipped)} inputs were"
        warn_caller(f"{some} left out (see metadata['skipped']), first {skipped[0]}")


def _commit(destination: Destination, plan: Note, parts: list[PartEntry], metadata: Note) -> None:
    schema = schema_from_json(plan["schema"])
    if plan["inferred"]:
        schema = _with_image_sizes(schema, destination.storage, parts)
    extra = {"ids": True} if plan.get("ids") else {}
    destination.commit(schema, marked(parts, plan), metadata, **extra)


def _check_classes(destination: Destination, new: dict[str, Any]) -> None:
    before, storage = _metadata_before(destination), destination.storage
    if "classes" in before and "classes" in new and before["classes"] != new["classes"]:
        differing = sorted(set(before["classes"]) ^ set(new["classes"]))
        raise MismatchError(
            f"cannot append to {storage.where()}: the classes differ (in {differing[:5] or 'their order'}), "
            "so labels would be mixed up; pass the table as classes=, or pack all the inputs together"
        )


def _with_image_sizes(schema: Schema, storage: Storage, parts: list[PartEntry]) -> Schema:
    """Note the size of each image field whose images all have the same."""
    reader, sized = Reader(Stored(storage, schema, parts), schema), dict(schema)
    for name, field in schema.items():
        if field.is_picture and field.decoded_bytes is None and len(sizes := reader.image_sizes(name)) == 1:
            sized[name] = field.with_inferred_size(sizes.pop())
    return sized
