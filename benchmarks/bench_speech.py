"""Whisper's features of 10 s clips, beside a DataLoader with soundfile and transformers' extractor."""

import soundfile
import torch
from transformers import WhisperFeatureExtractor

import tensoryard as ty
from benchmarks.harness import Figure, median_seconds
from benchmarks.peers import WORKERS, drain
from tensoryard import transforms as T
from tests.sounds import voice

CLIPS, DISTINCT, BATCH, RATE = 768, 16, 16, 16000


class Clips(torch.utils.data.Dataset):
    def __init__(self, paths):
        self.paths, self.extractor = paths, WhisperFeatureExtractor()

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        samples, rate = soundfile.read(self.paths[index], dtype="float32")
        return self.extractor(samples, sampling_rate=rate, return_tensors="pt")["input_features"][0]


def run(scratch):
    (folder := scratch / "clips").mkdir()
    sounds = [voice(10 * RATE, seed) for seed in range(DISTINCT)]
    for number in range(CLIPS):
        soundfile.write(folder / f"{number}.flac", sounds[number % DISTINCT], RATE)
    steps = {"audio": [T.LogMel(length=30 * RATE)]}
    flac = ty.pack(folder, scratch / "flac", {"audio": ty.Audio(RATE)})
    pcm = ty.pack(folder, scratch / "pcm", {"audio": ty.Audio(RATE, "pcm")})
    loaders = {
        name: ty.Loader(table, BATCH, "random", transforms=steps, workers=WORKERS, processes=processes)
        for name, table, processes in [("FLAC", flac, None), ("FLAC on threads", flac, 0), ("PCM", pcm, None)]
    }
    loaders["DataLoader"] = torch.utils.data.DataLoader(
        Clips(sorted(folder.iterdir())), BATCH, shuffle=True, num_workers=WORKERS, persistent_workers=True
    )
    seconds = median_seconds({name: drain(loader) for name, loader in loaders.items()}, rounds=3)
    yield from (Figure(f"Whisper: {name}", CLIPS / time, "clips/s") for name, time in seconds.items())
    for name, least in [("FLAC", 4.5), ("FLAC on threads", 4.5), ("PCM", 10)]:
        yield Figure(
            f"Whisper: {name} to DataLoader", seconds["DataLoader"] / seconds[name], "x", at_least=least
        )
