"""Our samples are those of the real LeRobotDataset."""

import os
from pathlib import Path

import pytest
import torch

import tensoryard as ty
from tensoryard import transforms as T
from tests import lerobot_peer
from tests.videos import scenes

pytestmark = pytest.mark.skipif(not lerobot_peer.PYTHON, reason="needs LeRobot: make test-lerobot")

TOP, WRIST, STILL = (f"observation.images.{name}" for name in ("top", "wrist", "still"))


def assert_same_samples(root, table, ids, offsets, cameras):
    plain, windowed = lerobot_peer.call(lerobot_peer.samples, str(root), ids, [{}, offsets])
    steps = {name: [T.Normalize(0, 1)] for name in cameras}
    for rows, theirs in (table, plain), (ty.windows(table, offsets), windowed):
        (batch,) = ty.Loader(rows.select(ids), len(ids), transforms=steps, workers=1)
        expected = torch.utils.data.default_collate(theirs)
        assert set(batch) == set(expected) and batch["task"] == expected.pop("task")
        for name, values in expected.items():
            tolerance = 3.01 / 255 if cameras.get(name) == "video" else 1e-6 if name in cameras else 0
            torch.testing.assert_close(
                batch[name], values, rtol=0, atol=tolerance, msg=f"{name}: {{}}".format
            )
    assert all(batch[f"{name}_is_pad"].any() and not batch[f"{name}_is_pad"].all() for name in offsets)


def test_a_dataset_that_lerobot_writes(tmp_path):
    cameras, lengths = {TOP: "video", WRIST: "video", STILL: "image"}, [7, 4, 9]
    features = {
        name: {"dtype": kind, "shape": (64, 96, 3), "names": ["height", "width", "channels"]}
        for name, kind in cameras.items()
    }
    features["action"] = {"dtype": "float32", "shape": (6,), "names": None}
    features["next.reward"] = {"dtype": "float32", "shape": (1,), "names": None}
    features["next.done"] = {"dtype": "bool", "shape": (1,), "names": None}
    films = {name: scenes(sum(lengths), 64, 96, seed) for seed, name in enumerate(cameras)}
    generator = torch.Generator().manual_seed(0)

    def frame(task, is_last):
        values = {name: torch.from_numpy(next(film)) for name, film in films.items()}
        values["action"], values["next.reward"] = torch.rand(7, generator=generator).split(6)
        return values | {"next.done": torch.tensor([is_last]), "task": task}

    episodes = [
        [frame(task, number == length - 1) for number in range(length)]
        for task, length in zip(["Pick.", "Place.", "Pick."], lengths)
    ]
    root, small_files = tmp_path / "robot", {"video_files_size_in_mb": 0.0053}
    lerobot_peer.call(lerobot_peer.record, str(root), 30, features, episodes, small_files)
    assert len(list(root.glob(f"videos/{TOP}/*/*.mp4"))) == 2  # One of them holds two episodes.
    table = ty.pack(ty.sources.LeRobot(root), tmp_path / "table", workers=1)
    offsets = {"action": list(range(6)), "next.reward": [0, 1], TOP: [-2, 0, 1], STILL: [-1, 0]}
    assert_same_samples(root, table, list(range(sum(lengths))), offsets, cameras)


@pytest.mark.parametrize("copy", [True, False])
def test_real_footage(tmp_path, copy):
    root = Path(os.environ.get("TENSORYARD_DATA", "/nowhere"), "robot")
    if not root.exists():
        pytest.skip("needs TENSORYARD_DATA with robot")
    table = ty.pack(ty.sources.LeRobot(root), tmp_path, workers=1, copy=copy)
    offsets = {"action": list(range(50)), "observation.state": [-1, 0], TOP: [-1, 0]}
    assert_same_samples(root, table, [0, 1, 58, 59, 60, 97, 179], offsets, {TOP: "video", WRIST: "video"})
