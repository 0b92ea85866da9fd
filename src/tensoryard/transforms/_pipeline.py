"""From stored columns to finished batches: each column's chain, then `map`, then the batch transforms."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from tensoryard.fields import LazyColumn, Schema, chosen_fields
from tensoryard.format import Output, dtype_of, host_array
from tensoryard.image import Canvas, Column, UnreadableSample, finish_together
from tensoryard.transforms._chain import Lap, Planned
from tensoryard.transforms._columns import ColumnTransforms, chains_of, leaders_first
from tensoryard.transforms._policies import flattened
from tensoryard.transforms._python import PerRecord, RecordMap, Step
from tensoryard.transforms._random import Draws
from tensoryard.transforms._transform import Batches, Context

Seconds = list[float] | np.ndarray | None  # One for each of a pipeline's `steps`, which is added to.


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
        chains = chains_of(schema, chosen_fields(schema, fields), transforms)
        self.names, self.chains = list(chains), leaders_first(chains)
        self.fields = {chain.source: chain.field for chain in chains.values()}
        readers = ([chain for chain in self.chains if chain.source == name] for name in self.fields)
        self.shared_decodes = [group for group in readers if len(group) > 1 and group[0].field.takes_files]
        sources = {chain.name: chain.field for chain in self.chains}
        self.map = None if record_map is None else PerRecord(record_map, sources)
        given = () if batch_transforms is None else batch_transforms
        self.batch_steps = flattened(given, "batch_transforms", for_batches=True)
        self.seed_globals = seed_globals

        column_steps = [step for chain in self.chains for step in chain.steps]
        self.batchwise = self.map is not None or any(chain.batchwise for chain in self.chains)
        self._is_native = self.map is None and all(step.native for step in column_steps + self.batch_steps)
        # Rendering pushes Python out of the CPU's caches, so light columns are far cheaper made beforehand.
        self._decodes_ahead = self.map is None and any(field.takes_files for field in self.fields.values())
        self.steps: list[StepInfo] = []
        for chain in chains.values():
            chain.timer = len(self.steps)
            self.steps.append(StepInfo(chain.name, "decode", True))
            for step, is_native in zip(chain.steps, chain.is_native):
                self.steps.append(StepInfo(chain.name, step.name, is_native))
        self.map_timer = len(self.steps)
        self.steps += [StepInfo(None, "map", False)] if self.map else []
        self.steps += [StepInfo(None, step.name, step.native) for step in self.batch_steps]

    def sample_bytes(self, stored_bytes: int) -> int | None:
        """About what a finished sample takes, or None if batches must be made one at a time."""
        sizes = [chain.sample_bytes for chain in self.chains]
        if None in sizes or not self._is_native:  # The user's code may be slow, or return anything.
            return None
        return stored_bytes + sum(filter(None, sizes))

    def plan(
        self,
        sources: Mapping[str, LazyColumn],
        ids: np.ndarray,
        draws: Draws,
        batch_size: int,
        output: Output,
        seconds: Seconds = None,
    ) -> Plan:
        """Make the draws of any number of batches in one pass, without touching a pixel."""
        lap, context = _stopwatch(seconds), Context(ids, draws, Output())
        planned, ready = {}, {}
        for chain in self.chains:
            source = sources[chain.source]
            if self._decodes_ahead and chain.is_light(source):
                ready[chain.name] = _split(source.decode(output), batch_size)
                lap(chain.timer)
            else:
                planned[chain.name] = chain.plan(source, ids, draws, context, lap)
        return Plan(self, planned, ready, ids, draws, batch_size, output)

    def finish(
        self, batch: Mapping[str, Any], ids: np.ndarray, draws: Draws, output: Output, seconds: Seconds = None
    ) -> Mapping[str, Any]:
        """Run the batch transforms on one batch."""
        lap, first_timer = _stopwatch(seconds), len(self.steps) - len(self.batch_steps)
        for position, step in enumerate(self.batch_steps):
            own_draws = draws.of("batch_transforms", position)
            batch = step.apply(batch, Context(ids, own_draws, output, self.seed_globals))
            lap(first_timer + position)
        return batch


@dataclass(frozen=True)
class Plan:
    """Samples whose draws are made. Any thread may turn any of them into batches."""

    pipeline: Pipeline
    planned: dict[str, Planned]
    ready: dict[str, list[Column]]  # Columns that are finished already, batch by batch.
    ids: np.ndarray
    draws: Draws
    batch_size: int
    output: Output

    def batches(self, rows: slice, seconds: Seconds = None) -> list[dict[str, Column]]:
        """The whole batches in `rows`, before the batch transforms. The plan's last may be short."""
        (start, stop, _), batch_size = rows.indices(len(self.ids)), self.batch_size
        cuts = [slice(first, min(first + batch_size, stop)) for first in range(start, stop, batch_size)]
        if len(cuts) == 1 or self.pipeline.batchwise:
            batches = [self._columns(cut, _stopwatch(seconds)) for cut in cuts]
        else:
            columns = self._columns(rows, _stopwatch(seconds), batch_size)
            batches = [dict(columns) for _ in cuts]
            for name in columns.keys() - self.ready.keys():
                for batch, piece in zip(batches, _split(columns[name], batch_size)):
                    batch[name] = piece
        for name, pieces in self.ready.items():
            for number, batch in enumerate(batches, start // batch_size):
                batch[name] = pieces[number]
        return batches

    def _columns(self, rows: slice, lap: Lap, batch_size: int | None = None) -> dict[str, Column]:
        """Those that are `ready` only have their place kept."""
        pipeline, output, ids, draws = self.pipeline, self.output, self.ids[rows], self.draws[rows]
        context = Context(ids, draws, output, pipeline.seed_globals, batch_size)
        planned = {
            name: Planned(each.value[rows], each.steps_taken, {}) for name, each in self.planned.items()
        }
        for each in self.planned.values():
            context.reports.update({name: column[rows].clone() for name, column in each.reports.items()})  # type: ignore[union-attr]

        columns: dict[str, Any] = dict.fromkeys(pipeline.names)
        try:
            for group in pipeline.shared_decodes:
                chain, names = group[0], [each.name for each in group]
                canvases = [cast(Canvas, planned[name].value) for name in names]
                columns.update(zip(names, finish_together(canvases, output.allocate)))
                lap(chain.timer)  # One pass makes them all, so the first pays for it.
            for chain in pipeline.chains:
                if chain.name in self.ready:
                    continue
                columns[chain.name] = chain.finish(
                    planned[chain.name], columns[chain.name], ids, draws, context, lap
                )
        except UnreadableSample as error:
            raise error.of_record(chain.source, ids) from None
        columns.update(context.reports)
        if pipeline.map is not None:
            columns = pipeline.map.apply(
                columns, Context(ids, draws.of("map"), output, pipeline.seed_globals)
            )
            lap(pipeline.map_timer)
        return columns


def _stopwatch(seconds: Seconds) -> Lap:
    last = time.perf_counter()

    def lap(step: int) -> None:
        nonlocal last
        if seconds is not None:
            now = time.perf_counter()
            seconds[step] += now - last
            last = now

    return lap


def _split(column: Column, batch_size: int) -> list[Column]:
    if isinstance(column, Batches):
        return column
    cuts = [slice(start, start + batch_size) for start in range(0, len(column), batch_size)]
    if isinstance(column, list):
        return [column[cut] for cut in cuts]
    # Through NumPy, so that each batch has its own storage and version counter, as if made alone.
    array, as_tensor = host_array(column), dtype_of(column.dtype).tensor
    return [as_tensor(array[cut]) for cut in cuts]
