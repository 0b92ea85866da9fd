"""Packing: workers write the parts of a source's pieces, and one commit makes them a table."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing, suppress
from importlib.util import find_spec
from itertools import starmap
from typing import Any, NamedTuple

import torch

from tensoryard.errors import Error, MismatchError, SchemaError
from tensoryard.fields import Field
from tensoryard.format import Manifest, PartEntry, new_writer_id, read_manifest
from tensoryard.packing._journal import Journal, PackDestination
from tensoryard.packing._no_copy import root_of
from tensoryard.packing._options import PackOptions
from tensoryard.packing._plan import Plan, Request, request_of
from tensoryard.packing._progress import Progress, progress_for
from tensoryard.packing._resume import find_pack, marked, packs_of, was_done_since
from tensoryard.packing._task import Packed, PackPiece, task_for
from tensoryard.packing.engines import WorkerLost, call_in_worker, engine_named, map_on_threads
from tensoryard.packing.sources import LeftOut, Reading, Source
from tensoryard.runtime import warn_caller
from tensoryard.storage import Location, Storage, open_storage
from tensoryard.table import (
    Destination,
    Stored,
    Table,
    checked_metadata,
    stored_schema,
    table_of,
    with_inferred_sizes,
)

_MAY_PASS = (OSError, MemoryError, WorkerLost)  # Failures that are not the input's fault.
_WILL_RECUR = (FileNotFoundError, FileExistsError)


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
    classes: Iterable[str] | Table | str | None = None,
    map: Callable[[Any], Any] | None = None,
    metadata: Mapping[str, Any] | None = None,
    progress: bool | Progress | None = None,
    pixels: str | None = None,
    encoding: str | None = None,
    version: str | int | None = None,
    copy: bool = True,
) -> Table:
    """Pack a dataset into a table at `path` (a folder, an s3:// URL, or None for RAM), in one commit.

    Image files are kept byte for byte. The table is the same for any `engine` and number of `workers`. A
    source that can be understood in two ways is refused, and the error names the option that says which.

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
        classes: The names that number the labels, or a table whose classes to use; another is a bad input.
            "sorted" numbers the names that the source has in order, and "numeric" takes them as numbers.
        map: Runs on the workers, after `fields`. It takes a row of plain Python values, with images as their
            files' bytes, and returns a record, or None to drop it. `schema` then describes what it returns.
        metadata: JSON values to store with the table.
        progress: True draws a bar on standard error. A function gets the inputs done and their total.
        pixels: "native" or "rgb8", for every image field; see `Image`.
        encoding: Of the source's text files, if it is not UTF-8.
        version: Needed to resume with `map`, a dataset object or an iterable. Change it whenever they change.
        copy: False writes only an index, and leaves images, sounds and other files where they lie.
    """
    field_options = {} if pixels is None else {"pixels": pixels}
    with progress_for(progress) as report:
        options = PackOptions(
            schema=schema,
            workers=workers,
            mode=mode,
            on_error=on_error,
            engine=engine,
            progress=report,
            fields=fields,
            classes=classes,
            map=map,
            metadata=metadata,
            encoding=encoding,
            version=version,
            copy=copy,
            field_options=field_options,
        )
        return pack_with(source, path, options)


def pack_with(given: Any, path: Location | None, options: PackOptions) -> Table:
    storage = open_storage(path)
    # A mode that the destination refuses does so before a long listing.
    destination = None if options.mode == "resume" else PackDestination(storage, options.mode)
    source = options.open(given)
    request = request_of(given, source, options)
    if destination is None:
        return table_of(storage, _resume(storage, source, request, options))
    return table_of(storage, _Pack.begin(destination, source, request, options).finish())


def _resume(storage: Storage, source: Source, request: Request, options: PackOptions) -> Manifest:
    if source.about.user_code and options.version is None:
        raise ValueError(
            f"the mode 'resume' cannot tell whether {source.about.user_code} has changed; pass version='1', "
            "and change that whenever you change the code or its data"
        )
    found = find_pack(storage, request)
    if isinstance(found, Manifest):
        return found
    try:
        if found is None:
            return _Pack.begin(PackDestination(storage, "create"), source, request, options).finish()
        destination = PackDestination(storage, found.plan.mode)
        _check_classes(destination, _metadata_of(source, options))
        return _Pack(destination, source, options, found.plan, found.journal).finish(bool(found.pieces))
    except FileExistsError:  # Another process, such as another rank, may have made the same pack meanwhile.
        head = read_manifest(storage)
        if was_done_since(request, found.plan.earlier if found else [], head):
            return head
        raise


class _Pack(NamedTuple):
    """A pack whose plan is made."""

    destination: PackDestination
    source: Source
    options: PackOptions
    plan: Plan
    journal: Journal

    @classmethod
    def begin(
        cls, destination: PackDestination, source: Source, request: Request, options: PackOptions
    ) -> _Pack:
        _check_classes(destination, _metadata_of(source, options))
        plan = _new_plan(destination, source, request, options)
        destination.check_schema(plan.schema, plan.keeps_ids)
        journal = Journal(destination.storage, new_writer_id())
        journal.write_plan(plan)
        return cls(destination, source, options, plan, journal)

    def finish(self, has_finished_pieces: bool = False) -> Manifest:
        """Pack the pieces that are left, and commit."""
        self.destination.journal, plan, options = self.journal, self.plan, self.options
        reading = Reading(plan.written_schema, plan.is_inferred and options.fields is None, seed=plan.seed)
        skips = options.on_error == "skip"
        root = None if options.copy else root_of(self.source)
        work = PackPiece(self.source, reading, self.journal.writer, skips, has_finished_pieces, root)
        try:
            LeftOut([*self.source.about.unused, *plan.unused]).warn()
            with closing(_run(work, self.journal.storage, options)) as results:
                parts, bad_inputs = self._collect(results)
            self._check_all_are_there(parts)
            self._commit(parts, bad_inputs)
            head = self.destination.head
        except BaseException as error:
            if (committed := self._after_failure(error)) is None:
                raise
            head = committed
        with suppress(OSError):  # The table is whole; `clean` gets the rest.
            self.journal.tidy()
        return head

    def _collect(self, results: Iterable[Packed]) -> tuple[list[PartEntry], list[str]]:
        parts, skipped, done, left_out = [], [], 0, LeftOut()
        self.options.progress(done, self.source.about.inputs)
        for packed in results:
            if packed.storage is not None:
                for name in packed.storage.names():
                    self.journal.storage.copy(name, packed.storage, name)
            parts += packed.parts
            skipped += packed.skipped
            done += packed.dropped + len(packed.skipped) + sum(part["records"] for part in packed.parts)
            self.options.progress(done, self.source.about.inputs)
            left_out.update(packed.left_out.entries())
        left_out.warn()
        if skipped and not parts:
            raise SchemaError(f"all {len(skipped)} inputs are bad; the first is {skipped[0]}")
        if done and not parts:
            raise SchemaError(
                f"map returned None for all {done:,} inputs; it must return the records to keep"
            )
        if not parts and self.plan.mode == "overwrite" and self.destination.head.parts:
            raise SchemaError(
                "the source has no records, and would replace a table that has some; to empty that, use "
                "ty.TableWriter with the mode 'overwrite'"
            )
        return parts, skipped

    def _check_all_are_there(self, parts: list[PartEntry]) -> None:
        storage = self.journal.storage
        self.journal.check_open()
        for name in sorted({part["name"] for part in parts} - set(storage.names(self.journal.writer))):
            try:
                storage.size(name)  # A listing may lag.
            except FileNotFoundError:
                raise WorkerLost(
                    f"a worker wrote {storage.where(name)}, but it is not there; all workers must share the "
                    "destination with this process, and nothing may delete from it"
                ) from None

    def _commit(self, parts: list[PartEntry], bad_inputs: list[str]) -> None:
        metadata, schema = _metadata_of(self.source, self.options), self.plan.schema
        skipped = metadata.get("skipped", []) + bad_inputs
        if skipped or self.options.on_error == "skip":
            metadata["skipped"] = _metadata_before(self.destination).get("skipped", []) + skipped
        if skipped:
            some = "1 input was" if len(skipped) == 1 else f"{len(skipped)} inputs were"
            warn_caller(f"{some} left out (see metadata['skipped']), first {skipped[0]}")
        if self.plan.is_inferred:
            schema = with_inferred_sizes(Table(Stored(self.journal.storage, schema, parts), schema, {}))
        extra = {"ids": True} if self.plan.keeps_ids else {}
        self.destination.commit(schema, marked(parts, self.plan), metadata, **extra)

    def _after_failure(self, error: BaseException) -> Manifest | None:
        """The table, if the pack is committed after all. Otherwise keep or delete its finished pieces."""
        journal, about = self.journal, self.source.about
        with suppress(OSError, Error):
            if isinstance(error, Exception):
                head = read_manifest(journal.storage)
                if journal.is_committed(head):
                    return head
                # After bad input the source or the options will change, and no piece could be used again.
                passing = isinstance(error, _MAY_PASS) and not isinstance(error, _WILL_RECUR)
                if not self.destination.in_doubt and not (passing and journal.finished_pieces()):
                    journal.discard()
            if not journal.storage.in_ram and journal.is_open():
                hint = "finished pieces are kept: continue with the mode 'resume', or run `tensoryard clean`"
                if not about.can_resume or (about.user_code and self.options.version is None):
                    hint = f"unfinished files are left in {journal.storage.where()}; run `tensoryard clean`"
                error.__notes__ = [*getattr(error, "__notes__", ()), hint]  # type: ignore[attr-defined]
        return None


def _new_plan(destination: Destination, source: Source, request: Request, options: PackOptions) -> Plan:
    about, unused = source.about, LeftOut()
    is_inferred = not options.has_whole_schema and not destination.appends
    if destination.appends and not options.has_whole_schema:
        schema = options.final_schema(stored_schema(destination.storage, destination.head), appends=True)
        with suppress(Error):  # The table's schema may fit where inference fails.
            for name in () if about.user_code else options.inferred_schema(source):
                if name not in schema:
                    unused.add(f"column {name!r}", "the table that is appended to lacks it")
    else:
        # The user's code runs in a child, so that later workers do not share what it opens lazily.
        may_fork = options.workers != 0 and options.engine == "local" and about.may_fork
        forks = may_fork and is_inferred and bool(about.user_code) and not about.is_one_shot
        schema = call_in_worker(lambda _: options.new_schema(source), forks)
    keeps_ids = about.has_ids and (not destination.appends or destination.head.content.get("ids", False))
    if about.has_ids and not keeps_ids:
        unused.add("sample id(s)", "the table that is appended to has none", about.inputs or 1)
    earlier = packs_of(request, destination.head)
    seed = torch.initial_seed()
    return Plan(request, destination.mode, schema, is_inferred, keeps_ids, seed, earlier, unused.entries())


def _run(work: PackPiece, storage: Storage, options: PackOptions) -> Generator[Packed, None, None]:
    source, schema = work.source, work.reading.schema
    tasks = starmap(task_for, enumerate(source.pieces(schema)))
    engine, workers, needs = engine_named(options.engine), options.workers, source.workers(schema)
    if needs == "caller":
        if engine.is_cluster:
            warn_caller("this source can only be packed in this process, so Ray is not used")
        engine, workers = engine_named("local"), 0
    shared = None if storage.in_ram else storage
    has_local_workers = workers != 0 and not engine.is_cluster
    if has_local_workers and needs == "threads":
        return map_on_threads(work, tasks, workers, shared)
    if options.map and has_local_workers and not source.about.may_fork and find_spec("cloudpickle") is None:
        raise ImportError("map needs cloudpickle for a source on S3: pip install cloudpickle, or workers=0")
    run = work.on_cluster if engine.is_cluster else work
    return engine.map(run, tasks, workers, shared, source.about.may_fork)


def _metadata_of(source: Source, options: PackOptions) -> dict[str, Any]:
    return {**checked_metadata(source.about.metadata), **(options.metadata or {})}


def _metadata_before(destination: Destination) -> dict[str, Any]:
    return destination.head.content["metadata"] if destination.appends else {}


def _check_classes(destination: Destination, new: dict[str, Any]) -> None:
    before, storage = _metadata_before(destination), destination.storage
    if "classes" in before and "classes" in new and before["classes"] != new["classes"]:
        differing = sorted(set(before["classes"]) ^ set(new["classes"]))
        raise MismatchError(
            f"cannot append to {storage.where()}: the classes differ (in {differing[:5] or 'their order'}), "
            "so labels would be mixed up; pass the table as classes=, or pack all the inputs together"
        )
