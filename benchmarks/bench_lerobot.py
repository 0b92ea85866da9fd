"""Two cameras of 640 x 480 AV1 and 50 actions, beside LeRobot's dataset in a DataLoader.

The real LeRobot writes the dataset, unless TENSORYARD_DATA has one. Both loaders give uint8, as LeRobot's
training does, and keep their processes from one epoch to the next.
Without LeRobot there are only our figures.
"""

import os
import statistics
from pathlib import Path

import numpy as np
import torch

import tensoryard as ty
from benchmarks.footage import footage
from benchmarks.harness import Figure, median_seconds
from benchmarks.peers import WORKERS, drain
from benchmarks.photos import original_photos
from tensoryard import transforms as T
from tensoryard.conversion._known import RandomEdit
from tensoryard.image import Edit
from tests import lerobot_peer

SAMPLES, BATCH, ROUNDS = 192, 8, 3
CAMERAS = ["observation.images.top", "observation.images.wrist"]
ACTIONS = {"action": list(range(50))}
# LeRobot takes three of these, and we take each half of the time. It draws the sharpness too, at no cost.
CHANGES = [
    T.ColorJitter(brightness=0.2),
    T.ColorJitter(contrast=0.2),
    T.ColorJitter(saturation=0.5),
    T.ColorJitter(hue=0.05),
    RandomEdit(Edit.SHARPNESS, 1, 1.25),
    T.RandomAffine(5, translate=(0.05, 0.05)),
]
# The offsets, whether to augment, and the least ratio.
RECIPES = {
    "plain": (ACTIONS, False, 2.4),
    "augmented": (ACTIONS, True, 7),
    "two frames": (ACTIONS | {name: [-1, 0] for name in CAMERAS}, False, None),
}


def dataset(scratch):
    if (given := Path(os.environ.get("TENSORYARD_DATA", "/nowhere"), "robot")).exists():
        return given
    if not lerobot_peer.PYTHON:
        return None
    camera = {"dtype": "video", "shape": (480, 640, 3), "names": ["height", "width", "channels"]}
    features = dict.fromkeys(CAMERAS, camera) | {"action": {"dtype": "float32", "shape": (6,), "names": None}}
    films = [footage(photo, 640, 480, 60) for photo, _ in zip(original_photos(scratch), CAMERAS)]
    episode = [
        {"action": torch.rand(6), "task": "Look.", **dict(zip(CAMERAS, map(torch.tensor, pictures)))}
        for pictures in zip(*films)
    ]
    lerobot_peer.call(lerobot_peer.record, str(scratch / "robot"), 30, features, [episode], {})
    return scratch / "robot"


def run(scratch):
    if (root := dataset(scratch)) is None:
        print("  needs LeRobot: make bench-lerobot")
        return
    table = ty.pack(ty.sources.LeRobot(root), scratch / "table")
    augmentation = [T.RandomApply([change], 0.5) for change in CHANGES]
    for name, (offsets, augments, least) in RECIPES.items():
        rows = ty.windows(table, offsets).select(np.arange(SAMPLES) % len(table))
        steps = {camera: T.Views(camera, augmentation) for camera in CAMERAS} if augments else None
        loader = ty.Loader(rows, BATCH, "random", transforms=steps, processes=WORKERS)
        ours = median_seconds({name: drain(loader)}, ROUNDS)[name]
        yield Figure(f"LeRobot: {name}", SAMPLES / ours, "samples/s")
        if lerobot_peer.PYTHON:
            arguments = str(root), offsets, augments, SAMPLES, BATCH, WORKERS, ROUNDS
            theirs = statistics.median(lerobot_peer.call(lerobot_peer.epoch_seconds, *arguments))
            yield Figure(f"LeRobot: {name}, its own loader", SAMPLES / theirs, "samples/s")
            yield Figure(f"LeRobot: {name}, to its own loader", theirs / ours, "x", at_least=least)
