"""Checking a video file by decoding all of it, which gives its index."""

from __future__ import annotations

import io
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from tensoryard.errors import DecodeError
from tensoryard.fields._video_containers import check_whole, container_of
from tensoryard.fields._video_decoder import DECODERS, Decoder, Stream, decoding_video, import_av
from tensoryard.fields._video_watch import note_progress, watched
from tensoryard.image import MAX_PIXELS

# Rows of the index. `packet` and `key` are numbers of packets, in the order of decoding.
FRAME = np.dtype([("nanoseconds", "<i8"), ("packet", "<i8"), ("key", "<i8")])
PACKET = np.dtype([("start", "<i8"), ("size", "<i8")])

_MOST_FRAMING = 64  # Bytes between where a demuxer says that a packet is and its data.
_STEADY = 1.1e6  # Nanoseconds that a frame may be off the beat. Matroska rounds times to milliseconds.
# By the signs of the display matrix's (a, b, c, d).
_ORIENTATIONS = {
    (1, 0, 0, 1): 1,
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
_REMEDY = "pack it as ty.Video(encode='fast') (--encode fast)"


class VideoIndex(NamedTuple):
    stream: Stream
    frames: np.ndarray  # Of FRAME, as they are shown. Decoding from `key` up to `packet` gives one.
    packets: np.ndarray  # Of PACKET: where each lies in the file.

    def places_for(self, frame: int) -> np.ndarray:
        _, packet, key = self.frames[frame].tolist()
        return self.packets[key : packet + 1]

    def packets_for(self, frame: int, data: bytes) -> list[memoryview]:
        return [memoryview(data)[start : start + size] for start, size in self.places_for(frame).tolist()]

    def frames_in_order(self, data: bytes) -> Callable[[int], torch.Tensor]:
        """A function from a frame's number to its pixels, which decodes each packet once if numbers rise."""
        keys, shown = self.frames["key"].copy(), self.frames["packet"]
        last = -1
        run: Iterator[tuple[int, np.ndarray]] = iter(())

        @watched
        def frame_at(number: int) -> torch.Tensor:
            nonlocal last, run
            key = keys[number]
            if last < 0 or number <= last or key != keys[last]:
                stop = keys.searchsorted(key, "right")
                packets = self.packets_for(number + int(shown[number:stop].argmax()), data)
                run = Decoder(self.stream).frames(packets, dict.fromkeys((shown[number:stop] - key).tolist()))
            last = number
            for packet, pixels in run:
                if packet == shown[number] - key:
                    return self.stream.images([pixels]).render(None)[0]
            raise DecodeError(f"the decoder left out frame {number:,}")

        return frame_at


@contextmanager
def opened(data: bytes) -> Iterator[Any]:
    """The file's first video stream that is no cover picture."""
    av, container = import_av(), container_of(data)
    if container is None:
        raise DecodeError(f"this is no MP4, MOV, Matroska, WebM or AVI file; it starts with {data[:16]!r}")
    check_whole(container, data)
    with decoding_video(), av.open(io.BytesIO(data), format=container, metadata_errors="ignore") as file:
        films = [s for s in file.streams.video if not s.disposition & av.stream.Disposition.attached_pic]
        if not films or films[0].codec_context is None:
            raise DecodeError("the file holds no video that can be decoded")
        context = films[0].codec_context
        context.thread_count = 1
        context.options = {"max_pixels": str(MAX_PIXELS)}
        if context.name == "hevc":  # It would pass over damage in silence, where others mark the frame.
            context.options["err_detect"] = "explode"
        yield films[0]


def all_frames(video: Any, packets: list[Any]) -> Iterator[Any]:
    """A plain decode from the start. A frame's `pts` is its packet's place in `packets`, which is filled.

    Their rows are (pts, position, bytes, whether it is a keyframe).
    """
    shown = 0
    for packet in video.container.demux(video):
        note_progress()
        if packet.is_corrupt:
            raise DecodeError(f"the video is cut or damaged, after {shown:,} frames")
        if packet.size:
            packets.append((packet.pts, packet.pos, bytes(packet), packet.is_keyframe))
            packet.pts, packet.dts = len(packets) - 1, None
        elif packet.dts is not None:  # It repeats a frame, and would end the decoding.
            continue
        for frame in video.codec_context.decode(packet if packet.size else None):
            if frame.is_corrupt or frame.pts is None:
                raise DecodeError(f"frame {shown:,} of the video is damaged")
            shown += 1
            yield frame
    if not shown:
        raise DecodeError("the video has no frames")


@watched
def shorter_side(data: bytes) -> int:
    """That of the first frame."""
    with opened(data) as video:
        first = next(all_frames(video, []))
        return min(first.width, first.height)


def orientation_of(frame: Any) -> int:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 1
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    signs = tuple(int(np.sign(round(number / 2**16, 2))) for number in (a, b, c, d))
    if signs not in _ORIENTATIONS:
        raise DecodeError("the video is to be shown turned by an angle that is no multiple of 90 degrees")
    return _ORIENTATIONS[signs]  # type: ignore[index]


def nanoseconds_of(video: Any, stamps: list[int | None]) -> np.ndarray:
    """When the frames are shown. AVI has no such times, or has them in the order of decoding."""
    if None in stamps:
        return np.rint(np.arange(len(stamps)) * 1e9 / float(video.average_rate or 25)).astype(np.int64)
    return np.rint(np.sort(np.array(stamps)) * float(video.time_base * 10**9)).astype(np.int64)


@watched
def indexed_video(data: bytes) -> VideoIndex:
    """DecodeError if the file is cut or damaged, or if its packets cannot be decoded on their own."""
    packets: list[Any] = []
    shown: list[int] = []
    keys: list[int] = []  # Frames that decoding can start at.
    with opened(data) as video:
        for frame in all_frames(video, packets):
            if not shown:
                stream = _stream_of(video, frame)
                decoder = Decoder(stream)
            is_resized = (frame.height, frame.width) != (stream.height, stream.width)
            if not shown or is_resized or packets[frame.pts][3]:
                needed = [row[2] for row in packets[frame.pts if shown else 0 : frame.pts + 1]]
                if _gives(stream, needed, decoder.rgb_of(frame)):
                    keys.append(len(shown))
                elif not shown:
                    raise DecodeError(f"the video's packets cannot be decoded on their own; {_REMEDY}")
            shown.append(frame.pts)
        times = nanoseconds_of(video, [packets[number][0] for number in shown])
    frames = np.empty(len(shown), FRAME)
    frames["nanoseconds"], frames["packet"], frames["key"] = times, shown, 0
    # In an open GOP, a frame behind a keyframe in the file may be shown before it, and need the one before.
    frames["key"][keys[1:]] = frames["packet"][keys[1:]]
    frames["key"] = np.maximum.accumulate(frames["key"])
    if len(set(shown)) < len(shown) or (frames["key"] > frames["packet"]).any():
        raise DecodeError(f"the video's frames cannot be told apart by their packets; {_REMEDY}")
    places = np.array([_place_of(data, position, packet) for _, position, packet, _ in packets], PACKET)
    return VideoIndex(stream._replace(rate=_steady_rate(times)), frames, places)


def _stream_of(video: Any, first: Any) -> Stream:
    name, extradata = video.codec_context.name, bytes(video.codec_context.extradata or b"")
    if name not in DECODERS:
        raise DecodeError(f"videos in {name} are not kept as they are; {_REMEDY}")
    # With several temporal layers, a higher one may refer to what HEVC calls no reference.
    has_one_layer = name == "hevc" and len(extradata) > 22 and extradata[21] >> 3 & 7 == 1
    colours = int(first.colorspace), int(first.color_range)
    skips = name == "h264" or has_one_layer
    return Stream(name, first.height, first.width, orientation_of(first), *colours, skips, 0, extradata)


def _gives(stream: Stream, packets: list[bytes], pixels: np.ndarray) -> bool:
    """Whether the last of `packets` decodes to `pixels` with no others. A keyframe's flag may lie."""
    with suppress(DecodeError):
        return np.array_equal(Decoder(stream).exactly(packets, [len(packets) - 1])[0], pixels)
    return False


def _place_of(data: bytes, position: int | None, packet: bytes) -> tuple[int, int]:
    start = -1 if position is None else data.find(packet, position, position + len(packet) + _MOST_FRAMING)
    if start < 0:
        raise DecodeError(f"the file holds its packets compressed or in pieces; {_REMEDY}")
    return start, len(packet)


def _steady_rate(nanoseconds: np.ndarray) -> float:
    first, last = nanoseconds[0], nanoseconds[-1]
    is_steady = np.abs(nanoseconds - np.linspace(first, last, len(nanoseconds))).max() <= _STEADY
    return (len(nanoseconds) - 1) * 1e9 / (last - first) if is_steady and last > first else 0
