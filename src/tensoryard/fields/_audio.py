"""The field type for sound."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from tensoryard.errors import CorruptError, DecodeError, SchemaError
from tensoryard.fields._arrow import arrow_files
from tensoryard.fields._audio_containers import is_surely_audio
from tensoryard.fields._field import Field, FileField, LazyColumn, Outline, Strip, naming
from tensoryard.fields._numbers import as_numpy
from tensoryard.fields._sound import (
    LEAST_RATE,
    MAX_SAMPLES,
    MOST_RATE,
    Sound,
    as_wav,
    decode,
    decode_stored,
    mono,
    resampled_length,
)
from tensoryard.format import INT64, RESERVED_PREFIX, UINT8, DType, Output, Spans, dtype_of
from tensoryard.image import UnreadableSample
from tensoryard.storage import Buffer

_INFO = struct.Struct("<3q")  # Samples, their rate, and the encoding.
_FILE, _INT16, _FLOAT32 = 0, 1, 2
_PCM: dict[int, np.dtype] = {_INT16: np.dtype("<i2"), _FLOAT32: np.dtype("<f4")}
_MOST_CHANNELS = 8  # Of an array, whose shorter dimension they are taken to be.


@dataclass(frozen=True, repr=False)
class Audio(FileField):
    """A field of sounds, which come out as mono float32 of shape (samples,), with 1 for full scale.

    It takes the bytes or the path of a WAV, FLAC, MP3, Ogg or M4A file, which is checked in full and kept
    byte for byte; or {"array": samples, "sampling_rate": rate}; or, if `rate` is set, just the samples.
    Channels are averaged. Files need PyAV: `pip install av`.

    Args:
        rate: Resample to so many samples a second. By default each sound has its own rate, and a loader
            refuses to put different ones into a batch.
        encode: "pcm" stores the decoded samples, which takes more room and loads faster.

    Example:
        schema = {"audio": ty.Audio(rate=16000), "text": ty.Text()}
    """

    rate: int | None = None
    encode: Literal["pcm"] | None = None

    endings = frozenset([".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a"])
    feature = "Audio"
    encodings = ("pcm",)

    def __post_init__(self) -> None:
        if self.rate is not None:
            object.__setattr__(self, "rate", checked_rate(self.rate))
        if self.encode not in (None, *self.encodings):
            raise SchemaError(f"encode must be 'pcm' or None; got {self.encode!r}")

    def __repr__(self) -> str:
        return f"Audio({', '.join(f'{name}={value!r}' for name, value in self.options().items() if value)})"

    @classmethod
    def of_feature(cls, described: Mapping[str, Any]) -> Field:
        return cls(described.get("sampling_rate"))

    @classmethod
    def recognises(cls, data: bytes) -> bool:
        return is_surely_audio(data)

    @property
    def holds_gil(self) -> bool:
        return self.encode is None  # PyAV takes it for every packet.

    @property
    def decoded_shape(self) -> tuple[None]:
        return (None,)

    @property
    def decoded_dtype(self) -> DType:
        return dtype_of("float32")

    def strips(self, name: str) -> list[Strip]:
        return [Strip(name, UINT8, None), Strip(f"{RESERVED_PREFIX}audio/{name}", INT64, (3,))]

    def to_cells(self, value: Any) -> Sequence[Buffer]:
        if isinstance(value, str | os.PathLike):
            with naming(os.fsdecode(value)):
                return self.to_cells(Path(value).read_bytes())
        if not isinstance(value, bytes | bytearray | memoryview):
            return _pcm_cells(_checked(self._of_samples(value)).at(self.rate))
        sound = _checked(decode(data := bytes(value), checks=True))
        if self.encode:
            return _pcm_cells(sound.at(self.rate))
        return data, _INFO.pack(len(sound.samples), sound.rate, _FILE)

    def _of_samples(self, value: Any) -> Sound:
        rate = self.rate
        if isinstance(value, Mapping) and value.keys() >= {"array", "sampling_rate"}:
            value, rate = value["array"], value["sampling_rate"]
        if not isinstance(value, np.ndarray | torch.Tensor | list):
            raise SchemaError(f"audio is a file's bytes or path, or its samples; got {type(value).__name__}")
        if rate is None:
            raise SchemaError(
                "samples do not say their rate; give it as ty.Audio(rate=), or put "
                "{'array': samples, 'sampling_rate': rate}"
            )
        numbers = as_numpy(value)
        channels = np.atleast_2d(
            numbers.T if numbers.ndim == 2 and len(numbers) > len(numbers.T) else numbers
        )
        is_sound = numbers.dtype.kind == "f" or numbers.dtype == np.int16
        if not is_sound or numbers.ndim not in (1, 2) or not 0 < len(channels) <= _MOST_CHANNELS:
            raise SchemaError(
                f"samples are floats or int16, with at most {_MOST_CHANNELS} channels; got {numbers.dtype} "
                f"{numbers.shape}"
            )
        return Sound(mono(channels), checked_rate(rate))

    def sound_of(self, cells: Sequence[memoryview]) -> Sound:
        """At the rate at which it is stored."""
        length, rate, encoding = _INFO.unpack(cells[1])
        is_whole = encoding == _FILE or (
            encoding in _PCM and len(cells[0]) == length * _PCM[encoding].itemsize
        )
        if not (is_whole and 0 < length <= MAX_SAMPLES and LEAST_RATE <= rate <= MOST_RATE):
            raise CorruptError(
                f"a stored sound of {len(cells[0])} bytes claims {length} samples at {rate} Hz"
            )
        if encoding == _FILE:
            return Sound(decode_stored(cells[0], length), rate)
        return Sound(mono(np.frombuffer(cells[0], _PCM[encoding])[None]), rate)

    def from_cells(self, cells: Sequence[memoryview]) -> torch.Tensor:
        return torch.from_numpy(self.sound_of(cells).at(self.rate).samples)

    def lazy_column(self, spans: Sequence[Spans], ids: np.ndarray) -> AudioColumn:
        return AudioColumn(self, spans, ids)

    def lengths(self, outline: Outline) -> np.ndarray:
        lengths, rates, _ = outline.rows(1).T
        return resampled_length(lengths, np.maximum(rates, 1), self.rate) if self.rate else lengths

    def describe(self, value: torch.Tensor) -> str:
        return f"{len(value):,} samples" + (f", {len(value) / self.rate:.1f} s" if self.rate else "")

    def stored_file(self, cells: Sequence[memoryview]) -> bytes:
        _, rate, encoding = _INFO.unpack(cells[1])
        return bytes(cells[0]) if encoding == _FILE else as_wav(cells[0], _PCM[encoding], rate)

    def to_arrow(self, column: LazyColumn) -> Any:
        return arrow_files([self.stored_file(cells) for cells in column.cells()])

    def can_keep(self, other: Field, cells: Sequence[memoryview]) -> bool:
        return self == other or (isinstance(other, Audio) and self.encode is None)

    def common_with(self, other: Field) -> Field | None:
        if not isinstance(other, Audio) or len({self.rate, other.rate} - {None}) > 1:
            return None
        return Audio(self.rate or other.rate, self.encode if self == other else None)


class AudioColumn(LazyColumn):
    def rates(self) -> np.ndarray:
        """Those at which the sounds are stored."""
        return self.spans[1].gather(np.empty((len(self), 3), np.int64))[:, 1]

    def sounds(self, rate: int | None) -> Iterator[np.ndarray]:
        """Each one's samples, resampled once from how it is stored."""
        for row, cells in enumerate(self.cells()):
            try:
                yield self.field.sound_of(cells).at(rate).samples
            except DecodeError as error:
                raise UnreadableSample(row, str(error)) from None

    def decode(self, output: Output) -> list[torch.Tensor]:
        return list(map(torch.from_numpy, self.sounds(self.field.rate)))

    def stored(self, output: Output) -> list[bytes]:
        return [self.field.stored_file(cells) for cells in self.cells()]

    def check_alike(self) -> None:
        rates = self.rates()
        if self.field.rate is None and len(rates) and rates.min() != rates.max():
            raise ValueError(
                f"record {self.ids[rates.argmin()]} has {rates.min()} samples a second and record "
                f"{self.ids[rates.argmax()]} has {rates.max()}, so they cannot share a batch; pack them as "
                "ty.Audio(rate=...), or start their steps with T.LogMel(rate=...)"
            )


def checked_rate(rate: Any) -> int:
    if not isinstance(rate, int | np.integer) or not LEAST_RATE <= rate <= MOST_RATE:
        raise SchemaError(f"a rate is a whole number from {LEAST_RATE:,} to {MOST_RATE:,} Hz; got {rate!r}")
    return int(rate)


def _checked(sound: Sound) -> Sound:
    checked_rate(sound.rate)
    if not 0 < len(sound.samples) <= MAX_SAMPLES:
        raise SchemaError(f"audio has from 1 to {MAX_SAMPLES:,} samples; got {len(sound.samples):,}")
    if not np.isfinite(sound.samples).all():
        raise SchemaError("some of the audio's samples are not finite")
    return sound


def _pcm_cells(sound: Sound) -> Sequence[Buffer]:
    """In 16 bits only if that changes no sample."""
    scaled = sound.samples * np.float32(2**15)
    narrow = scaled.clip(-(2**15), 2**15 - 1).astype(np.int16)
    samples, encoding = (narrow, _INT16) if np.array_equal(narrow, scaled) else (sound.samples, _FLOAT32)
    return samples.tobytes(), _INFO.pack(len(samples), sound.rate, encoding)
