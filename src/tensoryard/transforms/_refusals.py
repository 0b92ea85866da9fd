"""Sets of chains that would give annotations which do not fit their image. Each error names its way out."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from tensoryard.fields import (
    Annotation,
    Array,
    Boxes,
    Image,
    Json,
    Rendered,
)
from tensoryard.transforms._boxes import BoxesOf, BoxRule
from tensoryard.transforms._chain import Chain
from tensoryard.transforms._columns import Columns
from tensoryard.transforms._fields import annotation_named, integer_dtype
from tensoryard.transforms._follow import is_stack_of_objects
from tensoryard.transforms._following import ImageFinder, follower_in, moves_by_itself
from tensoryard.transforms._measures import SizeOf
from tensoryard.transforms._mix import PairTransform
from tensoryard.transforms._pad import Pad
from tensoryard.transforms._policies import PolicyInTurn, leaves_of
from tensoryard.transforms._resize import Resize
from tensoryard.transforms._transform import Moves, Recording, Transform


def refuse_misfits(columns: Columns, batch_steps: Sequence[Transform]) -> None:
    images = ImageFinder(columns)
    moving = next((chain for chain in images.moving if isinstance(chain.field, Image)), None)
    for chain in columns.chains.values():
        for at, step in enumerate(chain.steps):
            step.check(chain.field, chain.steps[:at])
        _blended_classes(chain)
        _rule_without_boxes(chain)
        if chain.is_followed:
            _hidden_geometry(chain)
        if follower_in(chain):
            _cannot_follow(chain)
        if chain.tiles > 1:
            _cannot_combine(chain)
        if moving is not None and (way := _way_to_follow(chain, columns, moving.name)):
            raise ValueError(
                f"{moving.name!r} moves, and {chain.name!r}, which is {chain.stored}, would stay behind; "
                f"{way}. If it does not belong to the image, give it the entry [] or leave it out of fields="
            )
    _drawn_twice(columns)
    for chain in columns.chains.values():
        if isinstance(chain.field, Annotation) and moves_by_itself(chain) and not columns.is_views(chain):
            _moves_otherwise(chain, images.columns_of(chain))
    for step in leaves_of(batch_steps):
        if isinstance(step, PairTransform) and step.image in columns.chains:
            _mixed_alone(columns.chains[step.image], step, columns, images)


def _blended_classes(chain: Chain) -> None:
    is_plane = isinstance(chain.field, Array) and len(chain.field.shape) == 2
    for step in leaves_of(chain.steps) if is_plane and integer_dtype(chain.field) else ():
        if step.runs_python or step.makes_floats:
            return
        if isinstance(step, Recording) and step.blends:
            raise ValueError(
                f"{step.name} would blend the integers of {chain.name!r}, which makes up classes; pass "
                "interpolation='nearest', or store classes as ty.Mask(). For grey levels, put T.Normalize "
                "first"
            )


def _rule_without_boxes(chain: Chain) -> None:
    for step in () if isinstance(chain.field, Image) else leaves_of(chain.steps):
        if isinstance(step, BoxRule) and (follower_in(chain) or not chain.followers):
            raise ValueError(
                f"{step.name} in transforms[{chain.name!r}] belongs in the chain of an image, or right after "
                "T.BoxesOf"
            )


def _hidden_geometry(chain: Chain) -> None:
    """Followers repeat only what the canvas saw."""
    others = [
        each.name for each in chain.followers if (its := follower_in(each)) and its.column == chain.name
    ]
    knows_size = isinstance(chain.field, Rendered)
    others += [name for name, each in chain.measures.items() if not (knows_size and isinstance(each, SizeOf))]
    if not others:
        return
    for step in leaves_of(chain.steps):
        if step.moves is Moves.UNKNOWN:
            raise ValueError(
                f"{others} cannot follow what the Python step {step.name} does to {chain.name!r}. If it "
                "moves no pixel, say so with T.PixelsOnly(step); otherwise use a built-in step, or move them "
                "all in map="
            )
    if not isinstance(chain.field, Rendered) and not chain.moves:
        raise ValueError(
            f"{others} have nothing to follow: {chain.name!r} is {chain.field}, and no step moves it"
        )
    for at, step in enumerate(chain.steps):
        if isinstance(step, PolicyInTurn) and any(
            s.moves or isinstance(s, BoxRule) for s in leaves_of([step])
        ):
            raise ValueError(
                f"{others} follow {chain.name!r}, so its {step.name} cannot hold both geometry and Python "
                "steps or Normalize; give those a policy of their own"
            )
        if isinstance(step, Pad) and any(later.moves for later in chain.steps[at:]):
            raise ValueError(
                f"{others} follow {chain.name!r}, so its Pad must come after all geometric steps"
            )


def _cannot_follow(chain: Chain) -> None:
    step = follower_in(chain)
    assert step is not None
    leader = chain.leaders[step.column]
    if isinstance(follower_in(leader), BoxesOf) or (
        isinstance(leader.field, Annotation) and not isinstance(leader.field, Rendered)
    ):
        raise ValueError(f"{step} must name an image, and {leader.name!r} has no pixels")
    is_shrunk = getattr(leader.field, "max_side", None) is not None
    if isinstance(step, BoxesOf) and not isinstance(chain.field, Boxes) and is_shrunk:
        raise ValueError(
            f"{leader.name!r} is {leader.field}, so its images may have shrunk while the boxes did not; pack "
            "them as ty.Boxes(), or without max_side"
        )


def _cannot_combine(chain: Chain) -> None:
    if sum(step.tiles > 1 for step in chain.steps) + bool(chain.leaders) > 1:
        raise ValueError(f"{chain.name!r} can get only one Mosaic, and none if it follows another column")
    if chain.is_nested or (isinstance(chain.field, Array) and is_stack_of_objects(chain.field)):
        raise ValueError(
            f"a Mosaic cannot join {chain.name!r}, which is {chain.stored}; store no objects as an empty "
            "array, and instance masks as ty.InstanceMasks(), or leave it out of fields="
        )


def _way_to_follow(chain: Chain, columns: Columns, image: str) -> str | None:
    """For a plain column with the shape or the name of boxes or keypoints, of which nothing was said."""
    is_array = type(chain.field) is Array and bool(chain.field.shape)
    if not (is_array or isinstance(chain.field, Json)) or not columns.is_unexplained(chain):
        return None
    kind, shape = annotation_named(chain.name), chain.field.decoded_shape or ()
    if len(shape) == 2 and shape[1] == 4 and shape[0] not in (3, 4):  # Those are cameras and poses.
        kind = "Boxes"
    elif (
        len(shape) == 3
        and shape[0] is None
        and shape[1]
        and shape[2] in (2, 3)
        and not integer_dtype(chain.field)
    ):
        kind = "Keypoints"
    if kind == "Boxes":
        return f"give it [T.BoxesOf({image!r}, labels=[...])], or pack it as ty.Boxes()"
    return kind and f"pack it as ty.{kind}()"


def _outline(step: Any) -> str:
    """Equal for two steps that would move pixels alike, if they drew alike."""
    names = [each.name for each in dataclasses.fields(step)] if dataclasses.is_dataclass(step) else []
    moving = [name for name in names if name not in ("interpolation", "fill", "report")]
    return repr([step.name, *(getattr(step, name) for name in moving)])


def _drawn_twice(columns: Columns) -> None:
    first_with: dict[str, Chain] = {}
    for chain in columns.chains.values():
        drawn = [step for step in chain.steps if step.moves is Moves.AT_RANDOM]
        for step in () if columns.is_views(chain) else leaves_of(drawn):
            if step.moves and (first := first_with.setdefault(_outline(step), chain)) is not chain:
                raise ValueError(
                    f"{step.name} is given to both {first.name!r} and {chain.name!r}, and would draw for "
                    f"each separately. To move them together, give {chain.name!r} "
                    f"[T.GeometryOf({first.name!r})]; if they are unrelated, make its entry "
                    f"T.Views({chain.name!r}, steps)"
                )


def _moves_otherwise(chain: Chain, images: Sequence[Chain]) -> None:
    """An annotation with geometric steps of its own must come to show what its image shows."""

    def framing(of: Chain) -> list[str]:
        steps = [step for step in of.steps if step.moves and (of is not chain or not step.runs_python)]
        return [] if all(isinstance(step, Resize) for step in steps) else list(map(_outline, steps))

    for image in images:
        if framing(image) != framing(chain):
            raise ValueError(
                f"{chain.name!r} has other geometric steps than {image.name!r}, so they would not line up; "
                f"leave them out, or put T.GeometryOf({image.name!r}) before them. If they are meant, make "
                f"its entry T.Views({chain.name!r}, steps)"
            )


def _mixed_alone(image: Chain, step: PairTransform, columns: Columns, images: ImageFinder) -> None:
    for chain in columns.chains.values():
        is_typed = isinstance(chain.field, Annotation) and images.field_of(chain) in (None, image.source)
        belongs = is_typed or image.name in chain.leaders or _way_to_follow(chain, columns, image.name)
        if belongs and chain is not image and not columns.stays(chain):
            raise ValueError(
                f"{step.name} mixes {image.name!r} but not {chain.name!r}, which would then not fit it; "
                "leave that out of fields=, or use T.Mosaic, which annotations follow"
            )
