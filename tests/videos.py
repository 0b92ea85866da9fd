"""Small videos, and LeRobot datasets of them."""

import io
import json
from fractions import Fraction
from itertools import islice

import av
import numpy as np
import torch

ONE_THREAD = {"threads": 1} if "threads" in av.video.reformatter.VideoReformatter.reformat.__doc__ else {}
H264 = {"x264-params": "keyint=8:bframes=3:b-adapt=0:scenecut=0"}


def scenes(count, height=48, width=64, seed=0):
    """Smooth colours that move, so that no two frames are alike."""
    y, x = np.mgrid[:height, :width]
    phases = np.random.default_rng(seed).uniform(0, 6, 3)
    waves = [(x + 2 * y) / 13, (x - y) / 9, y / 7]
    for t in range(count):
        planes = [
            np.sin(wave + phase + t * speed) for wave, phase, speed in zip(waves, phases, (0.31, -0.23, 0.17))
        ]
        yield (np.stack(planes, 2) * 100 + 128).astype(np.uint8)


def video_file(
    pictures, codec="libx264", options=H264, container="mp4", pix_fmt="yuv420p", ticks=None, rate=30, **tags
):
    """`ticks` are the frames' times in units of 1 / rate. The tags are matrix, range, rotation and muxer."""
    pictures, file = list(pictures), io.BytesIO()
    with av.open(file, "w", format=container, options=tags.get("muxer", {})) as output:
        stream = output.add_stream(codec, rate, dict(options))
        stream.height, stream.width = pictures[0].shape[:2]
        stream.pix_fmt, stream.codec_context.thread_count = pix_fmt, 1
        stream.codec_context.colorspace = tags.get("matrix", 2)
        stream.codec_context.color_range = tags.get("range", 0)
        if "rotation" in tags:
            stream.set_display_rotation(tags["rotation"], hflip=tags.get("hflip", False))
        for tick, picture in zip(range(len(pictures)) if ticks is None else ticks, pictures):
            frame = av.VideoFrame.from_ndarray(picture, "rgb24").reformat(
                format=pix_fmt,
                dst_colorspace="ITU709" if tags.get("matrix") == 1 else "ITU601",
                dst_color_range=tags.get("range", 1),
                **ONE_THREAD,
            )
            frame.pts, frame.time_base = int(tick), Fraction(1, rate)
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return file.getvalue()


def _rgb_of(frame):
    """PyAV 15 honours the matrix only if the two ranges differ."""
    ranges = {"src_color_range": frame.color_range, "dst_color_range": 1 if frame.color_range == 2 else 2}
    return frame.to_ndarray(format="rgb24", **ranges, **ONE_THREAD)


def plain_decode(data, count=None):
    """(T, 3, H, W), as the frames are coded."""
    with av.open(io.BytesIO(data)) as file:
        frames = [_rgb_of(frame) for frame in islice(file.decode(video=0), count)]
    return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)


def distance(one, other):
    assert one.shape == other.shape
    return (one.int() - other.int()).abs().max().item()


def robot_dataset(folder, lengths=(7, 5, 6), seed=0, frames_lacking=0, fps=10, gop=2):
    """Two cameras. The top one has a file for each two episodes. Returns each camera's frames."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def written(name):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        return folder / name

    total, stops = sum(lengths), np.cumsum(lengths)
    numbers, starts = np.arange(len(lengths)), stops - lengths
    episodes = {"episode_index": numbers, "length": lengths}
    episodes |= {"data/chunk_index": 0 * numbers, "data/file_index": 0 * numbers}
    features, frames = {}, {}
    for camera, (key, files) in enumerate({"top": numbers // 2, "wrist": 0 * numbers}.items()):
        key, pictures = f"observation.images.{key}", list(scenes(total - frames_lacking, seed=seed + camera))
        features[key] = {"dtype": "video", "shape": [48, 64, 3]}
        firsts, decoded = starts[files.searchsorted(files)], []
        episodes |= {f"videos/{key}/chunk_index": 0 * numbers, f"videos/{key}/file_index": files}
        episodes[f"videos/{key}/from_timestamp"] = (starts - firsts) / fps
        for file in np.unique(files):
            some = pictures[starts[files == file][0] : stops[files == file][-1]]
            data = video_file(some, options={"g": str(gop), "sc_threshold": "0"}, rate=fps)
            written(f"videos/{key}/chunk-000/file-{file:03d}.mp4").write_bytes(data)
            decoded.append(plain_decode(data))
        frames[key] = torch.cat(decoded)
    frame_index = np.arange(total) - starts.repeat(lengths)
    vectors = np.random.default_rng(seed).random((2, total, 6), np.float32)
    rows = {"observation.state": list(vectors[0]), "action": list(vectors[1])}
    features |= {name: {"dtype": "float32", "shape": [6]} for name in rows}
    scalars = {"timestamp": (frame_index / fps).astype(np.float32), "frame_index": frame_index}
    scalars |= {"episode_index": numbers.repeat(lengths), "index": np.arange(total)}
    scalars["task_index"] = scalars["episode_index"] % 2
    features |= {name: {"dtype": str(values.dtype), "shape": [1]} for name, values in scalars.items()}
    pq.write_table(pa.table(rows | scalars), written("data/chunk-000/file-000.parquet"))
    pq.write_table(pa.table(episodes), written("meta/episodes/chunk-000/file-000.parquet"))
    pq.write_table(
        pa.table({"task_index": [0, 1], "task": ["Pick.", "Place."]}), written("meta/tasks.parquet")
    )
    info = {"codebase_version": "v3.0", "fps": fps, "features": features, "total_episodes": len(lengths)}
    info["data_path"] = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
    info["video_path"] = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    written("meta/info.json").write_text(json.dumps(info))
    stats = {name: {"mean": v.mean(0).tolist(), "std": v.std(0).tolist()} for name, v in zip(rows, vectors)}
    written("meta/stats.json").write_text(json.dumps(stats))
    return frames
