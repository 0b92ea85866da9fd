"""Decoding chosen frames from a video's packets, through PyAV."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from tensoryard._native.video import yuv_to_rgb
from tensoryard.errors import CorruptError, DecodeError
from tensoryard.fields._video_watch import note_progress
from tensoryard.format import address_of
from tensoryard.image import MAX_PIXELS, Encoding, ImageBatch
from tensoryard.runtime import BufferPool
from tensoryard.storage import Buffer

# The codecs whose packets are kept, by the names of their decoders. Tables store these names.
DECODERS = frozenset(["h264", "hevc", "vp8", "vp9", "libdav1d", "mpeg4", "mjpeg"])
LIMITED_RANGE, FULL_RANGE = 1, 2
# Of red and blue, by FFmpeg's number for the matrix.
_LUMA_WEIGHTS = {1: (0.2126, 0.0722), 4: (0.30, 0.11), 7: (0.212, 0.087), 9: (0.2627, 0.0593)}
_BT601 = (0.299, 0.114)
_HEADER = struct.Struct("<12s6id")
_POOLED_BYTES = 128 << 10  # The heap recycles smaller blocks by itself.

_buffers = BufferPool()


class _Chroma(NamedTuple):
    is_half_wide: bool
    is_half_high: bool

    def divides(self, width: int, height: int) -> bool:
        return not (self.is_half_wide and width % 2) and not (self.is_half_high and height % 2)


# Of the formats that our kernel converts, by FFmpeg's names without their "yuv" or "yuvj".
_CHROMAS = {"420p": _Chroma(True, True), "422p": _Chroma(True, False), "444p": _Chroma(False, False)}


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


def _new_pixels(height: int, width: int) -> np.ndarray:
    """Fresh pages would cost more than converting a frame into them."""
    size = height * width * 3
    data = _buffers.take(size) if size >= _POOLED_BYTES else np.empty(size, np.uint8)
    return data.reshape(height, width, 3)


class Decoder:
    """It works on the calling thread, which must be `watched`, and takes one run of packets after another."""

    def __init__(self, stream: Stream) -> None:
        self._av, self._stream = import_av(), stream
        self._context = context = self._av.CodecContext.create(stream.decoder, "r")
        context.width, context.height, context.thread_count = stream.width, stream.height, 1
        context.extradata = stream.extradata or None
        self._reformatter = self._av.video.reformatter.VideoReformatter()
        # Later versions of PyAV convert on all cores unless they are told, and earlier ones cannot be told.
        self._one_thread = {"threads": 1} if "threads" in self._reformatter.reformat.__doc__ else {}

    def frames(
        self, packets: Sequence[Buffer], wanted: Mapping[int, np.ndarray | None]
    ) -> Iterator[tuple[int, np.ndarray]]:
        """The wanted frames as (H, W, 3) RGB, each with the number of its packet. The first is a keyframe.

        `wanted` has those numbers, each with an array that its frame may be written to, or with None.
        """
        with decoding_video():
            try:
                for number in range(len(packets) + 1):
                    note_progress()
                    for frame in self._decoded(packets, number, number in wanted):
                        if frame.pts in wanted:
                            yield frame.pts, self.rgb_of(frame, wanted[frame.pts])
            finally:
                self._context.flush_buffers()

    def _decoded(self, packets: Sequence[Buffer], number: int, is_wanted: bool) -> list[Any]:
        if number == len(packets):
            return self._context.decode(None)
        packet = self._av.Packet(len(packets[number]))  # With the padding that FFmpeg reads beyond its end.
        packet.update(packets[number])
        packet.pts = number
        if self._stream.skips:
            self._context.skip_frame = "DEFAULT" if is_wanted else "NONREF"
        return self._context.decode(packet)

    def rgb_of(self, frame: Any, out: np.ndarray | None = None) -> np.ndarray:
        stream = self._stream
        if (frame.height, frame.width) != (stream.height, stream.width):
            raise DecodeError(
                f"the video's size changes from {stream.width} x {stream.height} to {frame.width} x "
                f"{frame.height}; pack it as ty.Video(encode='fast'), which scales all frames to the first"
            )
        name = frame.format.name
        is_full = stream.range == FULL_RANGE or name.startswith("yuvj")
        chroma = _CHROMAS.get(name.removeprefix("yuv").removeprefix("j"))
        if chroma and chroma.divides(frame.width, frame.height):
            y, u, v = ((np.frombuffer(plane, np.uint8), plane.line_size) for plane in frame.planes)
            pixels = _new_pixels(frame.height, frame.width) if out is None else out
            weights = _LUMA_WEIGHTS.get(stream.matrix, _BT601)
            yuv_to_rgb(*y, *u, *v, *chroma, *weights, is_full, pixels)
            return pixels
        # FFmpeg interpolates the chroma of other forms, and each release in its own way, so only its
        # conversion gives a plain decode.
        # RGB has no range, but PyAV 15 ignores the matrix unless the two ranges differ.
        frame.colorspace = stream.matrix
        ranges = (FULL_RANGE, LIMITED_RANGE) if is_full else (LIMITED_RANGE, FULL_RANGE)
        rgb = self._reformatter.reformat(
            frame, format="rgb24", src_color_range=ranges[0], dst_color_range=ranges[1], **self._one_thread
        )
        return np.ascontiguousarray(rgb.to_ndarray())

    def exactly(
        self, packets: Sequence[Buffer], wanted: Sequence[int], outs: Sequence[np.ndarray] = ()
    ) -> list[np.ndarray]:
        """The frames of these packets, which may repeat. They may come back in their `outs`."""
        found = dict(self.frames(packets, dict(zip_longest(wanted, outs))))
        if not found.keys() >= set(wanted):
            raise DecodeError("the decoder left out a frame that it gave when the video was packed")
        return [found[number] for number in wanted]
