"""From a loader's `fields` and `transforms` to a chain for each column."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tensoryard.fields import Schema
from tensoryard.transforms._arguments import checked_integer
from tensoryard.transforms._buckets import GroupedRecording, Grouping
from tensoryard.transforms._chain import Chain
from tensoryard.transforms._handover import HandingOver, Handover
from tensoryard.transforms._measures import Measure
from tensoryard.transforms._policies import column_steps
from tensoryard.transforms._python import Step


@dataclass(frozen=True)
class Views:
    """A new column, made from `field` by `transforms`. It goes in a loader's `transforms`, under its name.

    With `count`, each sample has that many views, along a new dimension after the batch's. Every view has its
    own draws. An image is decoded once for all its views, in all columns. The field itself is left out of the
    batch, unless it has an entry of its own.

    Example:
        transforms={
            "global": T.Views("image", [T.RandomResizedCrop(224, scale=(0.4, 1))], count=2),
            "teacher": T.Views("image", [T.Resize(256), T.CenterCrop(224)]),
        }
    """

    field: str
    transforms: Sequence[Step] | Step
    count: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.field, str):
            raise ValueError(f"Views takes the name of a field first; got {self.field!r}")
        if self.count is not None:
            checked_integer("count", self.count, 1, 1024)


ColumnTransforms = Mapping[str, Sequence[Step] | Step | Views | Measure]


class Columns:
    """The chains of a batch, which are the loaded fields in their order and then the views."""

    def __init__(self, schema: Schema, loaded: Schema, transforms: ColumnTransforms | None) -> None:
        if not isinstance(transforms, Mapping | None):
            raise TypeError("transforms must map field names to lists, like {'image': [ty.Resize(256)]}")
        self.schema, self.entries = schema, dict(transforms or {})
        given, measures = {}, {}
        for name, entry in self.entries.items():
            if isinstance(entry, list | tuple) and len(entry) == 1 and isinstance(entry[0], Measure):
                entry = entry[0]
            if isinstance(entry, Measure):
                measures[name] = entry
            else:
                given[name] = _as_views(name, entry, schema, loaded)
        viewed = {views.field for views in given.values()}
        plain = {name: Views(name, []) for name in loaded if name in given or name not in viewed}
        self.chains = {
            name: Chain(
                name,
                views.field,
                schema[views.field],
                column_steps(views.transforms, f"transforms[{name!r}]"),
                views.count,
            )
            for name, views in (plain | given).items()
        }
        self.made_of: dict[str, list[Chain]] = {}  # For each field that is read.
        for chain in self.chains.values():
            self.made_of.setdefault(chain.source, []).append(chain)
        self._staying = {name for name in given if not self.chains[name].steps}
        for name, measure in measures.items():
            self.named(measure.column, f"transforms[{name!r}]").measures[name] = measure
        self._check_added_columns()

    def named(self, name: str, user: str) -> Chain:
        if name not in self.chains:
            views = self.made_of.get(name)
            hint = f"; name its views instead, such as {views[0].name!r}" if views else ""
            raise ValueError(f"{user} names {name!r}, but the batch's columns are {list(self.chains)}{hint}")
        return self.chains[name]

    def stays(self, chain: Chain) -> bool:
        """Whether its entry is [], which says that it belongs to no image."""
        return chain.name in self._staying

    def is_views(self, chain: Chain) -> bool:
        """Whether its entry is a `Views`, which says that its draws are meant to be its own."""
        return isinstance(self.entries.get(chain.name), Views)

    def is_unexplained(self, chain: Chain) -> bool:
        """Whether nothing says if it moves: it has no entry, or only steps such as `Pad`."""
        return not (chain.moves or self.stays(chain) or self.is_views(chain))

    def grouping(self) -> Grouping | None:
        """What a step asks of the order, if one does."""
        steps = [
            (chain, s)
            for chain in self.chains.values()
            for s in chain.steps
            if isinstance(s, GroupedRecording)
        ]
        for chain, step in steps:
            if len(steps) > 1 or chain.is_nested:
                raise ValueError(
                    f"{step.name} groups batches by one image in each record, so it comes once, and not on "
                    "an Optional or a ListOf; give other images T.GeometryOf"
                )
            return Grouping(chain.source, step.groups_of)
        return None

    def handovers(self) -> list[HandingOver]:
        steps = []
        for chain in self.chains.values():
            added = frozenset(name for step in chain.steps for name in step.added_columns)
            for step in chain.steps:
                if isinstance(step, Handover):
                    key = step.key if chain.name == chain.source else chain.name
                    steps.append(HandingOver(step, chain.name, key, added))
        return steps

    def _check_added_columns(self) -> None:
        names = set(self.chains)
        for chain in self.chains.values():
            for name in [*chain.measures, *(name for step in chain.steps for name in step.added_columns)]:
                if name in names:
                    raise ValueError(
                        f"a step adds {name!r}, which is the name of another column; choose a new one"
                    )
                names.add(name)


def _as_views(name: str, entry: Sequence[Step] | Step | Views, schema: Schema, loaded: Schema) -> Views:
    for step in entry if isinstance(entry, list | tuple) else ():
        if isinstance(step, Views | Measure):
            kind = type(step).__name__
            raise ValueError(f"{kind} is a whole entry, not a step in a list: write {{'NAME': {kind}(...)}}")
    if not isinstance(entry, Views):
        if name not in loaded:
            raise ValueError(f"transforms names {name!r}, but the loaded fields are {list(loaded)}")
        return Views(name, entry)
    if entry.field != name and name in loaded:
        raise ValueError(f"the views {name!r} would replace the field of that name; choose a new name")
    if entry.field not in schema:
        raise ValueError(f"the views {name!r} are of {entry.field!r}, but the fields are {list(schema)}")
    return entry
