"""The real LeRobot, as a program: it needs another Python than ours, which LEROBOT_PYTHON names.

`call(function, ...)` runs one of this file's functions there. Arguments and results travel as files of torch.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

PYTHON = os.environ.get("LEROBOT_PYTHON")


def call(function, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        torch.save((function.__name__, arguments), file := Path(folder, "call.pt"))
        environment = os.environ | {"HF_HOME": folder, "HF_HUB_OFFLINE": "1"}
        # Isolated, so that the packages of tests/ hide none of its own.
        ran = subprocess.run([PYTHON, "-I", __file__, file], env=environment, capture_output=True, text=True)
        if ran.returncode:
            raise RuntimeError(f"LeRobot failed:\n{ran.stderr}")
        return torch.load(file)


def _opened(root, offsets, **options):
    from lerobot.datasets import LeRobotDataset, LeRobotDatasetMetadata

    fps = LeRobotDatasetMetadata("tests/robot", root).fps
    deltas = {name: [offset / fps for offset in each] for name, each in offsets.items()}
    return LeRobotDataset(
        "tests/robot", root, delta_timestamps=deltas or None, video_backend="torchcodec", **options
    )


def record(root, fps, features, episodes, options):
    """Write a dataset. An episode is a list of frames, whose cameras are (H, W, 3)."""
    from lerobot.datasets import LeRobotDataset

    dataset = LeRobotDataset.create("tests/robot", fps, features, root, **options)
    for episode in episodes:
        for frame in episode:
            dataset.add_frame({name: v.numpy() if torch.is_tensor(v) else v for name, v in frame.items()})
        dataset.save_episode()
    dataset.finalize()


def samples(root, ids, all_offsets):
    """The samples `ids`, for each dict of offsets."""
    datasets = [_opened(root, offsets) for offsets in all_offsets]
    return [[dataset[i] for i in ids] for dataset in datasets]


def epoch_seconds(root, offsets, augments, count, batch_size, workers, rounds):
    """Of `count` samples, from a loader as its training script makes it. The first epoch is left out."""
    from lerobot.transforms import ImageTransforms, ImageTransformsConfig

    steps = ImageTransforms(ImageTransformsConfig(enable=True)) if augments else None
    dataset = _opened(root, offsets, image_transforms=steps, return_uint8=True)
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=count)
    loader = torch.utils.data.DataLoader(
        dataset, batch_size, sampler=sampler, num_workers=workers, persistent_workers=True
    )
    seconds = []
    for _ in range(1 + rounds):
        start = time.perf_counter()
        sum(1 for _ in loader)
        seconds.append(time.perf_counter() - start)
    return seconds[1:]


if __name__ == "__main__":
    name, arguments = torch.load(sys.argv[1])
    torch.save(globals()[name](*arguments), sys.argv[1])
