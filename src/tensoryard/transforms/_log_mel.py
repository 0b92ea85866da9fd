"""Sounds as log-mel spectrograms."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from tensoryard._native import audio
from tensoryard.fields import Array, Audio, AudioColumn, Field, Sound, as_numpy, checked_rate
from tensoryard.format import Output, dtype_of
from tensoryard.image import Column
from tensoryard.transforms._arguments import checked_integer
from tensoryard.transforms._draft import Draft
from tensoryard.transforms._transform import Collation, ColumnTransform, Context

_USUAL_RATE = 16_000
_FLOAT32 = dtype_of("float32")
# Slaney's mels are linear up to 1 kHz, and logarithmic above.
_KNEE_HZ, _KNEE_MELS, _LOG_STEP = 1000, 15, math.log(6.4) / 27


class Spectrograms(NamedTuple):
    """A draft's values, with how many frames of each are not padding."""

    column: Column
    frames: np.ndarray

    def decode(self, output: Output) -> Column:
        return self.column


@dataclass(frozen=True)
class LogMel(ColumnTransform):
    """Turn sounds into float32 (mels, frames), as Whisper does.

    A frame is the power spectrum under a Hann window, summed by Slaney's mel filters up to half the rate. Its
    log10 is held to 8 below the sound's largest, and then scaled by (x + 4) / 4.

    Args:
        mels: The number of filters.
        fft: The samples in a window.
        hop: The samples from one frame to the next. There are samples // hop frames, and at least one.
        rate: Resample to this rate first. By default it is the field's. If the field has none either, sounds
            that are not at 16 kHz are refused.
        length: Fill each sound with silence to so many samples, so that the results are stacked. A longer
            one is an error, unless `truncate` is set.
        truncate: Keep only the first `length` samples.
        mask: With `length`, the name of an int32 column to add, (batch, frames): 0 on the filling, else 1.

    Example:
        transforms={"audio": [T.LogMel(mels=80, fft=400, hop=160), T.SpecAugment(), T.Pad(mask="mask")]}
    """

    mels: int = 80
    fft: int = 400
    hop: int = 160
    _: KW_ONLY
    rate: int | None = None
    length: int | None = None
    truncate: bool = False
    mask: str | None = None

    def __post_init__(self) -> None:
        checked_integer("mels", self.mels, 1, 1024)
        checked_integer("fft", self.fft, 2, 16384)
        checked_integer("hop", self.hop, 1, 1 << 20)
        if self.rate is not None:
            checked_rate(self.rate)
        if self.length is not None:
            checked_integer("length", self.length, 1, 1 << 29)
        elif self.truncate or self.mask is not None:
            raise ValueError("truncate and mask need a length; for sounds of any length, add T.Pad(mask=...)")

    @property
    def added_columns(self) -> Sequence[str]:
        return () if self.mask is None else (self.mask,)

    def check(self, field: Field, earlier: Sequence[ColumnTransform]) -> None:
        if any(isinstance(step, LogMel | Collation) for step in earlier):
            raise ValueError("LogMel takes sounds one by one, so it must come before Pad, and only once")
        if isinstance(field, Audio):
            if field.rate is None and earlier:
                raise ValueError(
                    f"the steps before LogMel would lose the rates of {field}; pack it as ty.Audio(rate=...)"
                )
        elif not any(step.runs_python for step in earlier) and not _is_samples(field):
            raise ValueError(f"LogMel takes a ty.Audio, or a flat Array of floats; got {field}")
        elif self.rate is None:
            raise ValueError(f"{field} does not say its samples' rate; pass LogMel(rate=...)")

    def apply(self, draft: Draft, context: Context) -> None:
        rate, count = self._rate_for(draft), len(context.ids)
        filters, window = _filters(self.mels, self.fft, rate), _hann(self.fft)
        stack = None
        if self.length is not None:
            stack = context.output.empty((count, self.mels, self._frames(self.length)), _FLOAT32)
        results, real = [], np.empty(count, np.int64)
        for row, samples in enumerate(_sounds(draft, rate, context)):
            length = self.length or len(samples)
            if len(samples) > length and not self.truncate:
                raise ValueError(
                    f"record {context.ids[row]} has {len(samples)} samples, too many for LogMel(length="
                    f"{length}); select shorter ones by table.lengths, or pass truncate=True"
                )
            out = np.empty((self.mels, self._frames(length)), np.float32) if stack is None else stack[row]
            audio.log_mel(samples[:length], length, window, self.hop, filters, out)
            real[row] = min(math.ceil(len(samples) / self.hop), out.shape[1])
            results.append(out)
        column = list(map(torch.from_numpy, results)) if stack is None else torch.from_numpy(stack)
        if self.mask is not None and stack is not None:
            draft.added[self.mask] = torch.from_numpy(np.arange(stack.shape[2]) < real[:, None]).int()
        # The field tells a later Pad that it is the frames that vary.
        draft.values, draft.field = Spectrograms(column, real), Array("float32", (self.mels, None))

    def _frames(self, samples: int) -> int:
        return max(samples // self.hop, 1)

    def _rate_for(self, draft: Draft) -> int:
        if rate := self.rate or getattr(draft.field, "rate", None):
            return rate
        assert isinstance(draft.values, AudioColumn)
        if (is_other := (rates := draft.values.rates()) != _USUAL_RATE).any():
            raise ValueError(
                f"record {draft.values.ids[is_other][0]} has {rates[is_other][0]} samples a second, and "
                f"nothing says what rate fft={self.fft} and hop={self.hop} are meant for; pass "
                "LogMel(rate=...), which resamples, or pack it as ty.Audio(rate=...)"
            )
        return _USUAL_RATE


def _is_samples(field: Field) -> bool:
    return isinstance(field, Array) and len(field.shape) == 1 and field.dtype.is_floating_point


def _sounds(draft: Draft, rate: int, context: Context) -> Iterator[np.ndarray]:
    if isinstance(draft.values, AudioColumn):
        yield from draft.values.sounds(rate)
        return
    for record, value in zip(context.ids, draft.decoded(context.output)):
        samples = as_numpy(value)
        if samples.ndim != 1 or samples.dtype.kind != "f":
            raise ValueError(f"LogMel takes floats of (samples,); got {samples.dtype} {samples.shape}")
        if not np.isfinite(samples).all():  # The kernel would make silence of them.
            raise ValueError(
                f"record {record}, column {draft.name!r}: LogMel got samples that are not finite"
            )
        own_rate = getattr(draft.field, "rate", None) or rate
        yield Sound(np.ascontiguousarray(samples, np.float32), own_rate).at(rate).samples


@lru_cache(16)
def _hann(size: int) -> np.ndarray:
    return np.hanning(size + 1)[:-1].astype(np.float32)


@lru_cache(16)
def _filters(mels: int, fft: int, rate: int) -> np.ndarray:
    """(mels, bins): triangles of equal area, whose corners lie evenly apart in mels."""
    top = rate / 2 / _KNEE_HZ
    steps = np.linspace(0, _KNEE_MELS + math.log(top) / _LOG_STEP if top > 1 else _KNEE_MELS * top, mels + 2)
    hertz = _KNEE_HZ * np.where(
        steps > _KNEE_MELS, np.exp((steps - _KNEE_MELS) * _LOG_STEP), steps / _KNEE_MELS
    )
    low, middle, high = hertz[:-2, None], hertz[1:-1, None], hertz[2:, None]
    bins = np.fft.rfftfreq(fft, 1 / rate)
    triangles = np.minimum((bins - low) / (middle - low), (high - bins) / (high - middle)).clip(0)
    return (triangles * 2 / (high - low)).astype(np.float32)
