"""From stored columns to finished batches: each column's chain, then `map`, then the batch transforms."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from tensoryard.fields import LazyColumn, Schema, chosen_fields
from tensoryard.format import Output, dtype_of, host_array
from tensoryard.image import Canvas, Column, Stacker, UnreadableSample, finish_together
from tensoryard.transforms._chain import Chain, Leader, Sources, naming_records
from tensoryard.transforms._columns import Columns, ColumnTransforms
from tensoryard.transforms._draft import Batches, Draft
from tensoryard.transforms._following import tie_together
from tensoryard.transforms._policies import batch_steps
from tensoryard.transforms._python import PerRecord, RecordMap, Step
from tensoryard.transforms._random import Draws
from tensoryard.transforms._record_checks import Read, refuse_by_records
from tensoryard.transforms._refusals import refuse_misfits
from tensoryard.transforms._stopwatch import Place, Seconds, Stopwatch
from tensoryard.transforms._transform import Context


class StepInfo(NamedTuple):
    column: str | None  # None for `map` and the batch transforms.
    name: str
    native: bool


class Pipeline:
    """A loader's checked transforms. It holds no state, so any thread may use it.

    With `seed_globals`, Python steps find the global generators seeded for their sample.
    """

    def __init__(
        self,
        schema: Schema,
        fields: Iterable[str] | None,
        transforms: ColumnTransforms | None,
        record_map: RecordMap | None = None,
        batch_transforms: Sequence[Step] | Step | None = (),
        seed_globals: bool = False,
    ) -> None:
        if record_map is not None and not callable(record_map):
            raise TypeError(f"map must be a function of (record, rng); got {record_map!r}")
        self._columns = columns = Columns(schema, chosen_fields(schema, fields), transforms)
        self.names, self.chains = list(columns.chains), tie_together(columns)
        self.batch_steps = batch_steps(
            () if batch_transforms is None else batch_transforms, "batch_transforms"
        )
        self.batch_steps[:0] = columns.handovers()
        self.grouping = columns.grouping()
        refuse_misfits(columns, self.batch_steps)
        self.fields = {name: schema[name] for name in columns.made_of}
        planned = ([c for c in group if c.planned_steps is not None] for group in columns.made_of.values())
        self.shared_decodes = [group for group in planned if len(group) > 1]
        sources = {chain.name: chain.stored for chain in self.chains}
        self.map = None if record_map is None else PerRecord(record_map, sources)
        self.seed_globals = seed_globals
        shared = {chain for group in self.shared_decodes for chain in group}
        # A stacker decodes for one column alone, and its batches come too late for a map.
        self._stackable = [chain for chain in self.chains if chain not in shared and self.map is None]

        all_steps = [*(step for chain in self.chains for step in chain.steps), *self.batch_steps]
        self.runs_python = self.map is not None or any(step.runs_python for step in all_steps)
        self.decodes_files = any(chain.decodes_files for chain in self.chains)
        self.batchwise = self.map is not None or any(chain.batchwise for chain in self.chains)
        self.partners = max((chain.tiles for chain in self.chains), default=1) - 1
        steps = self._described_steps()
        self.steps, self._numbers = list(steps.values()), {place: at for at, place in enumerate(steps)}

    def _described_steps(self) -> dict[Place, StepInfo]:
        steps: dict[Place, StepInfo] = {}
        for name, chain in self._columns.chains.items():
            steps[name, None] = StepInfo(name, "decode", True)
            for at, step in enumerate(chain.steps):
                steps[name, at] = StepInfo(name, step.name, chain.is_native[at])
        if self.map is not None:
            steps[None, None] = StepInfo(None, "map", False)
        for at, batch_step in enumerate(self.batch_steps):
            steps[None, at] = StepInfo(None, batch_step.name, not batch_step.runs_python)
        return steps

    def check_records(self, read: Read) -> None:
        """Refuse what only the data shows. `read` gives fields of a few records, and is seldom called."""
        refuse_by_records(self._columns, self.batch_steps, read)

    def stopwatch(self, seconds: Seconds) -> Stopwatch:
        return Stopwatch(seconds, self._numbers)

    def sample_bytes(self, stored_bytes: int) -> int | None:
        """About what a finished sample takes, or None if batches must be made one at a time."""
        sizes = [chain.sample_bytes for chain in self.chains]
        if None in sizes or self.runs_python:  # The user's code may be slow, or return anything.
            return None
        return stored_bytes * (1 + self.partners) + sum(filter(None, sizes))

    def plan(
        self,
        sources: Mapping[str, LazyColumn],
        ids: np.ndarray,
        draws: Draws,
        batch_size: int,
        output: Output,
        seconds: Seconds = None,
    ) -> Plan:
        """Make the draws of any number of batches in one pass, without touching a pixel.

        `sources` have a row for each sample, followed by those of its `partners`.
        """
        watch, stored = self.stopwatch(seconds), Sources(sources, 1 + self.partners)
        context = Context(ids, draws, output, self.seed_globals)
        drafts: dict[str, Draft] = {}
        ready = {}
        for chain in self.chains:
            # Rendering pushes Python out of the CPU's caches, so light columns are cheaper made first.
            if self.decodes_files and self.map is None and chain.is_light(stored):
                ready[chain.name] = _split(stored.read(chain.source).decode(output), batch_size)
                watch.lap(chain.name, None)
            elif chain.planned_steps is not None:
                drafts[chain.name] = chain.plan(stored, context, drafts, watch)
        stackers = {
            chain: stacker
            for chain in self._stackable
            if chain.name in drafts and (stacker := chain.stacker(drafts[chain.name]))
        }
        others = [chain for chain in self.chains if chain.name not in ready and chain not in stackers]
        return Plan(self, stored, drafts, ready, stackers, others, context, batch_size)

    def finish(
        self, batch: Mapping[str, Any], ids: np.ndarray, draws: Draws, output: Output, seconds: Seconds = None
    ) -> Mapping[str, Any]:
        """Run the batch transforms on one batch."""
        watch, context = self.stopwatch(seconds), Context(ids, draws, output, self.seed_globals)
        for position, step in enumerate(self.batch_steps):
            batch = step.apply(batch, context.of("batch_transforms", position))
            watch.lap(None, position)
        return batch


@dataclass(frozen=True)
class Plan:
    """Samples whose draws are made. Any thread may turn any of them into batches."""

    pipeline: Pipeline
    sources: Sources
    drafts: dict[str, Draft]
    ready: dict[str, list[Column]]  # Columns that are finished already, batch by batch.
    stackers: dict[Chain, Stacker]  # Of the columns that lack only their pixels.
    others: list[Chain]  # Of the columns that `Chain.finish` makes.
    context: Context
    batch_size: int

    @property
    def output(self) -> Output:
        return self.context.output

    def batches(self, rows: slice, seconds: Seconds = None) -> list[dict[str, Column]]:
        """The whole batches in `rows`, before the batch transforms. The plan's last may be short."""
        (start, stop, _), batch_size = rows.indices(len(self.context.ids)), self.batch_size
        watch = self.pipeline.stopwatch(seconds)
        if self.others or self.pipeline.map:
            batches = self._other_columns(start, stop, watch)
        else:
            batches = [dict.fromkeys(self.pipeline.names) for _ in range(start, stop, batch_size)]
        for name, pieces in self.ready.items():
            for number, batch in enumerate(batches, start // batch_size):
                batch[name] = pieces[number]
        for chain, stacker in self.stackers.items():
            try:
                stacks = stacker.batches(start, stop, batch_size, self.context.output.allocate)
            except UnreadableSample as error:
                raise error.of_record(chain.source, self.context.ids[start:stop]) from None
            for batch, stack in zip(batches, stacks):
                batch[chain.name] = stack
            watch.lap(chain.name, None)
        return batches

    def _other_columns(self, start: int, stop: int, watch: Stopwatch) -> list[dict[str, Any]]:
        size = self.batch_size
        cuts = [slice(first, min(first + size, stop)) for first in range(start, stop, size)]
        if len(cuts) == 1 or self.pipeline.batchwise:
            return [self._columns(cut, watch) for cut in cuts]
        columns = self._columns(slice(start, stop), watch, size)
        batches = [dict(columns) for _ in cuts]
        for name, column in columns.items():
            for batch, piece in zip(batches, () if column is None else _split(column, size)):
                batch[name] = piece
        return batches

    def _columns(self, rows: slice, watch: Stopwatch, batch_size: int | None = None) -> dict[str, Column]:
        """The columns of these rows, in order. Only the `others` are made; the rest are None."""
        pipeline, sources = self.pipeline, self.sources._replace(samples=rows)
        context = self.context.at(rows)._replace(batch_size=batch_size)
        drafts = {
            c.name: self.drafts[c.name].part(rows, c.count or 1) for c in self.others if c.name in self.drafts
        }
        columns: dict[str, Any] = dict.fromkeys(pipeline.names)
        leaders: dict[str, Leader] = {}
        for group in pipeline.shared_decodes:
            self._decode_together(group, drafts, context)
            watch.lap(group[0].name, None)  # One pass makes them all, so the first pays for it.
        for chain in self.others:
            columns.update(chain.finish(drafts.get(chain.name), sources, context, leaders, watch))
        if pipeline.map is not None:
            columns = pipeline.map.apply(columns, context.of("map"))
            watch.lap(None, None)
        return columns

    def _decode_together(self, group: list[Chain], drafts: dict[str, Draft], context: Context) -> None:
        canvases = [cast(Canvas, drafts[chain.name].values) for chain in group]
        with naming_records(group[0].source, context.ids):
            for chain, pixels in zip(group, finish_together(canvases, context.output.allocate)):
                drafts[chain.name].values = pixels


def _split(column: Column, batch_size: int) -> list[Column]:
    if isinstance(column, Batches):
        return column
    cuts = [slice(start, start + batch_size) for start in range(0, len(column), batch_size)]
    if isinstance(column, list):
        return [column[cut] for cut in cuts]
    # Through NumPy, so that each batch has its own storage and version counter, as if made alone.
    array, as_tensor = host_array(column), dtype_of(column.dtype).tensor
    return [as_tensor(array[cut]) for cut in cuts]
