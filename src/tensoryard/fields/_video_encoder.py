"""Encoding a video anew, so that any clip of it is quick to decode."""

from __future__ import annotations

import io
from fractions import Fraction
from typing import Any

from tensoryard.fields._video_decoder import FULL_RANGE, LIMITED_RANGE, import_av
from tensoryard.fields._video_file import all_frames, opened, orientation_of
from tensoryard.fields._video_watch import watched

# Short closed GOPs, in which three frames of four are no reference and can be skipped.
_X264 = {
    "crf": "20",
    "preset": "veryfast",
    "tune": "fastdecode",
    "x264-params": "keyint=16:bframes=3:b-adapt=0:b-pyramid=none:scenecut=0",
}
_TICK = Fraction(1, 90_000)
_BT601 = 6
_TURNS: dict[int, list[tuple[str, str | None]]] = {
    1: [],
    2: [("hflip", None)],
    3: [("hflip", None), ("vflip", None)],
    4: [("vflip", None)],
    5: [("transpose", "cclock_flip")],
    6: [("transpose", "clock")],
    7: [("transpose", "clock_flip")],
    8: [("transpose", "cclock")],
}


@watched
def encoded_fast(data: bytes, short_side: int | None) -> bytes:
    """An upright MP4 of 8-bit H.264 with the same frames at the same times, and no sound."""
    av, file = import_av(), io.BytesIO()
    packets: list[Any] = []
    with opened(data) as video, av.open(file, "w", format="mp4") as output:
        rate, last_tick, first_time = video.average_rate or Fraction(25), -1, None
        has_times = video.container.format.name != "avi"
        for number, frame in enumerate(all_frames(video, packets)):
            stamp = packets[frame.pts][0]
            time = stamp * video.time_base if has_times and stamp is not None else number / rate
            if first_time is None:
                first_time, scaler = time, _Scaler(frame, short_side)
                stream = scaler.add_stream(output, rate)
            last_tick = max(round((time - first_time) / _TICK), last_tick + 1)
            frame = scaler.scaled(frame)
            frame.pts, frame.time_base, frame.pict_type = last_tick, _TICK, 0
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return file.getvalue()


class _Scaler:
    """Turns frames upright and brings them to one size and format, keeping their matrix and range."""

    def __init__(self, first: Any, short_side: int | None) -> None:
        self._orientation = orientation_of(first)
        sides: tuple[int, ...] = (
            (first.height, first.width) if self._orientation >= 5 else (first.width, first.height)
        )
        if short_side and min(sides) > short_side:
            longer = 2 * round(max(sides) * short_side / min(sides) / 2)
            sides = tuple(short_side if side == min(sides) else longer for side in sides)
        self._width, self._height = sides
        self._format = "yuv444p" if self._width % 2 or self._height % 2 else "yuv420p"
        is_rgb = first.format.is_rgb or first.format.has_palette
        self._matrix = _BT601 if is_rgb else int(first.colorspace)
        self._range = FULL_RANGE if first.color_range == FULL_RANGE and not is_rgb else LIMITED_RANGE
        self._scale = f"{self._width}:{self._height}:threads=1:flags=bicubic:out_range={self._range}"
        self._scale += ":out_color_matrix=bt601" if is_rgb else ""
        self._graphs: dict[tuple[Any, ...], Any] = {}

    def add_stream(self, output: Any, rate: Fraction) -> Any:
        stream = output.add_stream("libx264", rate, _X264)
        stream.width, stream.height, stream.pix_fmt = self._width, self._height, self._format
        stream.time_base = stream.codec_context.time_base = _TICK
        stream.codec_context.colorspace, stream.codec_context.color_range = self._matrix, self._range
        stream.codec_context.thread_count = 1  # So that the bytes do not depend on the cores.
        return stream

    def scaled(self, frame: Any) -> Any:
        form = frame.width, frame.height, frame.format.name, int(frame.colorspace), int(frame.color_range)
        if form not in self._graphs:
            graph = import_av().filter.Graph()
            source = "video_size={}x{}:pix_fmt={}:colorspace={}:range={}:time_base=1/1".format(*form)
            steps = [("buffer", source), *_TURNS[self._orientation], ("scale", self._scale)]
            steps += [("format", self._format), ("buffersink", None)]
            graph.link_nodes(*(graph.add(*step) for step in steps)).configure()
            self._graphs = {form: graph}
        self._graphs[form].push(frame)
        return self._graphs[form].pull()
