"""One column of the batch: a name, the field that it is read from, and a chain of steps."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np

from tensoryard.fields import Field, FileField, Image, LazyColumn, ListOf, Rendered, required
from tensoryard.image import Canvas, Column, Stacker, UnreadableSample
from tensoryard.runtime import while_wanted
from tensoryard.transforms._boxes import stored_boxes
from tensoryard.transforms._buckets import GroupedRecording
from tensoryard.transforms._draft import Draft
from tensoryard.transforms._fields import sizes_of
from tensoryard.transforms._follow import GeometryFollower, GeometryOf, grid_of
from tensoryard.transforms._measures import Measure
from tensoryard.transforms._nesting import Nesting, grouped
from tensoryard.transforms._objects import RowsOf
from tensoryard.transforms._policies import leaves_of
from tensoryard.transforms._python import collated
from tensoryard.transforms._stopwatch import Stopwatch
from tensoryard.transforms._track import KeptRows, Lead
from tensoryard.transforms._transform import Collation, ColumnTransform, Context, Follower, Moves, Recording

_LIGHT_BYTES = 256
_NO_LEAD: Lead = KeptRows.without_boxes(0)  # Of a column that has no value, or no follower.


class Sources(NamedTuple):
    """The stored columns of some samples. A sample has `stride` rows: its own, then its partners'."""

    columns: Mapping[str, LazyColumn]
    stride: int = 1
    samples: slice | None = None  # Of those that the columns hold. They are cut only when they are read.

    def read(self, name: str, tiles: int = 1, views: int = 1) -> LazyColumn:
        """`tiles` rows for each view of each sample."""
        column = self.columns[name]
        if self.samples is not None:
            column = column[self.samples.start * self.stride : self.samples.stop * self.stride]
        if tiles == self.stride and views == 1:
            return column
        firsts = np.arange(0, len(column), self.stride).repeat(views)
        return column[(firsts[:, None] + np.arange(tiles)).ravel()]


class Leader(NamedTuple):
    """A finished column that others follow."""

    lead: Lead
    nesting: Nesting | None = None


class _Stage(NamedTuple):
    """Neighbouring steps whose pixels are computed together, after the last."""

    positions: list[int]
    is_native: bool


@dataclasses.dataclass(eq=False)
class Chain:
    """With `count` views, the steps see `count` rows for each sample, which are grouped at the end.

    Of an `Optional` or a `ListOf`, they see only the values. `tie_together` fills in the second group of
    attributes, after which a chain does not change.
    """

    name: str
    source: str
    stored: Field
    steps: list[ColumnTransform]
    count: int | None = None

    leaders: dict[str, Chain] = dataclasses.field(default_factory=dict)
    followers: list[Chain] = dataclasses.field(default_factory=list)
    measures: dict[str, Measure] = dataclasses.field(default_factory=dict)
    boxes: list[Chain] = dataclasses.field(default_factory=list)  # The columns that its steps read.

    @property
    def field(self) -> Field:
        """Of the values that the steps see. A list of labels is one value, whose rows go with the boxes."""
        whole = required(self.stored)
        return whole if self.steps and isinstance(self.steps[0], RowsOf) else whole.leaf

    @cached_property
    def is_nested(self) -> bool:
        """Whether a record may have no value or several, of its own or of a column that it follows."""
        return self.field is not self.stored or any(leader.is_nested for leader in self.leaders.values())

    @property
    def decodes_files(self) -> bool:
        return isinstance(self.field, FileField | Rendered)

    @property
    def is_followed(self) -> bool:
        return bool(self.followers or self.measures)

    @property
    def moves(self) -> Moves:
        return max((step.moves for step in self.steps), default=Moves.NEVER)

    @cached_property
    def is_native(self) -> list[bool]:
        return [step.is_native(self.field, self.steps[:at]) for at, step in enumerate(self.steps)]

    @cached_property
    def tiles(self) -> int:
        """How many stored records make one sample."""
        return max([1, *(step.tiles for step in self.steps), *(each.tiles for each in self.leaders.values())])

    @cached_property
    def grouping(self) -> GroupedRecording | None:
        return next((step for step in self.steps if isinstance(step, GroupedRecording)), None)

    @cached_property
    def _tiled_steps(self) -> int:
        """How many of the first steps see a row for each tile."""
        ends = [at for at, step in enumerate(self.steps) if step.tiles > 1]
        ends += [at + 1 for at, step in enumerate(self.steps) if isinstance(step, Follower)]
        return max(ends) if self.tiles > 1 else 0

    @cached_property
    def planned_steps(self) -> int | None:
        """How many of the first steps can be taken for many batches ahead; None if not even a canvas can."""
        if not isinstance(self.field, Rendered) or self.is_nested or self.tiles > 1 or self.grouping:
            return None
        for at, step in enumerate(self.steps):
            follows_a_plan = isinstance(step, GeometryOf) and self.leaders[step.column].is_wholly_planned
            if not self.is_native[at] or not (isinstance(step, Recording) or follows_a_plan):
                return at
        return len(self.steps)

    @property
    def is_wholly_planned(self) -> bool:
        return self.planned_steps == len(self.steps)

    @cached_property
    def _stages(self) -> list[_Stage]:
        """The steps that are not planned, in stages. The first stage decodes the column.

        A new one begins where steps turn native or stop being so, around a Python step, and after padding.
        """

        pads_before = list(accumulate(map(_pads, self.steps), initial=0))

        def kind(at: int) -> tuple[bool, int, int | None]:
            return self.is_native[at], pads_before[at], at if self.steps[at].runs_python else None

        runs = groupby(range(self.planned_steps or 0, len(self.steps)), kind)
        stages = [_Stage(list(positions), is_native) for (is_native, *_), positions in runs]
        return stages if stages and stages[0].is_native else [_Stage([], True), *stages]

    @cached_property
    def batchwise(self) -> bool:
        """Whether the chain must get one batch at a time. A last `Pad` of arrays cuts batches itself."""
        is_plain = self.count is None and not self.is_nested and not isinstance(self.field, Rendered)
        cuts = is_plain and self.steps and _pads(self.steps[-1])
        return any(
            s.runs_python or isinstance(s, Collation | GroupedRecording)
            for s in (self.steps[:-1] if cuts else self.steps)
        )

    @property
    def sample_bytes(self) -> int | None:
        """About what a finished sample takes beyond its stored bytes, or None if nobody can tell."""
        recordings = [step for step in leaves_of(self.steps) if isinstance(step, Recording)]
        largest = max((step.sample_bytes for step in recordings), default=0)
        shape = self.field.decoded_shape if self.decodes_files else (0,)
        has_frames = len(shape or ()) > 3
        if self.decodes_files and (has_frames or isinstance(required(self.stored), ListOf)):
            return None
        if shape is None or None in shape:
            is_sized = any(isinstance(step, Recording) and step.output_size for step in self.steps)
            if not is_sized or (
                isinstance(self.field, Image) and self.field.keeps_bands
            ):  # Of unknown channels.
                return None
            shape = (0,)  # A crop or resize decides the size.
        return max(largest, 4 * math.prod(shape)) * (self.count or 1)  # type: ignore[arg-type]

    def is_light(self, sources: Sources) -> bool:
        """Whether the column is small values as they are stored, such as labels and names."""
        if self.steps or self.count or self.is_followed or self.is_nested or self.decodes_files:
            return False
        return bool(np.mean(sources.columns[self.source].spans[0].sizes) <= _LIGHT_BYTES)

    def plan(
        self, sources: Sources, context: Context, planned: Mapping[str, Draft], watch: Stopwatch
    ) -> Draft:
        """Take the `planned_steps`. The drafts of the leaders are among `planned`."""
        canvas = sources.read(self.source).canvas(self.count or 1)
        context, draft = self.for_rows(context), Draft(self.name, self.field, canvas)
        self._read_followers(draft, canvas.sizes, sources, context)
        draft.begin(canvas)
        draft.leaders = {name: planned[name].track for name in self.leaders if name in planned}
        watch.lap(self.name, None)
        for position, step in enumerate(self.steps[: self.planned_steps]):
            step.apply(draft, context.of(position))
            watch.lap(self.name, position)
        return draft

    def stacker(self, draft: Draft) -> Stacker | None:
        """What finishes the planned draft by itself, if only pixels are left, which no column follows."""
        if not isinstance(self.field, Image) or not self.is_wholly_planned or self.count is not None:
            return None
        if self.is_followed or draft.added or not isinstance(draft.values, Canvas):
            return None
        return draft.values.stacker()

    def finish(
        self,
        draft: Draft | None,
        sources: Sources,
        context: Context,
        leaders: dict[str, Leader],
        watch: Stopwatch,
    ) -> dict[str, Column]:
        """Take the other steps, and return this column and those that they add. Add it to `leaders`."""
        if not (self._stages[-1].positions or self.count or self.is_followed):  # The usual case costs little.
            draft = draft or Draft(self.name, self.field, sources.read(self.source))
            with naming_records(self.source, context.ids):
                columns = {self.name: draft.decoded(context.output), **draft.added}
            watch.lap(self.name, None)
            return columns

        if self.is_nested:
            columns = self._finish_nested(sources.read(self.source), context, leaders, watch)
        else:
            leads = {name: leaders[name].lead for name in self.leaders}
            columns, lead = self._finish_rows(draft, sources, context, leads, watch)
            leaders[self.name] = Leader(lead)
        watch.lap(self.name, None)
        return columns

    def _finish_rows(
        self,
        draft: Draft | None,
        sources: Sources,
        context: Context,
        leads: Mapping[str, Lead],
        watch: Stopwatch,
    ) -> tuple[dict[str, Column], Lead]:
        ids = context.ids if draft else sources.read(self.source, self.tiles, self.count or 1).ids
        context = self.for_rows(context)
        draft = draft or self._draft(sources, context)
        draft.leaders = leads
        with naming_records(self.source, ids):
            columns = {self.name: self._take_steps(draft, context, ids, watch), **draft.added}
        for name, measure in self.measures.items():
            columns[name] = measure.of(draft.track.geometry)
        lead = draft.kept or (draft.track if self.followers else _NO_LEAD)
        return {name: grouped(column, self.count) for name, column in columns.items()}, lead

    def _finish_nested(
        self, column: LazyColumn, context: Context, leaders: dict[str, Leader], watch: Stopwatch
    ) -> dict[str, Column]:
        """Take the steps on the values. One whose image is None has nothing to follow, and stays as it is."""
        nesting, values = Nesting.of(column, self.field)
        partners = {name: nesting.following(leaders[name].nesting, self.name, name) for name in self.leaders}
        is_led = np.ones(len(values), np.bool_)
        for step in self.steps:
            if isinstance(step, GeometryFollower):
                is_led &= partners[step.column] >= 0
        led, unled = np.flatnonzero(is_led), np.flatnonzero(~is_led)
        added = [name for step in self.steps for name in step.added_columns]
        columns: dict[str, list[Any]] = {
            name: [None] * len(values) for name in (self.name, *added, *self.measures)
        }
        for row, value in zip(unled.tolist(), values[unled].decode(context.output) if len(unled) else ()):
            columns[self.name][row] = value if self.count is None else [value] * self.count
        lead = _NO_LEAD
        if len(led):
            leads = {
                name: leaders[name].lead.at(rows[led], self.count or 1) for name, rows in partners.items()
            }
            sources, context = Sources({self.source: values[led]}), nesting.for_values(context).at(led)
            made, lead = self._finish_rows(None, sources, context, leads, watch)
            for name, results in made.items():
                for row, result in zip(led.tolist(), results):
                    columns[name][row] = result
        leaders[self.name] = Leader(lead, nesting.only(led))
        return {name: nesting.around(each) for name, each in columns.items()}

    def for_rows(self, context: Context) -> Context:
        context = context.of(self.name)
        return context if self.count is None else _repeated(context, self.count)

    def _draft(self, sources: Sources, context: Context) -> Draft:
        source = sources.read(self.source, self.tiles, self.count or 1)
        draft = Draft(self.name, self.field, source)
        if isinstance(self.field, Rendered):
            canvas = source.canvas()
            self._read_followers(draft, canvas.sizes, sources, context._replace(ids=source.ids))
            draft.begin(canvas)
        elif self.boxes or self._pixel_followers:
            self._read_followers(draft, sizes_of(source), sources, context)
        return draft

    @cached_property
    def _pixel_followers(self) -> list[Chain]:
        """Those whose stored sizes say how they fit."""
        if self.is_nested or self.tiles > 1:
            return []
        with_pixels = [each for each in self.followers if len(each.field.decoded_shape or ()) >= 2]
        return [each for each in with_pixels if isinstance(each.steps[0], GeometryOf) and not each.is_nested]

    def _read_followers(self, draft: Draft, sizes: np.ndarray, sources: Sources, context: Context) -> None:
        """Read what the steps need of the columns that follow."""
        views = self.count or 1
        for each in self.boxes:
            source = sources.read(each.source, self.tiles, views)
            draft.boxes += (stored_boxes(Draft(each.name, each.field, source), context),)
        grids = [
            grid_of(sizes, sizes_of(sources.read(each.source, 1, views))) for each in self._pixel_followers
        ]
        if grids and np.max(grids) > 1:
            draft.grid = np.lcm.reduce(grids)

    def _take_steps(self, draft: Draft, context: Context, ids: np.ndarray, watch: Stopwatch) -> Column:
        """`ids` are those of all tiles."""
        tiled = _repeated(context, self.tiles)._replace(ids=ids) if self._tiled_steps else context
        for stage in self._stages:
            for position in while_wanted(stage.positions):
                own = tiled if position < self._tiled_steps else context
                draft.note_stacking()
                self.steps[position].apply(draft, own.of(position))
                watch.lap(self.name, position)
            column = draft.decoded(context.output)
            watch.lap(self.name, None if stage.is_native else stage.positions[-1])
        if draft.stacked and type(column) is list:  # Not `Batches`.
            column = collated(column, self.name, self.field, context.ids)
        return column


def _pads(step: ColumnTransform) -> bool:
    return isinstance(step, Collation) and step.pads


@contextmanager
def naming_records(field: str, ids: np.ndarray) -> Iterator[None]:
    """The kernels know only an image's row, and `ids` says which record that is."""
    try:
        yield
    except UnreadableSample as error:
        raise error.of_record(field, ids) from None


def _repeated(context: Context, count: int) -> Context:
    """With `count` rows for each, which have their own draws."""
    rows = np.arange(len(context.ids)).repeat(count)
    return context.at(rows)._replace(draws=context.draws.repeated(count))
