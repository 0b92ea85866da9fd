"""16 frames at stride 4 of 340 x 256 H.264, beside a DataLoader with torchcodec and torchvision.

The footage is ten seconds of a camera that wanders over a photo, encoded with x264's defaults. Both
loaders keep their processes from one epoch to the next.
"""

import threading
from pathlib import Path

import numpy as np
import torch
from torchcodec.decoders import VideoDecoder
from torchvision.transforms import v2

import tensoryard as ty
from benchmarks.footage import footage
from benchmarks.harness import Figure, in_fresh_process, median_seconds
from benchmarks.peers import WORKERS, drain
from benchmarks.photos import original_photos
from tensoryard import transforms as T
from tests.support import memory_mb
from tests.videos import scenes, video_file

NEEDS_PEERS = True
DISTINCT, CLIPS, BATCH, FRAMES, STRIDE = 2, 48, 4, 16, 4
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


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


def memory_growth(scratch):
    """In MB, from the 2,000th clip to the 20,000th, of this process and its workers. The clips are small."""
    with ty.TableWriter(scratch / "small", {"video": ty.Video()}) as writer:
        writer.put_batch({"video": [video_file(scenes(12, 32 + 2 * n, 48 + 4 * n)) for n in range(20)]})
    table = ty.open(scratch / "small").select(np.arange(2000) % 20)
    steps = [T.Clip(2, 2), T.RandomResizedCrop(32), T.RandAugment(), T.Normalize(MEAN, STD)]
    epoch, used = drain(ty.Loader(table, 20, "random", transforms={"video": steps}, processes=WORKERS)), []
    for _ in range(10):
        epoch()
        workers = [
            pid for each in Path("/proc/self/task").glob("*/children") for pid in each.read_text().split()
        ]
        assert len(workers) == WORKERS
        used.append(sum(memory_mb("VmRSS", process) for process in ["self", *workers]))
    return used[-1] - used[0]


def run(scratch):
    growth = in_fresh_process(memory_growth, scratch)
    yield Figure("Video: memory's growth over 20,000 clips", growth, "MB", at_most=10)

    (folder := scratch / "videos").mkdir()
    paths = [folder / f"{number}.mp4" for number in range(DISTINCT)]
    for path, photo in zip(paths, original_photos(scratch)):
        path.write_bytes(video_file(footage(photo, 340, 256, 300), options={}))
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
