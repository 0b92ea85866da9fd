"""The field type for videos."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import torch

from tensoryard.errors import CorruptError, DecodeError, SchemaError
from tensoryard.fields._arrow import arrow_files
from tensoryard.fields._field import Field, FileField, LazyColumn, Outline, Strip, naming, spans_of
from tensoryard.fields._image import Image
from tensoryard.fields._pieces import read_pieces
from tensoryard.fields._video_containers import container_of
from tensoryard.fields._video_decoder import Decoder, Stream
from tensoryard.fields._video_encoder import encoded_fast
from tensoryard.fields._video_file import FRAME, PACKET, indexed_video, shorter_side
from tensoryard.fields._video_watch import watched
from tensoryard.format import INT64, RESERVED_PREFIX, UINT8, DType, Output, Spans
from tensoryard.image import ClipBatch, Column, ImageBatch, UnreadableSample
from tensoryard.storage import Buffer

_INFO = struct.Struct("<3q")  # Frames, and the upright height and width.
_MOST_BYTES = 8 << 30  # Of all of a video's frames, decoded.
_NEAR = 4096  # Rows of the index that are at most so many bytes apart are fetched together.
_VIDEO_BRANDS = (b"isom", b"iso4", b"iso5", b"iso6", b"mp41", b"mp42", b"avc1", b"qt  ", b"M4V ")


@dataclass(frozen=True, repr=False)
class Video(FileField):
    """A field of videos. `T.Clip` takes some frames of each; without it all come out, as uint8 (T, 3, H, W).

    It takes the bytes or the path of an MP4, MOV, Matroska, WebM or AVI file, which is checked in full and
    kept byte for byte, with an index of its packets. Videos need PyAV: `pip install av`.

    Args:
        encode: "fast" stores H.264 that is laid out for clips, which is lossy and decodes several times as
            fast.
        short_side: Shrink videos whose shorter side is longer. They are encoded as with "fast".

    Example:
        schema = {"video": ty.Video(encode="fast", short_side=256), "label": ty.Array("int64")}
    """

    encode: Literal["fast"] | None = None
    short_side: int | None = None

    endings = frozenset([".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi"])
    feature = "Video"
    encodings = ("fast",)

    def __post_init__(self) -> None:
        if self.encode not in (None, *self.encodings):
            raise SchemaError(f"encode must be 'fast' or None; got {self.encode!r}")
        if self.short_side is not None and (type(self.short_side) is not int or self.short_side < 2):
            raise SchemaError(f"short_side must be an integer from 2 up; got {self.short_side!r}")

    def __repr__(self) -> str:
        return f"Video({', '.join(f'{name}={value!r}' for name, value in self.options().items() if value)})"

    @classmethod
    def recognises(cls, data: bytes) -> bool:
        container = container_of(data)
        return container in ("matroska", "avi") or (container == "mp4" and data[8:12] in _VIDEO_BRANDS)

    @property
    def holds_gil(self) -> bool:
        return True  # PyAV takes it for every packet.

    @property
    def per_frame(self) -> Field:
        return Image()

    @property
    def ranged_strips(self) -> tuple[int, ...]:
        return 0, 3

    @property
    def decoded_shape(self) -> tuple[int | None, ...]:
        return None, 3, None, None

    @property
    def decoded_dtype(self) -> DType:
        return UINT8

    def strips(self, name: str) -> list[Strip]:
        return [
            Strip(name, UINT8, None),
            Strip(f"{RESERVED_PREFIX}video/{name}", INT64, (3,)),
            Strip(f"{RESERVED_PREFIX}stream/{name}", UINT8, None),
            Strip(f"{RESERVED_PREFIX}packets/{name}", UINT8, None),
        ]

    def to_cells(self, value: Any) -> Sequence[Buffer]:
        if isinstance(value, str | os.PathLike):
            with naming(os.fsdecode(value)):
                return self.to_cells(Path(value).read_bytes())
        if not isinstance(value, bytes | bytearray | memoryview):
            raise SchemaError(f"a video is a file's bytes or path; got {type(value).__name__}")
        data = bytes(value)
        if self.encode or (self.short_side and shorter_side(data) > self.short_side):
            data = encoded_fast(data, self.short_side)
        index = indexed_video(data)
        info = _INFO.pack(len(index.frames), *index.stream.upright_shape)
        return data, info, index.stream.packed(), index.frames.tobytes() + index.packets.tobytes()

    def from_cells(self, cells: Sequence[memoryview]) -> torch.Tensor:
        return self.lazy_column(spans_of(cells), np.zeros(1, np.int64)).decode(Output())[0]

    def lazy_column(self, spans: Sequence[Spans], ids: np.ndarray) -> VideoColumn:
        return VideoColumn(self, spans, ids)

    def lengths(self, outline: Outline) -> np.ndarray:
        return outline.rows(1)[:, 0]

    def sizes(self, outline: Outline) -> np.ndarray:
        return outline.rows(1)[:, 1:]

    def describe(self, value: torch.Tensor) -> str:
        return f"{len(value):,} frames of {value.shape[-1]} x {value.shape[-2]} pixels"

    def picture_of(self, value: torch.Tensor) -> np.ndarray:
        return value[len(value) // 2].permute(1, 2, 0).numpy()

    def stored_file(self, cells: Sequence[memoryview]) -> bytes:
        return bytes(cells[0])

    def to_arrow(self, column: LazyColumn) -> Any:
        return arrow_files(cast("list[bytes]", column.stored(Output())))

    def can_keep(self, other: Field, cells: Sequence[memoryview]) -> bool:
        return self == other or (isinstance(other, Video) and self == Video())

    def common_with(self, other: Field) -> Field | None:
        if not isinstance(other, Video):
            return None
        return self if self == other else Video()


class _Run(NamedTuple):
    """Packets that are decoded in one go, from a keyframe on."""

    data: memoryview  # The piece of the file that they lie in.
    places: np.ndarray  # Of PACKET.
    wanted: list[int]  # Their numbers in the run, as the frames are shown.

    def frames(self, decoder: Decoder) -> list[np.ndarray]:
        cuts = zip((self.places["start"] - self.places["start"].min()).tolist(), self.places["size"].tolist())
        return decoder.exactly([self.data[start : start + size] for start, size in cuts], self.wanted)


class VideoColumn(LazyColumn):
    """The files and their indexes may still lie in storage, and only the pieces that are needed are read."""

    def info(self) -> np.ndarray:
        """Rows of (frames, height, width)."""
        info = self.spans[1].gather(np.empty((len(self), 3), np.int64))
        if len(info) and info.min() <= 0:
            raise CorruptError(f"a stored video claims {info[info.min(1).argmin()].tolist()} as its shape")
        return info

    def streams(self) -> list[Stream]:
        return list(map(Stream.unpacked, self.spans[2].views()))

    def seconds(self, row: int) -> np.ndarray:
        """When each frame of one video is shown."""
        count = self[row : row + 1].info()[:, 0]
        piece = _pieces(self.spans[3], np.array([row]), np.array([0]), count * FRAME.itemsize)
        nanoseconds = np.frombuffer(piece.views()[0], FRAME)["nanoseconds"]
        return (nanoseconds - nanoseconds[0]) / 1e9

    def clips(self, numbers: np.ndarray) -> ImageBatch:
        """A row of rising `numbers` of frames for each video. They are fetched now, and decoded later."""
        streams, info = self.streams(), self.info()
        runs, fetched = self._runs(numbers, info[:, 0])

        @watched
        def frames_of(row: int, alive: Spans = fetched) -> ImageBatch:
            decoder = Decoder(streams[row])
            return streams[row].images([pixels for run in runs[row] for pixels in run.frames(decoder)])

        return ClipBatch(self.spans[1].addresses, info[:, 1:], numbers.shape[1], frames_of)

    def _runs(self, numbers: np.ndarray, counts: np.ndarray) -> tuple[list[list[_Run]], Spans]:
        """In three requests for all videos: the frames' rows, their packets' rows, and the packets."""
        frames = self._frame_rows(numbers)
        keys, packets = frames["key"], frames["packet"]
        if ((keys < 0) | (keys > packets)).any() or (np.diff(keys) < 0).any():
            raise CorruptError("the index of a stored video is malformed")
        # A frame starts a new run unless its keyframe is among the packets so far, or comes next.
        is_first = np.ones(numbers.shape, np.bool_)
        is_first[:, 1:] = keys[:, 1:] > np.maximum.accumulate(packets, 1)[:, :-1] + 1
        starts = np.flatnonzero(is_first)
        rows, firsts = starts // numbers.shape[1], keys.ravel()[starts]
        lengths = np.maximum.reduceat(packets.ravel(), starts) + 1 - firsts
        at = counts[rows] * FRAME.itemsize + firsts * PACKET.itemsize
        tables = _pieces(self.spans[3], rows, at, lengths * PACKET.itemsize)
        places = [np.frombuffer(view, PACKET).copy() for view in tables.views()]
        begins = np.array([each["start"].min() for each in places])
        ends = np.array([(each["start"] + each["size"]).max() for each in places])
        fetched = _pieces(self.spans[0], rows, begins, ends - begins)
        runs: list[list[_Run]] = [[] for _ in range(len(self))]
        wanted = np.split(packets.ravel(), starts[1:])
        for number, view in enumerate(fetched.views()):
            runs[rows[number]].append(_Run(view, places[number], (wanted[number] - firsts[number]).tolist()))
        return runs, fetched

    def _frame_rows(self, numbers: np.ndarray) -> np.ndarray:
        places, size = numbers * FRAME.itemsize, FRAME.itemsize
        is_first = np.ones(numbers.shape, np.bool_)
        is_first[:, 1:] = np.diff(places) > _NEAR
        starts, places = np.flatnonzero(is_first), places.ravel()
        firsts = places[starts]
        sizes = np.maximum.reduceat(places, starts) + size - firsts
        pieces, which = (
            _pieces(self.spans[3], starts // numbers.shape[1], firsts, sizes),
            is_first.cumsum() - 1,
        )
        rows = Spans(pieces.addresses[which] + places - firsts[which], size, [pieces])
        return rows.gather(np.empty(numbers.shape, FRAME))

    def decode(self, output: Output) -> Column:
        return list(self._whole_videos())

    def _whole_videos(self) -> Iterator[torch.Tensor]:
        for row, (count, height, width) in enumerate(self.info().tolist()):
            if count * 3 * height * width > _MOST_BYTES:
                raise UnreadableSample(
                    row,
                    f"its {count:,} frames of {width} x {height} take over {_MOST_BYTES >> 30} GiB; take "
                    "some of them with T.Clip",
                )
            try:
                yield self[row : row + 1].clips(np.arange(count)[None]).render(None)[0]
            except DecodeError as error:
                raise UnreadableSample(row, str(error)) from None

    def __getitem__(self, rows: slice | np.ndarray) -> VideoColumn:
        return cast(VideoColumn, super().__getitem__(rows))

    def stored(self, output: Output) -> list[bytes]:
        return [bytes(view) for view in self.spans[0].views()]


def _pieces(cells: Any, rows: np.ndarray, firsts: np.ndarray, sizes: np.ndarray) -> Spans:
    """`sizes` bytes from `firsts` on, of the `rows` of `cells`, which are in memory or still unread."""
    cells = cells[rows]
    if ((firsts < 0) | (sizes <= 0) | (firsts > cells.sizes - sizes)).any():
        raise CorruptError("the index of a stored video points outside of it")
    return read_pieces(cells, firsts, sizes)
