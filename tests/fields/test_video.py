import io
import os
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

import tensoryard as ty
from tensoryard import transforms as T
from tensoryard.cli import main
from tensoryard.fields import CodedFrame, Frame, indexed_video
from tensoryard.fields._video_decoder import Decoder
from tensoryard.table import reader_of
from tests.sounds import audio_file, voice
from tests.support import instruction_set
from tests.videos import H264, distance, plain_decode, scenes, video_file

X265 = "keyint=8:min-keyint=8:bframes=3:b-adapt=0:scenecut=0:log-level=none:pools=none:frame-threads=1"
OPEN = {"x264-params": H264["x264-params"] + ":open-gop=1"}
VP9 = {"g": "12", "auto-alt-ref": "1", "lag-in-frames": "8", "cpu-used": "4"}
KINDS = {
    "H.264": {},
    "open GOP": {"options": OPEN},
    "intra refresh": {"options": {"x264-params": "keyint=8:intra-refresh=1:bframes=0"}},
    "edit list": {"ticks": range(-5, 22)},
    "varying rate": {"ticks": np.cumsum(np.arange(27) % 4 + 1), "container": "matroska"},
    "full 709": {"matrix": 1, "range": 2},
    "limited 709": {"matrix": 1, "range": 1},
    "full 601": {"matrix": 6, "range": 2},
    "10 bits": {"pix_fmt": "yuv420p10le", "matrix": 1, "range": 1},
    "fragments": {"muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "4:4:4": {"pix_fmt": "yuv444p"},
    "HEVC": {"codec": "libx265", "options": {"x265-params": X265}},
    "HEVC 10 bits": {"codec": "libx265", "options": {"x265-params": X265}, "pix_fmt": "yuv420p10le"},
    "HEVC layers": {"codec": "libx265", "options": {"x265-params": X265 + ":temporal-layers=3"}},
    "VP9": {"codec": "libvpx-vp9", "options": VP9, "container": "webm", "matrix": 1},
    "AV1": {"codec": "libsvtav1", "options": {"g": "12", "preset": "12", "svtav1-params": "lp=1"}},
    "MPEG-4 in AVI": {"codec": "mpeg4", "options": {"g": "9", "bf": "2"}, "container": "avi"},
    "H.264 in AVI": {"container": "avi"},
}


for name in "HEVC", "VP9", "AV1":
    KINDS[f"{name}, full 709"] = KINDS[name] | {"matrix": 1, "range": 2}
for name in "HEVC", "AV1":  # PyAV's wheels cannot write VP9 in 10 bits.
    KINDS[f"{name}, 10 bits, varying rate"] = KINDS[name] | {
        "pix_fmt": "yuv420p10le",
        "ticks": KINDS["varying rate"]["ticks"],
    }


def table_of(path, files, field=None):
    with ty.TableWriter(path, {"video": field or ty.Video()}) as writer:
        writer.put_batch({"video": files})
    return ty.open(path)


def frames_at(table, numbers):
    column = reader_of(table).lazy_columns(["video"], np.zeros(len(numbers), np.int64))["video"]
    return torch.stack(column.clips(np.array(numbers)).render(None))


def assert_is_plain(table, plain):
    count = len(plain)
    assert table.lengths("video").tolist() == [count] and distance(table[0]["video"], plain) <= 3
    singles = np.arange(0, count, max(1, count // 27))[:, None]
    for numbers in singles, np.sort(np.random.default_rng(0).integers(0, count, (6, 4))):
        assert distance(frames_at(table, numbers), plain[numbers]) <= 3


@pytest.mark.parametrize("kind", KINDS)
def test_each_frame_is_that_of_a_plain_decode(tmp_path, kind):
    pictures = list(scenes(27, 64, 80))
    data = video_file(pictures, **KINDS[kind])
    table, plain = table_of(tmp_path, [data]), plain_decode(data)
    assert len(plain) == (22 if kind == "edit list" else 27)
    assert_is_plain(table, plain)
    assert table.take([0], decode=False)["video"] == [data]


@pytest.mark.parametrize("kind", ["full 709", "limited 709", "full 601", "10 bits", "VP9", "H.264"])
def test_colours_follow_the_matrix_and_the_range(tmp_path, kind):
    colour = np.array([220, 40, 90], np.uint8)
    data = video_file([np.tile(colour, (48, 64, 1))] * 2, **KINDS[kind])
    for encode in None, "fast":
        pixel = table_of(tmp_path / str(encode), [data], ty.Video(encode))[0]["video"][0, :, 20, 20]
        assert distance(pixel, torch.from_numpy(colour)) <= 4


@pytest.mark.parametrize("name", ["bottle-detection.mp4", "signs/milk.mkv"])
def test_real_files(tmp_path, name):
    path = Path(os.environ.get("TENSORYARD_DATA", "/nowhere"), "videos", name)
    if not path.exists():
        pytest.skip("needs TENSORYARD_DATA with videos")
    numbers = [[0, 9, 30], [31, 35, 39]]
    plain = plain_decode(path.read_bytes(), 40)
    assert distance(frames_at(table_of(tmp_path, [path]), numbers), plain[np.array(numbers)]) <= 3


@pytest.mark.parametrize(
    ("degrees", "hflip"), [(90, False), (180, False), (270, False), (0, True), (90, True)]
)
def test_videos_come_out_upright(tmp_path, degrees, hflip):
    pytest.importorskip("av", "18", reason="older ones cannot write the tag")
    data = video_file(scenes(3), rotation=degrees, hflip=hflip)
    upright = plain_decode(data).rot90(degrees // 90, (2, 3)).flip([3] * hflip)
    table = table_of(tmp_path / "kept", [data])
    assert distance(table[0]["video"], upright) <= 3
    assert table.sizes("video").tolist() == [list(upright.shape[2:])]
    fast = table_of(tmp_path / "fast", [data], ty.Video("fast"))[0]["video"]
    assert (fast.float() - upright).abs().mean() < 4


@pytest.mark.parametrize("kind", ["edit list", "varying rate", "full 709", "10 bits", "MPEG-4 in AVI"])
def test_encoding_keeps_frames_times_and_colours(tmp_path, kind):
    data = video_file(scenes(27), **KINDS[kind])
    kept, fast = table_of(tmp_path / "kept", [data]), table_of(tmp_path / "fast", [data], ty.Video("fast"))
    assert (fast[0]["video"].float() - kept[0]["video"]).abs().mean((1, 2, 3)).max() < 8
    times = [reader_of(t).lazy_columns(["video"], np.array([0]))["video"].seconds(0) for t in (kept, fast)]
    assert np.allclose(*times, atol=1e-4)
    assert_is_plain(fast, plain_decode(fast.take([0], decode=False)["video"][0]))


@pytest.mark.parametrize("depth", ["", "10le"])
@pytest.mark.parametrize("sampling", ["420", "422", "444"])
def test_all_colours_are_converted_as_ffmpeg_does(tmp_path, sampling, depth):
    noise = np.random.default_rng(0).integers(0, 256, (2, 50, 51, 3), np.uint8).repeat(2, 1).repeat(2, 2)
    files = [
        video_file(noise, options={"qp": "1"}, pix_fmt=f"yuv{sampling}p{depth}", **tags)
        for tags in ({}, {"matrix": 1, "range": 1}, {"matrix": 1, "range": 2}, {"matrix": 9})
    ]
    for record, data in zip(table_of(tmp_path, files), files):
        assert distance(record["video"], plain_decode(data)) <= 3
    with instruction_set("portable"):
        assert torch.equal(ty.open(tmp_path)[3]["video"], record["video"])


@pytest.mark.parametrize(
    ("codec", "pix_fmt", "shape"),
    [
        ("libvpx-vp9", "yuv420p", (33, 48)),
        ("libvpx-vp9", "yuv420p", (32, 47)),
        ("libx264", "yuv444p", (33, 47)),
        ("libx264", "gray", (32, 48)),
        ("libx264rgb", "rgb24", (32, 48)),
        ("mjpeg", "yuvj422p", (33, 48)),
    ],
)
def test_odd_sizes_and_other_layouts(tmp_path, codec, pix_fmt, shape):
    noise = np.random.default_rng(0).integers(0, 256, (2, *shape, 3), np.uint8)
    data = video_file(noise, codec, {}, "matroska", pix_fmt, **{"range": 2} if codec == "mjpeg" else {})
    assert distance(table_of(tmp_path, [data])[0]["video"], plain_decode(data)) <= 3


@pytest.mark.parametrize("kind", ["H.264", "HEVC"])
def test_frames_that_nothing_refers_to_are_skipped(tmp_path, monkeypatch, kind):
    table, decoded, made = (
        table_of(tmp_path, [video_file(scenes(8, 64, 80), **KINDS[kind])]),
        Decoder._decoded,
        [],
    )
    monkeypatch.setattr(Decoder, "_decoded", lambda *given: made.append(decoded(*given)) or made[-1])
    frames_at(table, [[0, 7]])
    assert 2 <= sum(map(len, made)) <= 5 < len(made) - 1


@pytest.mark.parametrize(("orientation", "pix_fmt"), [(1, "yuv420p"), (3, "yuv420p"), (1, "yuv420p10le")])
def test_frames_are_the_same_in_a_batch_and_alone(tmp_path, orientation, pix_fmt):
    """With no steps, a batch's upright frames are converted straight into it."""
    index = indexed_video(data := video_file(scenes(6), pix_fmt=pix_fmt))
    stream = index.stream._replace(orientation=orientation)
    frames = [CodedFrame(stream, index.packets_for(number, data)) for number in range(6)]
    table, ids = table_of(tmp_path, frames, Frame((48, 64))), [4, 1, 1, 0, 5, 4]
    assert torch.equal(table.take(ids)["video"], torch.stack([table[i]["video"] for i in ids]))


def test_short_side_shrinks_only_what_is_larger(tmp_path):
    files = [video_file(scenes(3, *shape)) for shape in [(48, 64), (64, 48), (24, 32)]]
    table = table_of(tmp_path / "table", files, ty.Video(short_side=33))
    assert table.sizes("video").tolist() == [[33, 44], [44, 33], [24, 32]]
    assert table.take([2], decode=False)["video"] == files[2:]
    unkept = video_file(scenes(3), "ffv1", {}, "matroska")
    assert table_of(tmp_path / "ffv1", [unkept], ty.Video(short_side=24)).sizes("video").tolist() == [
        [24, 32]
    ]


def test_a_codec_that_is_not_kept_names_the_way_in(tmp_path):
    data = video_file(scenes(3), "ffv1", {}, "matroska", "bgr0")
    with pytest.raises(ty.DecodeError, match="ffv1.*encode='fast'"):
        table_of(tmp_path / "kept", [data])
    fast = table_of(tmp_path / "fast", [data], ty.Video("fast"))[0]["video"]
    assert (fast.float() - plain_decode(data)).abs().mean() < 6


@pytest.mark.parametrize("container", ["mp4", "matroska", "avi"])
@pytest.mark.parametrize("encode", [None, "fast"])
def test_cut_and_damaged_files_are_refused(container, encode):
    data, field = video_file(scenes(27), container=container), ty.Video(encode)
    for size in [0, 5, 13, 40, *range(100, len(data), len(data) // 9), len(data) - 1]:
        with pytest.raises(ty.DecodeError):
            field.to_cells(data[:size])
    start = data.index(b"x264") + 1200
    with pytest.raises(ty.DecodeError, match="damaged|cannot be decoded"):
        field.to_cells(data[:start] + b"\xff" * 300 + data[start + 300 :])


def test_a_cut_within_a_fragment_is_refused():
    data = video_file(scenes(27), **KINDS["fragments"])
    moof, mdat = data.rindex(b"moof") - 4, data.rindex(b"mdat") - 4
    for size in moof + 1, moof + 7, moof + 8, mdat, mdat + 6, mdat + 12:
        with pytest.raises(ty.DecodeError, match="is cut"):
            ty.Video().to_cells(data[:size])


def test_what_is_no_video_is_refused():
    with pytest.raises(ty.DecodeError, match="no video"):
        ty.Video().to_cells(audio_file(voice(4000), "m4a", 16000))
    with pytest.raises(ty.DecodeError, match="no MP4"):
        ty.Video().to_cells(b"#EXTM3U\n")
    with pytest.raises(ty.SchemaError, match="bytes or path"):
        ty.Video().to_cells(np.zeros((2, 8, 8, 3), np.uint8))


def test_sources_infer_videos_and_name_a_cut_one(tmp_path):
    import pyarrow.parquet as pq

    files = {"jump/a.mp4": video_file(scenes(4)), "run/b.MKV": video_file(scenes(6), container="matroska")}
    with tarfile.open(tmp_path / "all.tar", "w") as tar:
        for number, (name, data) in enumerate(files.items()):
            (path := tmp_path / "clips" / name).parent.mkdir(parents=True)
            path.write_bytes(data)
            member = tarfile.TarInfo(f"{number}.mp4")
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    (tmp_path / "list.csv").write_text("video,label\nclips/jump/a.mp4,0\nclips/run/b.MKV,1\n")
    folder = ty.pack(tmp_path / "clips", tmp_path / "folder", workers=1)
    assert folder.metadata["classes"] == ["jump", "run"]
    ty.export(tmp_path / "folder", tmp_path / "all.parquet")
    assert pq.read_table(tmp_path / "all.parquet")["video"][0]["bytes"].as_py() == files["jump/a.mp4"]
    tables = [ty.pack(tmp_path / "clips", tmp_path / "index", copy=False, workers=1)]
    tables.append(ty.pack(folder.select([0, 1]), tmp_path / "copy", workers=1))
    for number, name in enumerate(["all.tar", "list.csv", "all.parquet"]):
        tables.append(ty.pack(tmp_path / name, tmp_path / str(number), workers=1))
    for table in folder, *tables:
        (name,) = (name for name, field in table.schema.items() if field == ty.Video())
        assert table.lengths(name).tolist() == [4, 6]
        (batch,) = ty.Loader(table, 2, transforms={name: [T.Clip(2, 2, start=1)]}, processes=0)
        assert distance(batch[name][1], plain_decode(files["run/b.MKV"])[[1, 3]]) <= 3
    main(
        ["show", str(tmp_path / "folder"), "-o", str(tmp_path / "sheet.png"), "--augment"],
        standalone_mode=False,
    )
    assert (tmp_path / "sheet.png").exists()
    (tmp_path / "clips/run/cut.mp4").write_bytes(files["jump/a.mp4"][:-50])
    with pytest.raises(ty.DecodeError, match="cut.mp4.*is cut"):
        ty.pack(tmp_path / "clips", tmp_path / "bad", workers=1)


def test_the_stored_form_opens():
    table = ty.open(Path(__file__).parent / "video-v1")
    assert table.lengths("video").tolist() == [10, 10]
    plain = plain_decode(table.take([0], ["video"], decode=False)["video"][0])
    assert distance(frames_at(table, [[1, 9]])[0], plain[[1, 9]]) <= 3
    assert distance(table.take([0, 1])["frame"][1], plain[1]) <= 3
    assert distance(table[1]["window"], plain[:2]) <= 3
