"""From a loader's `fields` and `transforms` to checked chains, and the order to run them in."""

from __future__ import annotations

import graphlib
import itertools
from collections.abc import Iterator, Mapping, Sequence

from tensoryard.fields import Schema
from tensoryard.runtime import warn_caller
from tensoryard.transforms._chain import Chain, Views
from tensoryard.transforms._follow import GeometryOf
from tensoryard.transforms._python import PerSample, Step, is_foreign
from tensoryard.transforms._transform import Moves

ColumnTransforms = Mapping[str, Sequence[Step] | Step | Views]


def chains_of(schema: Schema, loaded: Schema, transforms: ColumnTransforms | None) -> dict[str, Chain]:
    """The loaded fields in their order, then the views."""
    if not isinstance(transforms, Mapping | None):
        raise TypeError("transforms must map field names to lists, like {'image': [ty.Resize(256)]}")
    given = {}
    for name, entry in (transforms or {}).items():
        if isinstance(entry, list | tuple) and any(isinstance(step, Views) for step in entry):
            raise ValueError(f"Views is a whole entry, not a step in a list: write {{{name!r}: Views(...)}}")
        if isinstance(entry, Views) and entry.field != name and name in loaded:
            raise ValueError(f"the views {name!r} would replace the field of that name; choose a new name")
        if not isinstance(entry, Views) and name not in loaded:
            raise ValueError(f"transforms names {name!r}, but the loaded fields are {list(loaded)}")
        given[name] = entry if isinstance(entry, Views) else Views(name, entry)
        if (source := given[name].field) not in schema:
            raise ValueError(f"the views {name!r} are of {source!r}, but the fields are {list(schema)}")
    viewed = {views.field for views in given.values()}
    plain = {name: Views(name, []) for name in loaded if name in given or name not in viewed}
    chains = {name: Chain(name, views, schema[views.field]) for name, views in (plain | given).items()}
    _add_companions(chains)
    _check_added_columns(chains)
    for doubts in (_columns_left_behind, _unseen_python_steps, _unconverted_steps):
        if advice := next(doubts(list(chains.values())), None):
            warn_caller(advice)
    return chains


def leaders_first(chains: dict[str, Chain]) -> list[Chain]:
    leaders: dict[str, list[str]] = {name: [] for name in chains}
    for chain in chains.values():
        for step in chain.steps:
            if step.leader is None:
                continue
            leader = _column(chains, step.leader, f"{step.name} in transforms[{chain.name!r}]")
            if leader.count != chain.count:
                raise ValueError(
                    f"{chain.name!r} has count={chain.count} and follows {leader.name!r}, which has "
                    f"count={leader.count}; make both Views of one count"
                )
            step.check_leader(leader.field, leader.steps)
            leader.followed = True
            leaders[chain.name].append(leader.name)
    try:
        return [chains[name] for name in graphlib.TopologicalSorter(leaders).static_order()]
    except graphlib.CycleError as error:
        raise ValueError(f"columns follow each other in a circle: {error.args[1]}") from None


def _column(chains: dict[str, Chain], name: str, user: str) -> Chain:
    if name not in chains:
        views = [chain.name for chain in chains.values() if chain.source == name]
        hint = f"; name its views instead, such as {views[0]!r}" if views else ""
        raise ValueError(f"{user} names {name!r}, but the batch's columns are {list(chains)}{hint}")
    return chains[name]


def _add_companions(chains: dict[str, Chain]) -> None:
    for chain in chains.values():
        for step in list(chain.steps):
            for name, companion in step.companions(chain.name).items():
                steps = _column(chains, name, f"{step.name} in transforms[{chain.name!r}]").steps
                # Instance masks are moved first, and all else (such as Pad) sees only the rows that are left.
                steps.insert(1 if steps and isinstance(steps[0], GeometryOf) else 0, companion)


def _check_added_columns(chains: dict[str, Chain]) -> None:
    names = list(chains)
    for name in (name for chain in chains.values() for step in chain.steps for name in step.added_columns):
        if name in names:
            raise ValueError(f"a step adds {name!r}, which is the name of another column; choose a new one")
        names.append(name)


def _columns_left_behind(chains: list[Chain]) -> Iterator[str]:
    """Advice on columns that seem meant to move with another, and do not."""
    tied = {
        name for chain in chains for step in chain.steps if step.leader for name in (chain.name, step.leader)
    }
    for first, second in itertools.permutations(chains, 2):
        drawn = [step for step in first.steps if step.moves is Moves.AT_RANDOM]
        if not drawn or first.source == second.source:
            continue
        advice = f"to move them together, give {second.name!r} [GeometryOf({first.name!r})]"
        is_annotation = first.field.is_picture and not second.field.is_picture and second.name not in tied
        for step in drawn:
            if any(step is other or (is_annotation and step == other) for other in second.steps):
                yield (
                    f"{step.name} is given to both {first.name!r} and {second.name!r}, and draws for each "
                    f"separately; {advice}"
                )
        if is_annotation and second.field.takes_files:
            yield f"{first.name!r} gets {drawn[0].name}, but not the mask {second.name!r}; {advice}"


def _unseen_python_steps(chains: list[Chain]) -> Iterator[str]:
    leaders = {step.leader for chain in chains for step in chain.steps}
    for chain in chains:
        for step in chain.steps:
            if chain.name in leaders and not step.native:
                yield (
                    f"the columns that follow {chain.name!r} cannot see what its Python step {step.name} "
                    "does; if that moves pixels, they will not line up"
                )


def _unconverted_steps(chains: list[Chain]) -> Iterator[str]:
    for step in (step for chain in chains for step in chain.steps):
        if isinstance(step, PerSample) and is_foreign(step.function):
            yield (
                f"{step.name} runs in Python, on one uint8 tensor at a time; pass the pipeline through "
                "tensoryard.compat.torchvision.convert, for native steps, and PIL images where needed"
            )
