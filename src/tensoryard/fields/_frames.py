"""Images that are frames of a video: one in a record, or those of several neighbouring records."""

from __future__ import annotations

import copy
import struct
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from tensoryard.errors import CorruptError, DecodeError, SchemaError
from tensoryard.fields._field import Field, LazyColumn, Strip
from tensoryard.fields._image import EncodedImage, Image
from tensoryard.fields._picture import INFO
from tensoryard.fields._video_decoder import Decoder, Stream
from tensoryard.fields._video_watch import watched
from tensoryard.format import INT64, RESERVED_PREFIX, UINT8, Output, Spans, address_of
from tensoryard.image import ClipBatch, Column, Encoding, ImageBatch, UnreadableSample
from tensoryard.storage import Buffer

_MAGIC = b"TYVF"
_COUNTS = struct.Struct("<4sI")  # The magic, and how many sizes follow: the stream's, then the packets'.


@dataclass(frozen=True)
class CodedFrame:
    """A frame as the packets from its keyframe up to its own, so that it needs no other record."""

    stream: Stream
    packets: Sequence[Buffer]

    def packed(self) -> bytes:
        pieces = [self.stream.packed(), *self.packets]
        sizes = np.array([len(piece) for piece in pieces], "<u4")
        return b"".join([_COUNTS.pack(_MAGIC, len(pieces)), sizes.tobytes(), *pieces])

    @staticmethod
    def unpacked(cell: memoryview) -> CodedFrame:
        count = int.from_bytes(cell[len(_MAGIC) : _COUNTS.size], "little")
        first = _COUNTS.size + 4 * count
        if count < 2 or first > len(cell):
            raise CorruptError(f"a stored frame of {len(cell)} bytes claims {count - 1} packets")
        cuts = np.cumsum([first, *np.frombuffer(cell[_COUNTS.size : first], "<u4").tolist()]).tolist()
        header, *packets = (cell[start:stop] for start, stop in pairwise(cuts))
        return CodedFrame(Stream.unpacked(header), packets)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        """Upright (H, W, 3), for a pack's `map`."""
        pixels = watched(Decoder(self.stream).exactly)(self.packets, [len(self.packets) - 1])
        (image,) = self.stream.images(pixels).render(None)
        return np.asarray(image.permute(1, 2, 0).numpy(), dtype)


class _FrameBatch(ImageBatch):
    """Coded frames are decoded just before the kernels run. Any other images among them are left alone."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._idle: dict[Stream, Decoder] = {}  # Slices share them, and whoever pops one owns it.

    def run(self, programs: Sequence[Any], allocate: Any = None) -> list[Column]:
        cells = Spans(self.sources["data"], self.sources["data_size"], ()).views()
        others = np.flatnonzero(self.sources["info"][:, 3] == Encoding.OTHER).tolist()
        coded = {
            row: CodedFrame.unpacked(cells[row]) for row in others if cells[row][: len(_MAGIC)] == _MAGIC
        }
        if coded and self._only_stacks(programs, coded):
            return [self._stacked(coded, programs[0].size, allocate)]
        decoded, pixels = copy.copy(self), self._decode(coded) if coded else {}
        decoded.sources = sources = self.sources.copy()
        for row, each in pixels.items():
            sources["data"][row], sources["data_size"][row] = address_of(each), each.nbytes
            sources["info"][row, 3] = Encoding.RAW
        return ImageBatch.run(decoded, programs, allocate)

    def _only_stacks(self, programs: Sequence[Any], frames: dict[int, CodedFrame]) -> bool:
        """Whether the kernels would do nothing but copy the frames, as for LeRobot's own training."""
        if len(programs) > 1 or not programs[0].is_copy or self.tiles.steps:
            return False
        forms = {
            ((each.stream.height, each.stream.width), each.stream.orientation) for each in frames.values()
        }
        return len(frames) == len(self) == len(programs[0].sizes) and forms == {(programs[0].size, 1)}

    def _stacked(self, frames: dict[int, CodedFrame], size: tuple[int, int], allocate: Any) -> torch.Tensor:
        stack = (Output(allocate) if allocate else Output()).empty((len(self), *size, 3), UINT8)
        outs = list(stack)
        for row, pixels in self._decode(frames, outs).items():
            if pixels is not outs[row]:
                outs[row][:] = pixels
        return torch.from_numpy(stack).permute(0, 3, 1, 2)

    def _decode(
        self, frames: dict[int, CodedFrame], outs: Sequence[np.ndarray] = ()
    ) -> dict[int, np.ndarray]:
        pixels: dict[int, np.ndarray] = {}
        groups = deque(_sharing_packets(frames))

        @watched
        def decode_all() -> None:
            while groups:
                rows = groups[0]
                stream, packets = frames[rows[0]].stream, frames[rows[0]].packets
                decoder = self._idle.pop(stream, None) or Decoder(stream)
                wanted = [len(frames[row].packets) - 1 for row in rows]
                its_outs = [outs[row] for row in rows] if outs else []
                pixels.update(zip(rows, decoder.exactly(packets, wanted, its_outs)))
                self._idle[stream] = decoder
                groups.popleft()

        try:
            decode_all()
        except DecodeError as error:
            raise UnreadableSample(groups[0][0] // self.tiles.each, str(error)) from None
        return pixels


def _sharing_packets(frames: dict[int, CodedFrame]) -> list[list[int]]:
    """Groups of rows. The packets of a group's first frame start with those of each of the others."""
    groups: list[list[int]] = []
    by_start: dict[tuple[Any, ...], list[int]] = {}
    for row in sorted(frames, key=lambda row: -len(frames[row].packets)):
        run = frames[row].stream, *map(bytes, frames[row].packets)
        if run not in by_start:
            groups.append([])
            by_start.update((run[:stop], groups[-1]) for stop in range(2, len(run) + 1))
        by_start[run].append(row)
    return groups


@dataclass(frozen=True, repr=False)
class Frame(Image):
    """An `Image` that keeps a video's frame as its packets. It takes any other image too."""

    endings = frozenset()
    feature = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.encode or self.max_side or self.keeps_bands:
            raise SchemaError("frames that are encoded anew are images; give them the type ty.Image(...)")

    def __repr__(self) -> str:
        return type(self).__name__ + super().__repr__().removeprefix("Image")

    @classmethod
    def recognises(cls, data: bytes) -> bool:
        return False

    @property
    def holds_gil(self) -> bool:
        return True

    def with_options(self, **options: Any) -> Field:
        image = Image().with_options(**options)
        return self if image == Image() else image

    def encoded(self, value: Any) -> EncodedImage:
        if not isinstance(value, CodedFrame):
            return super().encoded(value)
        stream, shape = value.stream, value.stream.upright_shape
        if self.size not in (None, shape) and not self.size_inferred:
            raise SchemaError(f"the frame's (height, width) is {shape}, and the schema says {self.size}")
        info = INFO.pack(stream.height, stream.width, stream.orientation, Encoding.OTHER)
        return EncodedImage([value.packed(), info, b""], shape, shape)

    def verbatim_parts(self, value: Any) -> Sequence[Any]:
        return value.packets if isinstance(value, CodedFrame) else [value]

    def stored_file(self, cells: Sequence[memoryview]) -> bytes | None:
        return None if cells[0][: len(_MAGIC)] == _MAGIC else super().stored_file(cells)

    def common_with(self, other: Field) -> Field | None:
        if type(other) not in (Frame, Image) or other.decoded_dtype is None:
            return None
        return Frame(self.size if self.decoded_shape == other.decoded_shape else None)

    def batch_of(self, spans: Sequence[Spans]) -> ImageBatch:
        data, info = spans[0], self.info(spans[1:], len(spans[0]))
        return _FrameBatch(data.addresses, data.sizes, info, spans, (spans[2].addresses, spans[2].sizes))


@dataclass(frozen=True, repr=False)
class Frames(Frame):
    """`count` images of one size in each record, as `ty.windows` gives them. Steps draw once for them all.

    A cell holds their cells one after the other, and a fourth strip has each one's bytes and INFO.
    """

    count: int = 1
    coded: bool = False  # Whether they may be frames of a video.

    @property
    def holds_gil(self) -> bool:
        return self.coded

    @property
    def decoded_shape(self) -> tuple[int | None, ...]:
        return self.count, *super().decoded_shape

    def strips(self, name: str) -> list[Strip]:
        return [*super().strips(name), Strip(f"{RESERVED_PREFIX}frames/{name}", INT64, (self.count, 5))]

    def with_options(self, **options: Any) -> Field:
        return self

    def encoded(self, value: Any) -> EncodedImage:
        raise SchemaError("windows of images cannot be put; store the images, and make the windows anew")

    def stored_file(self, cells: Sequence[memoryview]) -> None:
        return None

    def to_arrow(self, column: LazyColumn) -> Any:
        raise SchemaError("windows of images have no Arrow form; export the table that they are made of")

    def describe(self, value: torch.Tensor) -> str:
        return f"{len(value)} frames of {super().describe(value)}"

    def picture_of(self, value: torch.Tensor) -> np.ndarray:
        return super().picture_of(value[-1])

    def common_with(self, other: Field) -> Field | None:
        if not isinstance(other, Frames) or other.count != self.count:
            return None
        return replace(
            self, size=self.size if self.size == other.size else None, coded=self.coded or other.coded
        )

    def batch_of(self, spans: Sequence[Spans]) -> ImageBatch:
        data, table = spans[0], np.empty((len(spans[0]), self.count, 5), np.int64)
        Spans(spans[3].addresses, self.count * 40, ()).gather(table)
        sizes = table[..., 0]
        if (sizes < 0).any() or (sizes.sum(1) != data.sizes).any():
            raise CorruptError("a stored window of images is malformed")
        addresses = data.addresses[:, None] + sizes.cumsum(1) - sizes
        frames = _FrameBatch(addresses.ravel(), sizes.ravel(), table[..., 1:].reshape(-1, 4), spans)
        shapes = frames.sizes.reshape(len(table), self.count, 2)[..., ::-1]

        def frames_of(row: int) -> ImageBatch:
            if (shapes[row] != shapes[row, 0]).any():
                raise DecodeError(f"the images of its window have different sizes, {shapes[row].tolist()}")
            return frames[row * self.count : (row + 1) * self.count]

        return ClipBatch(data.addresses, shapes[:, 0], self.count, frames_of)
