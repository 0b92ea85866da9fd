"""Decoding and resampling through PyAV, which is imported on first use since it is an extra."""

from __future__ import annotations

import io
import struct
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tensoryard._native import audio
from tensoryard.errors import DecodeError, SchemaError
from tensoryard.fields._audio_containers import (
    check_last_mp3_frame,
    check_not_cut,
    container_of,
    states_its_length,
)

MAX_SAMPLES = 1 << 29  # Of all channels together: nine hours of mono at 16 kHz.
LEAST_RATE, MOST_RATE = 1000, 768_000
_MP3_SLACK = 3 * 1152  # An MP3's stated length includes the frames of its encoder's delay and padding.


class Sound(NamedTuple):
    samples: np.ndarray  # Mono float32, with 1 for full scale.
    rate: int

    def at(self, rate: int | None) -> Sound:
        """Resampled by FFmpeg, to `resampled_length` samples."""
        if rate is None or rate == self.rate:
            return self
        av = import_av()
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(self.samples)[None], "flt", "mono")
        frame.rate = self.rate
        # Not av.AudioResampler: its graph starts threads, and a forked child that collects it waits for ever.
        graph = av.filter.Graph()
        if hasattr(graph, "threads"):  # PyAV 15 lacks it, but frees a graph and its threads at once.
            graph.threads = 1
        source = graph.add("abuffer", f"sample_rate={self.rate}:sample_fmt=flt:channel_layout=mono")
        target = graph.add("aformat", f"sample_rates={rate}:sample_fmts=flt:channel_layouts=mono")
        graph.link_nodes(source, target, sink := graph.add("abuffersink")).configure()
        source.push(frame)
        source.push(None)
        pieces = [np.empty(0, np.float32)]
        with suppress(av.EOFError):
            while True:
                pieces.append(sink.pull().to_ndarray()[0])
        samples = np.concatenate(pieces)
        return Sound(_with_length(samples, resampled_length(len(self.samples), self.rate, rate)), rate)


def import_av() -> Any:
    try:
        import av
    except ImportError as error:
        raise ImportError("audio files need PyAV: pip install av") from error
    return av


def resampled_length(samples: Any, rate: Any, new_rate: Any) -> Any:
    return -(-samples * new_rate // rate)


def _with_length(samples: np.ndarray, length: int) -> np.ndarray:
    return samples[:length] if len(samples) >= length else np.pad(samples, (0, length - len(samples)))


def decode(data: bytes | memoryview, checks: bool = False) -> Sound:
    """A file's first audio stream, as the mean of its channels. With `checks`, a cut file is refused."""
    av, container = import_av(), container_of(data)
    if container is None:
        raise DecodeError(f"this is no WAV, FLAC, MP3, Ogg or M4A file; it starts with {bytes(data[:16])!r}")
    if checks:
        check_not_cut(container, bytes(data))
    try:
        with av.open(io.BytesIO(data), format=container, metadata_errors="ignore") as file:
            if not file.streams.audio or file.streams.audio[0].codec_context is None:
                raise DecodeError("the file holds no audio that can be decoded")
            stream = file.streams.audio[0]
            stream.thread_count = 1
            if checks and container == "flac":
                stream.codec_context.options = {"err_detect": "crccheck+explode"}
            whole, last_packet = _all_frames(av, file, stream)
            stated = float((stream.duration or 0) * stream.time_base) * whole.rate
    except SchemaError:
        raise
    except (av.FFmpegError, ValueError) as error:
        raise DecodeError(f"the audio is cut or unreadable ({getattr(error, 'strerror', error)})") from None
    if checks and container == "mp3":
        check_last_mp3_frame(bytes(last_packet), whole.rate)
    slack = _MP3_SLACK if container == "mp3" else 0.5
    if checks and states_its_length(container, bytes(data)) and whole.samples < stated - slack:
        raise DecodeError(f"the audio is cut: it has {whole.samples:,} of {round(stated):,} samples")
    return Sound(mono(_channels_of(av, whole)), whole.rate)


def _channels_of(av: Any, frame: Any) -> np.ndarray:
    """(channels, samples). PyAV 15's to_ndarray crashes on eight planes."""
    if not frame.format.is_planar:
        return frame.to_ndarray().reshape(frame.samples, -1).T
    dtype = av.audio.frame.format_dtypes[frame.format.name]
    planes = (av.audio.plane.AudioPlane(frame, number) for number in range(frame.layout.nb_channels))
    return np.stack([np.frombuffer(plane, dtype, frame.samples) for plane in planes])


def decode_stored(data: memoryview, length: int) -> np.ndarray:
    """A file that had `length` samples when it was checked. Another FFmpeg may trim a lossy one otherwise."""
    if data[:4] == b"fLaC":  # The usual format for speech, which the kernel decodes several times as fast.
        samples = np.empty(length, np.float32)
        if audio.decode_flac(np.frombuffer(data, np.uint8), samples):
            return samples
    return _with_length(decode(data).samples, length)


def _all_frames(av: Any, file: Any, stream: Any) -> tuple[Any, Any]:
    """As one frame, and the last packet."""
    frames, last_packet, most = av.AudioFifo(), b"", MAX_SAMPLES // max(stream.channels, 1)
    for packet in file.demux(stream):
        last_packet = packet if packet.size else last_packet
        for frame in packet.decode():
            frame.pts = None  # The FIFO would refuse a gap in time.
            frames.write(frame)
        if frames.samples > most:
            raise SchemaError(f"the audio has more than {MAX_SAMPLES:,} samples; cut it into pieces")
    if not frames.samples:
        raise DecodeError("the audio has no samples")
    return frames.read(), last_packet


def mono(channels: np.ndarray) -> np.ndarray:
    """From (channels, samples) of floats, or of integers that fill their range."""
    total = channels[0].astype(np.float32)
    for channel in channels[1:]:
        total += channel
    if channels.dtype == np.uint8:
        total -= 128 * len(channels)
    full_scale = 1 if channels.dtype.kind == "f" else 2 ** (8 * channels.itemsize - 1)
    total /= np.float32(full_scale * len(channels))
    return total


def as_wav(samples: bytes | memoryview, dtype: np.dtype, rate: int) -> bytes:
    """Of mono int16 or float32."""
    kind, width = 3 if dtype.kind == "f" else 1, dtype.itemsize
    header = struct.pack("<4sI4s", b"RIFF", 36 + len(samples), b"WAVE")
    header += struct.pack("<4sIHHIIHH", b"fmt ", 16, kind, 1, rate, rate * width, width, 8 * width)
    return header + struct.pack("<4sI", b"data", len(samples)) + samples
