"""Robot episodes in LeRobot's layout, version 3."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from tensoryard.errors import DecodeError, SchemaError
from tensoryard.fields import (
    Array,
    CodedFrame,
    Field,
    Frame,
    Image,
    Schema,
    Text,
    VideoIndex,
    indexed_video,
    naming,
)
from tensoryard.packing.sources._sink import Sink
from tensoryard.packing.sources._source import About, Choices, Described, Source
from tensoryard.packing.sources._values import check_fields
from tensoryard.storage import Buffer, File, Location, open_storage, walk
from tensoryard.table import Located

_MOST_PACKETS = 6  # For a frame, on average: a keyframe on every tenth frame is just within it.
_TOLERANCE = 1e-4  # Seconds between a row's time and its frame's, as in LeRobot.


@dataclass(frozen=True)
class LeRobot(Described):
    """A record for each frame of a LeRobot dataset of version 3, with its columns, `task` and its cameras.

    Cameras come out as images, and are stored as their video's packets. The table's metadata has "fps",
    "features" and "stats".

    Args:
        path: The folder that holds meta, data and videos.

    Example:
        table = ty.pack(ty.sources.LeRobot("pick-and-place"), "pick-and-place.ty")
    """

    path: Location

    def open(self, choices: Choices) -> Source:
        return LeRobotSource(self.location, choices)


class _Episode(NamedTuple):
    number: int
    length: int
    data: str  # The name of the file with its rows.
    videos: dict[str, tuple[str, float]]  # For each camera, its file and the second at which it starts there.

    @property
    def files(self) -> list[str]:
        return [name for name, _ in self.videos.values()] or [self.data]


class LeRobotSource(Source):
    def __init__(self, folder: str, choices: Choices) -> None:
        if choices.classes is not None:
            raise ValueError("a LeRobot dataset has no classes")
        storage = open_storage(folder)
        self._folder, self._files = folder, {file.name: file for file in walk(storage)}
        self._in_place = choices.in_place
        info = self._json("meta/info.json")
        if not str(version := info.get("codebase_version")).startswith("v3."):
            raise SchemaError(
                f"{folder} is of LeRobot's version {version}; convert it to version 3 with LeRobot's script "
                "convert_dataset_v21_to_v30"
            )
        try:
            self._features = info["features"]
            self._cameras = [name for name, each in self._features.items() if each["dtype"] == "video"]
            self._episodes = self._listed_episodes(info)
            metadata = {"fps": info["fps"], "features": self._features}
            self._schema = {name: _field_of(name, each) for name, each in self._features.items()}
        except KeyError as error:
            raise SchemaError(f"the files in {folder}/meta lack {error}") from None
        self._tasks = self._task_texts()
        if "meta/stats.json" in self._files:
            metadata["stats"] = self._json("meta/stats.json")
        self.about = About(
            "LeRobot",
            inputs=sum(episode.length for episode in self._episodes),
            files=[
                file for name, file in self._files.items() if name.endswith((".parquet", ".mp4", ".json"))
            ],
            metadata=metadata,
            details={"episodes": len(self._episodes), "cameras": self._cameras},
            is_typed=True,
            is_fork_safe=storage.is_fork_safe,
        )

    def _file(self, name: str) -> File:
        if name not in self._files:
            raise FileNotFoundError(f"the LeRobot dataset {self._folder} has no file {name}")
        return self._files[name]

    def _json(self, name: str) -> Any:
        """Statistics may hold NaN, which a manifest cannot, and which becomes None."""
        with self._file(name).open() as file:
            try:
                return json.load(file, parse_constant=lambda _: None)
            except ValueError as error:
                raise DecodeError(f"{name} is no JSON: {error}") from None

    def _parquet(self, name: str, is_wanted: Callable[[str], bool] = bool) -> Any:
        try:
            import pyarrow.parquet
        except ImportError as error:
            raise ImportError("reading LeRobot's datasets needs pyarrow: pip install pyarrow") from error
        with self._file(name).open() as file:
            try:
                parquet = pyarrow.parquet.ParquetFile(file)
                return parquet.read(list(filter(is_wanted, parquet.schema_arrow.names)), use_threads=False)
            except (pyarrow.ArrowException, OSError) as error:
                raise DecodeError(f"{name} cannot be read: {error}") from None

    def _task_texts(self) -> list[str]:
        """They are the index of a pandas frame, which older datasets left unnamed."""
        tasks = self._parquet("meta/tasks.parquet", lambda name: name in ("task", "__index_level_0__"))
        if not tasks.num_columns:
            raise SchemaError("meta/tasks.parquet has no column of tasks")
        return tasks.column(0).to_pylist()

    def _listed_episodes(self, info: Mapping[str, Any]) -> list[_Episode]:
        def path(template: str, row: Mapping[str, Any], prefix: str, **names: str) -> str:
            numbers = {name: row[f"{prefix}/{name}"] for name in ("chunk_index", "file_index")}
            return info[template].format(**numbers, **names)

        episodes = []
        for name in self._files:
            if not (name.startswith("meta/episodes/") and name.endswith(".parquet")):
                continue
            for row in self._parquet(name, lambda column: not column.startswith("stats/")).to_pylist():
                videos = {
                    key: (
                        path("video_path", row, f"videos/{key}", video_key=key),
                        row[f"videos/{key}/from_timestamp"],
                    )
                    for key in self._cameras
                }
                episodes.append(
                    _Episode(row["episode_index"], row["length"], path("data_path", row, "data"), videos)
                )
        if len(episodes) != info["total_episodes"]:
            raise SchemaError(
                f"meta/info.json counts {info['total_episodes']} episodes, and meta/episodes lists "
                f"{len(episodes)}; is the dataset whole?"
            )
        for number, count in Counter(episode.number for episode in episodes).most_common(1):
            if count > 1:
                raise SchemaError(f"meta/episodes lists episode {number} {count} times")
        return sorted(episodes, key=lambda episode: episode.number)

    def infer_schema(self) -> Schema:
        return self._schema | {"task": Text()}

    def pieces(self, schema: Schema) -> Iterable[list[_Episode]]:
        """A piece decodes its videos in full, so it has all episodes of one file of the first camera."""
        check_fields(self.infer_schema(), schema)
        for name in self._cameras:
            if name in schema and _is_depth(self._features[name]):
                raise SchemaError(
                    f"{name!r} is a video of depths, which RGB would lose; leave it out with fields="
                )
        return [list(some) for _, some in groupby(self._episodes, lambda episode: episode.files[0])]

    def read(self, piece: list[_Episode], sink: Sink) -> None:
        opened: dict[str, tuple[str, Any]] = {}  # The latest file of each camera, and that of the rows.

        def latest(kind: str, name: str, read: Callable[[str], Any]) -> Any:
            if opened.get(kind, [""])[0] != name:
                try:
                    opened[kind] = name, read(name)
                except (DecodeError, FileNotFoundError) as error:
                    opened[kind] = name, error
            if isinstance(content := opened[kind][1], Exception):
                raise type(content)(*content.args)
            return content

        for episode in piece:
            try:
                columns = self._columns(episode, sink.schema, latest)
            except (SchemaError, DecodeError, FileNotFoundError) as error:
                sink.reject(f"episode {episode.number}", error)  # All of it, or windows would span the gap.
                continue
            sink.put_columns(f"episode {episode.number}, frame", range(episode.length), columns)

    def _video(self, name: str) -> tuple[bytes, VideoIndex]:
        with self._file(name).open() as file, naming(name):
            return (data := file.read()), indexed_video(data)

    def _columns(self, episode: _Episode, schema: Schema, latest: Callable[..., Any]) -> dict[str, Any]:
        table = latest("", episode.data, self._parquet)
        needed = {"episode_index", "timestamp", "task_index", *self._features} - set(self._cameras)
        if missing := sorted(needed - set(table.column_names)):
            raise SchemaError(f"{episode.data} lacks the columns {missing}")
        rows = table.take(np.flatnonzero(table["episode_index"].to_numpy() == episode.number))
        if len(rows) != episode.length:
            raise SchemaError(f"it lists {episode.length} frames, and {episode.data} has {len(rows)} of them")
        columns: dict[str, Any] = {}
        for name, field in schema.items():
            if name in episode.videos:
                file, start = episode.videos[name]
                data, index = latest(name, file, self._video)
                frames = _frames_at(index, start, rows["timestamp"].to_numpy(), file)
                if isinstance(field.leaf, Frame):
                    _check_short_runs(index, frames, name)
                    columns[name] = [
                        partial(self._coded_frame, file, data, index, number) for number in frames
                    ]
                else:
                    pictures = index.frames_in_order(data)
                    columns[name] = [partial(pictures, number) for number in frames]
            elif name == "task" and name not in self._features:
                columns[name] = [self._task(number) for number in rows["task_index"].to_pylist()]
            elif isinstance(self._schema[name], Image):
                columns[name] = [(value or {}).get("bytes") for value in rows[name].to_pylist()]
            else:
                columns[name] = _values_of(rows[name].to_pylist(), self._schema[name])
        return columns

    def _coded_frame(self, file: str, data: bytes, index: VideoIndex, number: int) -> CodedFrame:
        packets: Sequence[Buffer] = index.packets_for(number, data)
        if self._in_place:
            where, starts = self._file(file).where, index.places_for(number)["start"].tolist()
            packets = [Located.at(each, where, start, len(data)) for each, start in zip(packets, starts)]
        return CodedFrame(index.stream._replace(rate=0), packets)

    def _task(self, number: Any) -> str:
        if type(number) is not int or not 0 <= number < len(self._tasks):
            raise SchemaError(f"it has the task_index {number}, and there are {len(self._tasks)} tasks")
        return self._tasks[number]


def _field_of(name: str, feature: Mapping[str, Any]) -> Field:
    dtype, shape = feature["dtype"], tuple(feature["shape"])
    if dtype in ("video", "image"):
        return Frame() if dtype == "video" else Image(pixels="native" if _is_depth(feature) else None)
    with naming(f"the feature {name!r}"):
        return Text() if dtype == "string" else Array(dtype, () if shape == (1,) else shape)


def _is_depth(feature: Mapping[str, Any]) -> bool:
    notes = feature.get("info") or {}
    return bool(notes.get("is_depth_map") or notes.get("video.is_depth_map"))


def _values_of(values: list[Any], field: Field) -> list[Any]:
    """A feature of the shape [1] is a number, though some datasets store lists of one."""
    if field.decoded_shape != ():
        return values
    return [value[0] if isinstance(value, list) and len(value) == 1 else value for value in values]


def _frames_at(index: VideoIndex, start: float, timestamps: np.ndarray, file: str) -> list[int]:
    shown, wanted = index.frames["nanoseconds"] / 1e9, start + timestamps.astype(np.float64)
    nearest = np.searchsorted((shown[1:] + shown[:-1]) / 2, wanted)
    tolerance = _TOLERANCE + np.spacing(timestamps.astype(np.float32))  # Long episodes outgrow float32.
    for row in np.flatnonzero(~(np.abs(shown[nearest] - wanted) <= tolerance)):
        raise SchemaError(
            f"its frame {row} is at {wanted[row]:.4f} s of {file}, which has no frame there; the nearest is "
            f"at {shown[nearest[row]]:.4f} s, and the last at {shown[-1]:.4f} s"
        )
    return nearest.tolist()


def _check_short_runs(index: VideoIndex, frames: list[int], name: str) -> None:
    """Each record repeats the packets since its keyframe, so the room grows with their square."""
    runs = index.frames["packet"][frames] - index.frames["key"][frames] + 1
    if len(runs) and runs.mean() > _MOST_PACKETS:
        raise SchemaError(
            f"a frame of {name!r} takes {runs.mean():.0f} packets to decode, since its keyframes are far "
            "apart; give the camera the type ty.Image(encode='jpeg') in schema="
        )
