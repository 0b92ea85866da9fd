"""From stored columns to finished batches: each column's chain, then `map`, then the batch transforms."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensoryard.fields import LazyColumn, Schema, chosen_fields
from tensoryard.format import Output, dtype_of, host_array
from tensoryard.image import Column, UnreadableSample
from tensoryard.transforms._chain import Chain, Lap, Planned, Views
from tensoryard.transforms._python import PerBatch, PerRecord, RecordMap, Step, as_transform
from tensoryard.transforms._random import Draws
from tensoryard.transforms._transform import Context

ColumnTransforms = Mapping[str, Sequence[Step] | Step | Views]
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
        self.chains = _chains(schema, chosen_fields(schema, fields), transforms)
        self.fields = {chain.source: chain.field for chain in self.chains}
        sources = {chain.name: chain.field for chain in self.chains}
        self.map = None if record_map is None else PerRecord(record_map, sources)
        given = batch_transforms if isinstance(batch_transforms, Sequence | None) else [batch_transforms]
        self.batch_steps = [as_transform(step, "batch_transforms", PerBatch) for step in given or ()]
        self.seed_globals = seed_globals

        column_steps = [step for chain in self.chains for step in chain.steps]
        self.batchwise = self.map is not None or any(step.batchwise for step in column_steps)
        self._is_native = self.map is None and all(step.native for step in column_steps + self.batch_steps)
        self.steps: list[StepInfo] = []
        for chain in self.chains:
            chain.timer = len(self.steps)
            self.steps.append(StepInfo(chain.name, "decode", True))
            self.steps += [StepInfo(chain.name, step.name, step.native) for step in chain.steps]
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
        self, sources: Mapping[str, LazyColumn], ids: np.ndarray, draws: Draws, seconds: Seconds = None
    ) -> Plan:
        """Make the draws of any number of batches in one pass, without touching a pixel."""
        lap, planned = _stopwatch(seconds), {}
        for chain in self.chains:
            context = Context(ids, draws, Output(), column=chain.name, field=chain.field)
            planned[chain.name] = chain.plan(sources[chain.source], context, draws, lap)
        return Plan(self, planned, ids, draws)

    def finish(
        self, batch: Mapping[str, Any], ids: np.ndarray, draws: Draws, output: Output, seconds: Seconds = None
    ) -> Mapping[str, Any]:
        """Run the batch transforms on one batch."""
        lap, first_timer = _stopwatch(seconds), len(self.steps) - len(self.batch_steps)
        for position, step in enumerate(self.batch_steps):
            own_draws = draws.of("batch_transforms", position)
            batch = step.apply(batch, Context(ids, own_draws, output, seed_globals=self.seed_globals))
            lap(first_timer + position)
        return batch


@dataclass(frozen=True)
class Plan:
    """Samples whose draws are made. Any thread may turn any of them into batches."""

    pipeline: Pipeline
    planned: dict[str, Planned]
    ids: np.ndarray
    draws: Draws

    def batches(
        self, rows: slice, batch_size: int, output: Output, seconds: Seconds = None
    ) -> list[dict[str, Column]]:
        """These rows as batches, before the batch transforms. Only the last may be short."""
        start, stop, _ = rows.indices(len(self.ids))
        cuts = [slice(first, min(first + batch_size, stop)) for first in range(start, stop, batch_size)]
        if len(cuts) == 1 or self.pipeline.batchwise:
            return [self._columns(cut, output, _stopwatch(seconds)) for cut in cuts]
        batches: list[dict[str, Column]] = [{} for _ in cuts]
        for name, column in self._columns(rows, output, _stopwatch(seconds)).items():
            for batch, piece in zip(batches, _split(column, batch_size)):
                batch[name] = piece
        return batches

    def _columns(self, rows: slice, output: Output, lap: Lap) -> dict[str, Column]:
        pipeline, ids, draws = self.pipeline, self.ids[rows], self.draws[rows]
        columns: dict[str, Column] = {}
        reports: dict[str, Column] = {}
        for chain in pipeline.chains:
            value, steps_taken, reported = self.planned[chain.name]
            reports.update({name: column[rows].clone() for name, column in reported.items()})  # type: ignore[union-attr]
            context = Context(ids, draws, output, reports, chain.name, chain.field)
            context.seed_globals = pipeline.seed_globals
            try:
                columns[chain.name] = chain.finish(value[rows], steps_taken, context, draws, lap)
            except UnreadableSample as error:
                raise error.of_record(chain.source, ids) from None
        columns.update(reports)
        if pipeline.map is not None:
            context = Context(ids, draws.of("map"), output, seed_globals=pipeline.seed_globals)
            columns = pipeline.map.apply(columns, context)
            lap(pipeline.map_timer)
        return columns


def _chains(schema: Schema, loaded: Schema, transforms: ColumnTransforms | None) -> list[Chain]:
    """The loaded fields in their order, then the views."""
    if not isinstance(transforms, Mapping | None):
        raise TypeError("transforms must map field names to lists, like {'image': [ty.Resize(256)]}")
    given = {}
    for name, entry in (transforms or {}).items():
        if not isinstance(entry, Views) and name not in loaded:
            raise ValueError(f"transforms names {name!r}, but the loaded fields are {list(loaded)}")
        given[name] = entry if isinstance(entry, Views) else Views(name, entry)  # type: ignore[arg-type]
        if given[name].field not in schema:
            raise ValueError(
                f"the views {name!r} are of {given[name].field!r}; the fields are {list(schema)}"
            )
    viewed = {views.field for views in given.values()}
    plain = {name: Views(name, []) for name in loaded if name in given or name not in viewed}
    chains = [Chain(name, views, schema[views.field]) for name, views in (plain | given).items()]

    names = [chain.name for chain in chains]
    for name in (name for chain in chains for step in chain.steps for name in step.added_columns):
        if name in names:
            raise ValueError(f"a step adds {name!r}, which is the name of another column; choose a new one")
        names.append(name)
    return chains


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
    cuts = [slice(start, start + batch_size) for start in range(0, len(column), batch_size)]
    if isinstance(column, list):
        return [column[cut] for cut in cuts]
    # Through NumPy, so that each batch has its own storage and version counter, as if made alone.
    array, as_tensor = host_array(column), dtype_of(column.dtype).tensor
    return [as_tensor(array[cut]) for cut in cuts]
