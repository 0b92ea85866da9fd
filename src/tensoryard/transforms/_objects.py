"""Columns with a row for each box: labels, keypoints and instance masks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, compress
from typing import Any

import numpy as np
import torch

from tensoryard.fields import Field, InstanceMasks, Keypoints
from tensoryard.transforms._draft import Draft
from tensoryard.transforms._follow import GeometryFollower
from tensoryard.transforms._rows import Rows, has_rows
from tensoryard.transforms._track import KeptRows, Track
from tensoryard.transforms._transform import ColumnTransform, Context, Follower


class KeypointsOf(GeometryFollower):
    """Moves `ty.Keypoints`. A point that has left the image becomes (0, 0, 0), like one never labelled."""

    name = "GeometryOf"

    def follow(self, draft: Draft, track: Track, context: Context) -> None:
        assert isinstance(draft.field, Keypoints)
        rows = draft.rows(context.output)
        if rows is None or rows.values.shape[2:] != (3,):
            raise ValueError(
                f"{draft.name!r} must be (objects, points, 3), with as many points in all records, to follow "
                f"{self.column!r}; it is not in the records {context.ids.tolist()!r:.200}"
            )
        points, owners = rows.values.numpy().astype(np.float64), rows.owners
        flat = points.reshape(-1, 3)
        flat[:, :2], inside = track.geometry.points(flat[:, :2], owners.repeat(points.shape[1]))
        flat[~inside | (flat[:, 2] == 0)] = 0
        if draft.field.flip_pairs and len(points):
            order, (first, second) = np.arange(points.shape[1]), np.transpose(draft.field.flip_pairs)
            order[first], order[second] = second, first
            mirrored = track.geometry.mirrored[owners]
            points[mirrored] = points[mirrored][:, order]
        draft.values = Rows(torch.from_numpy(points).to(rows.values.dtype), rows.counts).merged(
            track.geometry.tiles
        )


@dataclass(frozen=True)
class RowsOf(Follower):
    """Drops the rows whose boxes, in `column`, were dropped. If that is an image, it only merges."""

    merges: bool = True  # The rows of a mosaic's tiles. Otherwise a later step does, which also moves them.
    name = "BoxesOf"

    def is_native(self, field: Field, earlier: Sequence[ColumnTransform]) -> bool:
        return has_rows(field) or isinstance(field, InstanceMasks | Keypoints)

    def apply(self, draft: Draft, context: Context) -> None:
        lead = draft.leaders[self.column]
        if isinstance(lead, Track):
            lead = KeptRows.without_boxes(len(context.ids), lead.geometry.tiles)
        tiles = lead.tiles if self.merges else 1
        if isinstance(draft.field, InstanceMasks):
            canvas = draft.canvas(context.ids)
            canvas.keep(self._kept(canvas.channels, lead, draft.name, context.ids))
        elif (rows := draft.rows(context.output)) is not None:
            draft.values = rows.where(self._kept(rows.counts, lead, draft.name, context.ids)).merged(tiles)
        else:
            samples: list[Any] = [[] if each is None else each for each in draft.decoded(context.output)]
            counts = np.array(
                [len(each) if isinstance(each, torch.Tensor | list) else -1 for each in samples]
            )
            kept = self._kept(counts, lead, draft.name, context.ids)
            left = list(map(_kept_of_one, samples, np.split(kept, counts.cumsum()[:-1])))
            draft.values = [_merged(left[first : first + tiles]) for first in range(0, len(left), tiles)]
        draft.stacked = False

    def _kept(self, counts: np.ndarray, lead: KeptRows, name: str, ids: np.ndarray) -> np.ndarray:
        """A bool for each row of all samples. A sample whose boxes are None keeps its rows."""
        expected = counts.clip(0)
        expected[lead.has_boxes] = lead.kept.counts
        for row in np.flatnonzero(counts != expected):
            raise ValueError(
                f"record {ids[row]} has {expected[row]} rows in {self.column!r}, so {name!r} must be an "
                f"array or a list of as many; got {counts[row] if counts[row] >= 0 else 'neither'}"
            )
        kept = np.ones(counts.sum(), np.bool_)
        kept[lead.has_boxes.repeat(counts)] = lead.kept.values.numpy()
        return kept


def _kept_of_one(rows: Any, kept: np.ndarray) -> Any:
    return list(compress(rows, kept)) if isinstance(rows, list) else rows[torch.from_numpy(kept)]


def _merged(tiles: list[Any]) -> Any:
    return list(chain.from_iterable(tiles)) if isinstance(tiles[0], list) else torch.cat(tiles)
