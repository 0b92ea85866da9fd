"""Choosing frames of a video."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

import numpy as np

from tensoryard.fields import Field, Video, VideoColumn
from tensoryard.image import Canvas
from tensoryard.transforms._arguments import checked_integer, finite_numbers
from tensoryard.transforms._draft import Draft
from tensoryard.transforms._transform import ColumnTransform, Context

_MOST_FRAMES = 4096


@dataclass(frozen=True)
class Clip(ColumnTransform):
    """Take so many `frames` of a `ty.Video`, as (frames, 3, H, W). Only what they need is read and decoded.

    It comes first, and image steps after it draw once for the whole clip. A short video repeats its last
    frame. With neither `stride` nor `fps`, the frames are spread over the video, and repeat evenly.

    Args:
        stride: The distance from one frame to the next: 1 takes neighbours.
        fps: Take the frames that are on the screen at so many moments a second.
        start: "random", "center", or the number of the first frame.

    Example:
        transforms = {"video": [T.Clip(16, stride=4), T.RandomResizedCrop(224)]}
    """

    frames: int
    stride: int | None = None
    fps: float | None = None
    start: Literal["random", "center"] | int = "random"

    def __post_init__(self) -> None:
        checked_integer("frames", self.frames, 1, _MOST_FRAMES)
        if self.stride is not None and self.fps is not None:
            raise ValueError("a clip has a stride or an fps, not both")
        if self.stride is not None:
            checked_integer("stride", self.stride, 1, 2**31)
        if self.fps is not None and finite_numbers("fps", self.fps, 1)[0] <= 0:
            raise ValueError(f"fps must be above 0; got {self.fps!r}")
        if isinstance(self.start, str) and self.start not in ("random", "center"):
            raise ValueError(f"start is 'random', 'center' or a frame's number; got {self.start!r}")
        if not isinstance(self.start, str):
            checked_integer("start", self.start, 0, 2**31)

    def check(self, field: Field, earlier: Sequence[ColumnTransform]) -> None:
        if not isinstance(field, Video):
            raise ValueError(f"Clip takes a ty.Video, and this is {field}; for neighbours, see ty.windows")
        if earlier:
            raise ValueError(f"Clip must be a video's first step, and it comes after {earlier[-1].name}")

    def apply(self, draft: Draft, context: Context) -> None:
        videos = cast(VideoColumn, draft.values)
        counts, (chance,) = videos.info()[:, 0], context.draws.uniform(1)
        place = chance if self.start == "random" else np.full(len(videos), 0.5)
        if self.fps is not None:
            numbers = self._at_moments(np.arange(self.frames) / self.fps, videos, place)
        elif self.stride is not None:
            numbers = self._at_offsets(np.arange(self.frames)[None] * self.stride, counts, place)
        elif isinstance(self.start, str):  # One frame from each of equal stretches.
            numbers = (np.arange(self.frames) + place[:, None]) * counts[:, None] / self.frames
        else:
            rest = np.maximum(counts - self.start, 0)[:, None]
            numbers = self.start + np.arange(self.frames) * rest // self.frames
        clips = videos.clips(np.minimum(numbers, counts[:, None] - 1).astype(np.int64))
        draft.begin(Canvas(clips, None, context.ids))

    def _first(self, choices: np.ndarray, place: np.ndarray) -> np.ndarray:
        """Each clip's first frame, given how many `choices` of it let the clip fit."""
        if not isinstance(self.start, str):
            return np.full(np.shape(place), self.start)
        choices = np.maximum(choices, 1)
        return (choices - 1) // 2 if self.start == "center" else (place * choices).astype(np.int64)

    def _at_offsets(self, offsets: np.ndarray, counts: np.ndarray, place: np.ndarray) -> np.ndarray:
        return self._first(counts - offsets[:, -1], place)[:, None] + offsets

    def _at_moments(self, moments: np.ndarray, videos: VideoColumn, place: np.ndarray) -> np.ndarray:
        rates = np.array([stream.rate for stream in videos.streams()])[:, None]
        offsets = np.floor((moments + _slack(1 / np.maximum(rates, 1))) * rates)
        numbers = self._at_offsets(offsets, videos.info()[:, 0], place)
        for row in np.flatnonzero(rates[:, 0] == 0).tolist():  # Only a rate that varies needs all the times.
            seconds = videos.seconds(row)
            slack = _slack(np.median(np.diff(seconds)) if len(seconds) > 1 else 0) + 1e-6
            choices = np.searchsorted(seconds, seconds[-1] - moments[-1] + slack)
            first = min(int(self._first(choices, place[row])), len(seconds) - 1)
            numbers[row] = np.searchsorted(seconds, seconds[first] + moments + slack) - 1
        return numbers


def _slack(interval: Any) -> Any:
    """Seconds that a frame may come late and still be a moment's: Matroska rounds times to milliseconds."""
    return np.minimum(2e-3, interval / 4)
