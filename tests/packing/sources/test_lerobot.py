import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

import tensoryard as ty
from tensoryard import transforms as T
from tests.support import flip_bit
from tests.videos import distance, plain_decode, robot_dataset

TOP, WRIST = "observation.images.top", "observation.images.wrist"


def packed(folder, name="table", **options):
    return ty.pack(ty.sources.LeRobot(folder / "robot"), folder / name, workers=1, **options)


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    folder = tmp_path_factory.mktemp("robot")
    frames = robot_dataset(folder / "robot")
    return folder, packed(folder), frames


def test_a_record_is_a_frame_with_its_cameras(robot):
    _, table, frames = robot
    columns = table.take(range(18))
    assert distance(columns[TOP], frames[TOP]) <= 3 and distance(columns[WRIST], frames[WRIST]) <= 3
    assert columns["task"] == ["Pick."] * 7 + ["Place."] * 5 + ["Pick."] * 6
    assert columns["action"].shape == (18, 6) and columns["index"].tolist() == list(range(18))
    assert table[8]["timestamp"] == pytest.approx(0.1) and torch.equal(table[8][TOP], columns[TOP][8])
    assert table.metadata["fps"] == 10 and len(table.metadata["stats"]["action"]["mean"]) == 6


def test_cameras_can_be_images_and_be_copied_joined_and_exported(robot):
    folder, table, _ = robot
    images = packed(folder, "images", schema={TOP: ty.Image(), "action": table.schema["action"]})
    assert type(images.schema[TOP]) is ty.Image and torch.equal(images[9][TOP], table[9][TOP])
    copy = ty.pack(table.select([9, 3]), folder / "copy", workers=1)
    mapped = ty.pack(table.select([9]), folder / "mapped", map=lambda row: {TOP: row[TOP]}, workers=1)
    ty.export(folder / "copy", folder / "copy.parquet")
    exported = ty.pack(folder / "copy.parquet", folder / "exported", workers=1)
    assert all(torch.equal(each[0][TOP], table[9][TOP]) for each in (copy, mapped, exported))
    table = table.drop(table.schema.keys() - images.schema.keys())
    for both in ty.concat([images, table]), ty.concat([table, images]):
        assert torch.equal(*both.take([9, 27])[TOP])


def test_a_map_hands_frames_on_or_looks_at_them(robot):
    folder, table, _ = robot
    mapped = packed(folder, "rows", map=lambda row: {TOP: row[TOP], "corner": np.asarray(row[TOP])[0, 0]})
    assert type(mapped.schema[TOP]) is type(table.schema[TOP]) and torch.equal(mapped[9][TOP], table[9][TOP])
    assert torch.equal(mapped[9]["corner"], table[9][TOP][:, 0, 0])


def test_windows_of_cameras_draw_once_and_datasets_mix(robot, tmp_path):
    _, table, _ = robot
    robot_dataset(tmp_path / "robot", (4, 4), seed=5)
    offsets = {"action": range(4), TOP: [-1, 0]}
    rows, others = ty.windows(table, offsets), ty.windows(packed(tmp_path), offsets)
    assert torch.equal(rows[8][TOP], table.take([7, 8])[TOP])
    steps = {TOP: [T.RandomResizedCrop(16), T.ColorJitter(0.3, 0.3, 0.3, 0.05), T.Normalize(0.5, 0.5)]}
    (single,) = ty.Loader(table, 18, transforms=steps, processes=0)
    (batch,) = ty.Loader(rows, 18, transforms=steps, processes=0)
    assert torch.equal(batch[TOP][:, 1], single[TOP]) and torch.equal(batch[TOP][7, 0], batch[TOP][7, 1])
    many = [-3, -2, -1, 0, 0, 1]  # Whose frames share their packets.
    assert torch.equal(ty.windows(table, {TOP: many})[9][TOP], table.take([7, 7, 8, 9, 9, 10])[TOP])
    views = {"views": T.Views(TOP, steps[TOP], count=3), "plain": T.Views(TOP, [])}
    (batch,) = ty.Loader(rows, 18, transforms=views, processes=0)
    assert batch["views"].shape == (18, 3, 2, 3, 16, 16) and torch.equal(batch["plain"][8], rows[8][TOP])
    mixture = ty.mix({"one": (rows, 1), "other": (others, 1)})
    batch = next(iter(ty.Loader(mixture, 8, "random", transforms=steps, workers=1)))
    assert batch[TOP].shape == (8, 2, 3, 16, 16) and batch["action_is_pad"].shape == (8, 4)
    theirs = others.take(range(8))["action"]
    assert sum(any(torch.equal(action, each) for each in theirs) for action in batch["action"]) == 4


def test_packets_can_stay_in_their_videos(tmp_path):
    robot_dataset(tmp_path / "robot")
    copy, index = packed(tmp_path), packed(tmp_path, "index", copy=False)
    (tmp_path / "robot").rename(tmp_path / "moved")
    index = ty.open(tmp_path / "index", source=tmp_path / "moved")
    (ours,), (theirs,) = (ty.Loader(ty.windows(t, {TOP: [-1, 0]}), 18, workers=1) for t in (index, copy))
    assert torch.equal(ours[TOP], theirs[TOP]) and torch.equal(ours[WRIST], theirs[WRIST])
    video = tmp_path / f"moved/videos/{WRIST}/chunk-000/file-000.mp4"
    flip_bit(video, video.read_bytes().index(b"x264") + 900)
    with pytest.raises(ty.CorruptError, match="wrist/chunk-000/file-000.mp4"):
        ty.open(tmp_path / "index", source=tmp_path / "moved")[0]
    with pytest.raises(ValueError, match="without copy=False"):
        ty.pack(ty.sources.LeRobot(tmp_path / "moved"), tmp_path / "images", {TOP: ty.Image()}, 0, copy=False)


def test_an_episode_whose_video_lacks_frames_is_named_or_left_out_whole(tmp_path):
    robot_dataset(tmp_path / "robot", frames_lacking=1)
    with pytest.raises(ty.SchemaError, match=r"episode 2: its frame 5 .*top/chunk-000/file-001.mp4"):
        packed(tmp_path)
    with pytest.warns(UserWarning, match="episode 2"):
        assert len(packed(tmp_path, "rest", on_error="skip")) == 12
    assert len(packed(tmp_path, "blind", fields=["action"])) == 18


def test_far_keyframes_are_refused_and_can_be_stored_as_images(tmp_path):
    frames = robot_dataset(tmp_path / "robot", (20, 9, 11), gop=25)
    with pytest.raises(ty.SchemaError, match="keyframes are far apart.*ty.Image"):
        packed(tmp_path)
    images = packed(tmp_path, "images", schema={TOP: ty.Image(), WRIST: ty.Image()}).take(range(40))
    assert all(distance(torch.stack(list(images[name])), frames[name]) <= 3 for name in frames)


def test_files_that_are_cut_missing_or_old_are_named(tmp_path):
    robot_dataset(root := tmp_path / "robot")
    video = root / f"videos/{WRIST}/chunk-000/file-000.mp4"
    video.write_bytes(video.read_bytes()[:-99])
    with pytest.raises(ty.DecodeError, match="episode 0: .*wrist.*is cut"):
        packed(tmp_path, "cut")
    video.unlink()
    with pytest.raises(FileNotFoundError, match="episode 0: .*wrist"):
        packed(tmp_path, "missing")
    info = json.loads((root / "meta/info.json").read_text())
    for change, words in ({"total_episodes": 4}, "counts 4"), ({"codebase_version": "v2.1"}, "version 3"):
        (root / "meta/info.json").write_text(json.dumps(info | change))
        with pytest.raises(ty.SchemaError, match=words):
            packed(tmp_path, "other")


def test_a_dataset_that_lerobot_wrote(tmp_path):
    root = Path(os.environ.get("TENSORYARD_DATA", "/nowhere"), "robot")
    if not root.exists():
        pytest.skip("needs TENSORYARD_DATA with robot")
    table = ty.pack(ty.sources.LeRobot(root), tmp_path, fields=[WRIST, "task", "action"], workers=1)
    plain = plain_decode((root / f"videos/{WRIST}/chunk-000/file-000.mp4").read_bytes(), 64)
    assert len(table) == 180 and distance(table.take(range(57, 64))[WRIST], plain[57:]) <= 3
