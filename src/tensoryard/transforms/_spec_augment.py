"""Masking bands and stretches of spectrograms."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from tensoryard.fields import Audio, Field
from tensoryard.transforms._arguments import checked_integer
from tensoryard.transforms._draft import Draft
from tensoryard.transforms._log_mel import LogMel, Spectrograms
from tensoryard.transforms._transform import Collation, ColumnTransform, Context


@dataclass(frozen=True)
class SpecAugment(ColumnTransform):
    """Set random bands of frequencies, and stretches of time, to `value` in (mels, frames).

    Widths are uniform from 0 to their limit, and so are places. The defaults are NeMo's for Conformers. The
    silence that `LogMel(length=)` adds is left as it is, and does not count as time.

    Args:
        frequency_masks: How many bands.
        frequency_width: The most mels in one.
        time_masks: How many stretches.
        time_width: The most frames in one, as an integer; or as a float, the largest share of the sound.

    Example:
        transforms={"audio": [T.LogMel(), T.SpecAugment(), T.Pad(mask="mask")]}
    """

    frequency_masks: int = 2
    frequency_width: int = 27
    time_masks: int = 10
    time_width: float = 0.05
    value: float = 0

    def __post_init__(self) -> None:
        for name in ("frequency_masks", "frequency_width", "time_masks"):
            checked_integer(name, getattr(self, name), 0, 1024)
        if not isinstance(self.time_width, float):
            checked_integer("time_width", self.time_width, 0, 1 << 29)
        elif not 0 <= self.time_width < 1:
            raise ValueError(f"time_width is a share below 1, or an integer of frames; got {self.time_width}")

    def check(self, field: Field, earlier: Sequence[ColumnTransform]) -> None:
        if any(isinstance(step, Collation) for step in earlier):
            raise ValueError(
                "SpecAugment must come before Pad, or it would mask the padding in place of sound"
            )
        is_changed = any(step.runs_python or isinstance(step, LogMel) for step in earlier)
        if not is_changed and (isinstance(field, Audio) or len(field.decoded_shape or ()) != 2):
            raise ValueError(f"SpecAugment takes (mels, frames), and not {field}; put T.LogMel() before it")

    def apply(self, draft: Draft, context: Context) -> None:
        values = draft.values
        if not isinstance(values, Spectrograms):
            values = _copied(draft, context)
        frames, mels = values.frames, np.array([len(each) for each in values.column])
        longest = (
            (self.time_width * frames).astype(int) if isinstance(self.time_width, float) else self.time_width
        )
        bands = _stretches(
            mels, self.frequency_width, context.draws.of("mels").uniform(2 * self.frequency_masks)
        )
        times = _stretches(frames, longest, context.draws.of("frames").uniform(2 * self.time_masks))
        for each, length, its_bands, its_times in zip(values.column, frames.tolist(), bands, times):
            sound = each.numpy()[:, :length]
            for start, stop in its_bands:
                sound[start:stop] = self.value
            for start, stop in its_times:
                sound[:, start:stop] = self.value
        draft.values = values


def _copied(draft: Draft, context: Context) -> Spectrograms:
    """What a Python step returned may be the user's own."""
    column = draft.decoded(context.output)
    column = (
        column.clone() if isinstance(column, torch.Tensor) else [torch.as_tensor(v).clone() for v in column]
    )
    if shapes := [tuple(each.shape) for each in column if each.ndim != 2]:
        raise ValueError(f"SpecAugment takes (mels, frames); got {shapes[0]}")
    return Spectrograms(column, np.array([each.shape[1] for each in column]))


def _stretches(sizes: np.ndarray, widest: np.ndarray | float, uniform: np.ndarray) -> list[list[list[int]]]:
    """For each sample, the (start, stop) of its masks, from two rows of uniform numbers for each mask."""
    for_widths, for_starts = np.split(uniform, 2)
    widths = (for_widths * (np.minimum(widest, sizes) + 1)).astype(np.int64)
    starts = (for_starts * (sizes - widths + 1)).astype(np.int64)
    return np.stack([starts.T, (starts + widths).T], 2).tolist()
