"""Which column follows which: by the steps that were given, or by the type of its field."""

from __future__ import annotations

import graphlib

from tensoryard.fields import (
    Annotation,
    Boxes,
    Image,
    InstanceMasks,
    Keypoints,
    images_followed,
    required,
    rows_with_boxes,
)
from tensoryard.transforms._boxes import BoxesOf, BoxRule
from tensoryard.transforms._chain import Chain
from tensoryard.transforms._columns import Columns
from tensoryard.transforms._fields import is_mask
from tensoryard.transforms._follow import GeometryAndPaddingOf, GeometryFollower, GeometryOf
from tensoryard.transforms._iou_crop import BoxReader
from tensoryard.transforms._objects import KeypointsOf, RowsOf
from tensoryard.transforms._pad import Pad
from tensoryard.transforms._policies import leaves_of
from tensoryard.transforms._transform import ColumnTransform, Follower, Moves


def tie_together(columns: Columns) -> list[Chain]:
    """Add the steps by which annotations follow. Return the chains, each after those that it follows."""
    chains = list(columns.chains.values())
    images = ImageFinder(columns)
    for chain in chains:
        is_told = follower_in(chain) or moves_by_itself(chain) or columns.stays(chain)
        if isinstance(chain.field, Annotation) and not is_told and (leader := images.to_follow(chain)):
            chain.steps.insert(0, GeometryOf(leader.name))
        chain.steps = _for_its_field(chain, columns)
    _drop_rows_with_boxes(columns)
    _merge_labels_without_boxes(columns)
    for chain in chains:
        for step in chain.steps:
            if isinstance(step, Follower):
                leader = columns.named(step.column, f"{step.name} in transforms[{chain.name!r}]")
                chain.leaders[leader.name] = leader
                leader.followers.append(chain)
    try:
        order = graphlib.TopologicalSorter({chain.name: chain.leaders for chain in chains}).static_order()
        chains = [columns.chains[name] for name in order]
    except graphlib.CycleError as error:
        raise ValueError(f"columns follow each other in a circle: {error.args[1]}") from None
    for chain in chains:
        _take_count(chain, columns)
        _find_boxes(chain)
    return chains


def follower_in(chain: Chain) -> GeometryFollower | None:
    return next((step for step in chain.steps if isinstance(step, GeometryFollower)), None)


def moves_by_itself(chain: Chain) -> bool:
    geometric = (Moves.PREDICTABLY, Moves.AT_RANDOM)
    return not follower_in(chain) and any(step.moves in geometric for step in leaves_of(chain.steps))


class ImageFinder:
    """Finds the image that an annotation belongs to."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._followed = images_followed(columns.schema)
        others = [chain for chain in columns.chains.values() if not isinstance(chain.field, Annotation)]
        self.moving = [
            chain
            for chain in others
            if moves_by_itself(chain) or (isinstance(chain.field, Image) and chain.moves)
        ]

    def field_of(self, chain: Chain) -> str | None:
        """The name of its image's field, or None if nothing says which that is."""
        names = self._followed[chain.source]
        is_one = len(names) == 1 and isinstance(required(self._columns.schema[names[0]]), Image)
        return names[0] if is_one else None

    def columns_of(self, chain: Chain) -> list[Chain]:
        """The columns that its image became: the one of that name if there is one, and else the views."""
        name = self.field_of(chain)
        if name is None:
            return self.moving
        made = self._columns.made_of.get(name, [])
        return [each for each in made if each.name == name] or made

    def to_follow(self, chain: Chain) -> Chain | None:
        """None if following would change nothing."""
        candidates = self.columns_of(chain)
        is_padded = is_mask(chain.field) and any(map(_pads, candidates))
        if (
            not is_padded
            and not _has_rules(chain)
            and not any(each.moves or each.count or _has_rules(each) for each in candidates)
        ):
            return None
        if self.field_of(chain) is not None and len(candidates) == 1:
            return candidates[0]
        if not candidates:
            raise ValueError(f"the steps of {chain.name!r} need its image, which is not among the columns")
        raise ValueError(
            f"nothing says which image {chain.name!r} belongs to; it may be "
            f"{[each.name for each in candidates]}. Give it [T.GeometryOf({candidates[0].name!r})] to follow "
            "that one, or [] to stay; or pack it with image=, if those are different fields"
        )


def _has_rules(chain: Chain) -> bool:
    return any(isinstance(step, BoxRule) for step in leaves_of(chain.steps))


def _pads(chain: Chain | None) -> bool:
    return chain is not None and any(isinstance(step, Pad) for step in chain.steps)


def _for_its_field(chain: Chain, columns: Columns) -> list[ColumnTransform]:
    """With `GeometryOf` as boxes and keypoints need it, and the rules after `BoxesOf` as part of that."""
    steps: list[ColumnTransform] = []
    for step in chain.steps:
        if isinstance(step, GeometryOf) and isinstance(chain.field, Boxes | Keypoints):
            step = (BoxesOf if isinstance(chain.field, Boxes) else KeypointsOf)(step.column)
        elif isinstance(step, GeometryOf) and _pads(columns.chains.get(step.column)) and not _pads(chain):
            step = GeometryAndPaddingOf(step.column, step.fill, step.interpolation)
        if isinstance(step, BoxRule) and steps and isinstance(last := steps[-1], BoxesOf):
            steps[-1] = last.then(step)
        else:
            steps.append(step)
    return steps


def _drop_rows_with_boxes(columns: Columns) -> None:
    """Have labels, keypoints and instance masks lose the rows of the boxes that are dropped."""
    boxes_of_image: dict[str, list[str]] = {}
    boxes_of: dict[str, list[str]] = {}  # For each column with a row for each box.
    for chain in columns.chains.values():
        if isinstance(step := follower_in(chain), BoxesOf):
            boxes_of_image.setdefault(step.column, []).append(chain.name)
            stored = (
                chain.field.labels if isinstance(chain.field, Boxes) and chain.name == chain.source else ()
            )
            for name in dict.fromkeys(
                [*step.labels, *(name for name in stored or () if name in columns.chains)]
            ):
                columns.named(name, f"BoxesOf in transforms[{chain.name!r}]")
                boxes_of.setdefault(name, []).append(chain.name)
    for chain in columns.chains.values():
        step, boxes = follower_in(chain), boxes_of.get(chain.name)
        if boxes is None and step is not None and isinstance(chain.field, Keypoints | InstanceMasks):
            boxes = boxes_of_image.get(step.column, [])
            boxes = boxes if len(boxes) == 1 else None  # Of several, the labels of one must name it.
        if boxes and len(boxes) > 1:
            raise ValueError(
                f"{chain.name!r} can lose rows with only one column of boxes, not with all of {boxes}; name "
                "it in the labels of one"
            )
        if boxes:
            chain.steps.insert(0, RowsOf(boxes[0], merges=step is None))


def _merge_labels_without_boxes(columns: Columns) -> None:
    """Labels are those of all of a mosaic's objects, also if the boxes that name them are not loaded."""
    images = images_followed(columns.schema)
    for boxes, names in rows_with_boxes(columns.schema).items():
        made = [chain for image in images[boxes] for chain in columns.made_of.get(image, ())]
        mosaics = [chain for chain in made if any(step.tiles > 1 for step in chain.steps)]
        if boxes in columns.made_of or not mosaics:
            continue
        for chain in filter(None, map(columns.chains.get, names)):
            if not columns.stays(chain) and not any(isinstance(step, Follower) for step in chain.steps):
                chain.steps.insert(0, RowsOf(mosaics[0].name))


def _take_count(chain: Chain, columns: Columns) -> None:
    """A follower has as many views as its leader."""
    for leader in chain.leaders.values():
        if chain.count is None and not columns.is_views(chain):
            chain.count = leader.count
        if leader.count != chain.count:
            raise ValueError(
                f"{chain.name!r} has count={chain.count} and follows {leader.name!r}, which has "
                f"count={leader.count}; make both Views of one count"
            )


def _find_boxes(chain: Chain) -> None:
    for step in leaves_of(chain.steps):
        if isinstance(step, BoxReader):
            found = [each for each in chain.followers if isinstance(each.steps[0], BoxesOf)]
            if not found or chain.is_nested:
                raise ValueError(
                    f"{step.name} needs one image in each record, and boxes that follow {chain.name!r}: load "
                    f"a ty.Boxes, or an Array whose first step is T.BoxesOf({chain.name!r})"
                )
            chain.boxes = found
