"""16 frames at stride 4 of 340 x 256 H.264, beside a DataLoader with torchcodec and torchvision.

The footage is ten seconds of a camera that wanders over a photo, encoded with x264's defaults. Both
loaders keep their processes from one epoch to the next.
"""

import threading

import numpy as np
import PIL.Image
import torch
from torchcodec.decoders import VideoDecoder
from torchvision.transforms import v2

import tensoryard as ty
from benchmarks.harness import Figure, median_seconds
from benchmarks.peers import WORKERS, drain
from benchmarks.photos import original_photos
from tensoryard import transforms as T
from tests.videos import video_file

NEEDS_PEERS = True
DISTINCT, CLIPS, BATCH, FRAMES, STRIDE = 2, 48, 4, 16, 4
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def footage(photo):
    image = PIL.Image.open(photo).convert("RGB").resize((600, 450))
    for time in np.arange(300) / 30:
        left, top, zoom = 70 + 70 * np.sin(time), 50 + 50 * np.cos(1.3 * time), 1.15 + 0.15 * np.sin(2 * time)
        yield np.asarray(image.resize((340, 256), box=(left, top, left + 340 * zoom, top + 256 * zoom)))


class Clips(torch.utils.data.Dataset):
    def __init__(self, paths, steps):
        self.paths = paths
        self.steps = v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)])

    def __len__(self):
        return CLIPS

    def __getitem__(self, index):
        decoder = VideoDecoder(self.paths[index % DISTINCT], seek_mode="approximate")
        span = (FRAMES - 1) * STRIDE + 1
        start = int(torch.randint(len(decoder) - span + 1, ()))
        return self.steps(decoder.get_frames_in_range(start, start + span, STRIDE).data)


def beside_a_busy_thread(work):
    def spin():
        while not done.is_set():
            sum(range(1000))

    done = threading.Event()
    (thread := threading.Thread(target=spin)).start()
    try:
        work()
    finally:
        done.set()
        thread.join()


def run(scratch):
    (folder := scratch / "videos").mkdir()
    paths = [folder / f"{number}.mp4" for number in range(DISTINCT)]
    for path, photo in zip(paths, original_photos(scratch)):
        path.write_bytes(video_file(footage(photo), options={}))
    kept, fast = (
        ty.pack(folder, scratch / str(encode), {"video": ty.Video(encode)}).select(
            np.arange(CLIPS) % DISTINCT
        )
        for encode in (None, "fast")
    )

    def ours(table, more):
        steps = [T.Clip(FRAMES, STRIDE), T.RandomResizedCrop(224), *more, T.Normalize(MEAN, STD)]
        return drain(ty.Loader(table, BATCH, "random", transforms={"video": steps}, processes=WORKERS))

    def theirs(more):
        clips = Clips(paths, [v2.RandomResizedCrop(224), *more])
        return drain(torch.utils.data.DataLoader(clips, BATCH, num_workers=WORKERS, persistent_workers=True))

    work = {
        "crop": ours(kept, []),
        "RandAugment": ours(kept, [T.RandAugment()]),
        "crop, fast": ours(fast, []),
    }
    work |= {"crop, torchcodec": theirs([]), "RandAugment, torchcodec": theirs([v2.RandAugment()])}
    work["crop, beside a busy thread"] = lambda: beside_a_busy_thread(work["crop"])
    seconds = median_seconds(work, rounds=3)
    yield from (Figure(f"Video: {name}", CLIPS / time, "clips/s") for name, time in seconds.items())
    for name, peer, least in (
        ("crop", "crop", 1.7),
        ("RandAugment", "RandAugment", 2.4),
        ("crop, fast", "crop", 5.5),
    ):
        ratio = seconds[f"{peer}, torchcodec"] / seconds[name]
        yield Figure(f"Video: {name}, to torchcodec", ratio, "x", at_least=least)
    slowdown = seconds["crop, beside a busy thread"] / seconds["crop"]
    yield Figure("Video: an epoch beside a busy thread, to one alone", slowdown, "x", at_most=2)
