"""Decoding chosen frames from a video's packets, through PyAV."""

from __future__ import annotations

import os
import struct
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensoryard._native.video import yuv_to_rgb
from tensoryard.errors import CorruptError, DecodeError
from tensoryard.format import address_of
from tensoryard.image import MAX_PIXELS, Encoding, ImageBatch
from tensoryard.storage import Buffer

# The codecs whose packets are kept, by the names of their decoders. Tables store these names.
DECODERS = frozenset(["h264", "hevc", "vp8", "vp9", "libdav1d", "mpeg4", "mjpeg"])
LIMITED_RANGE, FULL_RANGE = 1, 2
# Of red and blue, by FFmpeg's number for the matrix.
_LUMA_WEIGHTS = {1: (0.2126, 0.0722), 4: (0.30, 0.11), 7: (0.212, 0.087), 9: (0.2627, 0.0593)}
_BT601 = (0.299, 0.114)
_HEADER = struct.Struct("<12s6id")

_in_decoder: dict[int, Any] = {}  # By process, since a fork may catch another thread at work.


class Stream(NamedTuple):
    """What a decoder must know beside the packets."""

    decoder: str
    height: int  # As coded.
    width: int
    orientation: int  # As in EXIF.
    matrix: int  # FFmpeg's numbers, which a container may state in place of the packets.
    range: int
    skips: bool  # Whether frames that are marked as no reference are truly none.
    rate: float  # Frames a second, or 0 if that varies.
    extradata: bytes

    @property
    def upright_shape(self) -> tuple[int, int]:
        return (self.width, self.height) if self.orientation >= 5 else (self.height, self.width)

    def packed(self) -> bytes:
        return _HEADER.pack(self.decoder.encode(), *self[1:-1]) + self.extradata

    @staticmethod
    def unpacked(cell: Buffer) -> Stream:
        data = bytes(cell)
        name, *numbers = _HEADER.unpack_from(data.ljust(_HEADER.size, b"\0"))
        values: list[Any] = [name.rstrip(b"\0").decode("latin-1"), *numbers, data[_HEADER.size :]]
        stream = Stream(*values)
        has_size = min(stream.height, stream.width) > 0 and stream.height * stream.width <= MAX_PIXELS
        if stream.decoder not in DECODERS or not has_size or not 1 <= stream.orientation <= 8:
            raise CorruptError(f"a stored video claims to be {stream[:4]}")
        return stream

    def images(self, pixels: Sequence[np.ndarray]) -> ImageBatch:
        """Decoded frames, for the image kernels."""
        addresses = np.array([address_of(each) for each in pixels], np.int64)
        info = self.height, self.width, self.orientation, Encoding.RAW
        return ImageBatch(addresses, 3 * self.height * self.width, info, pixels)


def import_av() -> Any:
    try:
        import av
    except ImportError as error:
        raise ImportError("videos need PyAV: pip install av") from error
    return av


@contextmanager
def decoding_video() -> Iterator[None]:
    try:
        yield
    except import_av().FFmpegError as error:
        raise DecodeError(f"the video cannot be decoded: {error.strerror}") from None


def packet_in_decoder() -> Any:
    """What this process is decoding now, or None. Another thread can tell by it that a decoder is stuck."""
    return _in_decoder.get(os.getpid())


class Decoder:
    """It works on the calling thread alone, and may be used for one run of packets after another."""

    def __init__(self, stream: Stream, allocate: Callable[[int], np.ndarray] | None = None) -> None:
        self._allocate = allocate or partial(np.empty, dtype=np.uint8)
        self._av, self._stream = import_av(), stream
        self._context = context = self._av.CodecContext.create(stream.decoder, "r")
        context.width, context.height, context.thread_count = stream.width, stream.height, 1
        context.extradata = stream.extradata or None
        self._reformatter = self._av.video.reformatter.VideoReformatter()
        # Later versions of PyAV convert on all cores unless they are told, and earlier ones cannot be told.
        self._one_thread = {"threads": 1} if "threads" in self._reformatter.reformat.__doc__ else {}

    def frames(self, packets: Sequence[Buffer], wanted: Container[int]) -> Iterator[tuple[int, np.ndarray]]:
        """The wanted frames as (H, W, 3) RGB, each with the number of its packet. The first is a keyframe."""
        with decoding_video():
            try:
                for number in range(len(packets) + 1):
                    for frame in self._decoded(packets, number, number in wanted):
                        if frame.pts in wanted:
                            yield frame.pts, self.rgb_of(frame)
            finally:
                _in_decoder.pop(os.getpid(), None)
                self._context.flush_buffers()

    def _decoded(self, packets: Sequence[Buffer], number: int, is_wanted: bool) -> list[Any]:
        if number == len(packets):
            return self._context.decode(None)
        packet = self._av.Packet(len(packets[number]))  # With the padding that FFmpeg reads beyond its end.
        packet.update(packets[number])
        packet.pts, _in_decoder[os.getpid()] = number, packet
        if self._stream.skips:
            self._context.skip_frame = "DEFAULT" if is_wanted else "NONREF"
        return self._context.decode(packet)

    def rgb_of(self, frame: Any) -> np.ndarray:
        stream = self._stream
        if (frame.height, frame.width) != (stream.height, stream.width):
            raise DecodeError(
                f"the video's size changes from {stream.width} x {stream.height} to {frame.width} x "
                f"{frame.height}; pack it as ty.Video(encode='fast'), which scales all frames to the first"
            )
        is_full = stream.range == FULL_RANGE or frame.format.name.startswith("yuvj")
        if frame.format.name in ("yuv420p", "yuvj420p") and frame.height % 2 == frame.width % 2 == 0:
            y, u, v = ((np.frombuffer(plane, np.uint8), plane.line_size) for plane in frame.planes)
            pixels = self._allocate(frame.height * frame.width * 3).reshape(frame.height, frame.width, 3)
            yuv_to_rgb(*y, *u, *v, *_LUMA_WEIGHTS.get(stream.matrix, _BT601), is_full, pixels)
            return pixels
        # FFmpeg interpolates the chroma of other forms, so only its conversion gives a plain decode.
        # RGB has no range, but PyAV 15 ignores the matrix unless the two ranges differ.
        frame.colorspace = stream.matrix
        ranges = (FULL_RANGE, LIMITED_RANGE) if is_full else (LIMITED_RANGE, FULL_RANGE)
        rgb = self._reformatter.reformat(
            frame, format="rgb24", src_color_range=ranges[0], dst_color_range=ranges[1], **self._one_thread
        )
        return np.ascontiguousarray(rgb.to_ndarray())

    def exactly(self, packets: Sequence[Buffer], wanted: Sequence[int]) -> list[np.ndarray]:
        """The frames of these packets, which may repeat."""
        found = dict(self.frames(packets, set(wanted)))
        if not found.keys() >= set(wanted):
            raise DecodeError("the decoder left out a frame that it gave when the video was packed")
        return [found[number] for number in wanted]
