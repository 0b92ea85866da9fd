"""A decoder that is stuck or crashes is an error wherever it runs, and decoding leaks nothing."""

import os
import signal
import threading
import time

import numpy as np
import pytest

import tensoryard as ty
from tensoryard import transforms as T
from tensoryard.fields._video_decoder import Decoder
from tests.support import memory_mb
from tests.videos import robot_dataset, scenes, video_file

CLIPS = {"video": [T.Clip(2)]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    (folder / "clips").mkdir()
    (folder / "clips/a.mp4").write_bytes(video_file(scenes(12)))
    robot_dataset(folder / "robot")
    ty.pack(folder / "clips", folder / "videos", workers=0)
    ty.pack(ty.sources.LeRobot(folder / "robot"), folder / "frames", workers=0)
    return folder


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("tensoryard.fields._video_watch._POLL_SECONDS", 0.05)
    monkeypatch.setattr("tensoryard.fields._video_watch._STUCK_POLLS", 10)
    monkeypatch.setattr("tensoryard.runtime._threads._PATIENCE_SECONDS", 0)


@pytest.fixture
def stuck(folder, impatient, monkeypatch):
    over = threading.Event()
    monkeypatch.setattr(Decoder, "_decoded", lambda *_: over.wait() and [])
    yield
    over.set()


@pytest.mark.parametrize("processes", [0, 1])
def test_a_loader_names_the_record_that_a_decoder_is_stuck_on(folder, stuck, processes):
    with pytest.raises(ty.DecodeError, match="record 0.*decoder is stuck"):
        list(ty.Loader(folder / "videos", 1, transforms=CLIPS, processes=processes))


@pytest.mark.parametrize("name", ["videos", "frames"])
def test_a_stuck_decoder_is_an_error_in_a_read(folder, stuck, name):
    with pytest.raises(ty.DecodeError, match="record 0.*decoder is stuck"):
        ty.open(folder / name).take([0])
    with pytest.raises(ty.DecodeError, match="decoder is stuck"):
        ty.open(folder / name)[0]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_pack_names_the_file_that_a_decoder_is_stuck_on(folder, tmp_path, stuck, workers):
    with pytest.raises(ty.DecodeError, match="a.mp4.*decoder is stuck"):
        ty.pack(folder / "clips", tmp_path, workers=workers)


def test_a_slow_decoder_is_not_stuck(folder, impatient, monkeypatch):
    decoded = Decoder._decoded
    monkeypatch.setattr(Decoder, "_decoded", lambda *given: time.sleep(0.07) or decoded(*given))
    assert len(ty.open(folder / "videos")[0]["video"]) == 12


def test_a_crash_in_a_worker_is_an_error(folder, tmp_path, monkeypatch):
    parent = os.getpid()

    def crash(*_):
        assert os.getpid() != parent
        os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(Decoder, "_decoded", crash)
    with pytest.raises(RuntimeError, match="worker process .* was killed"):
        list(ty.Loader(folder / "videos", 1, transforms=CLIPS, workers=1))
    with pytest.raises(Exception, match="a packing worker was killed"):
        ty.pack(folder / "clips", tmp_path, workers=1)


def test_memory_stays_flat_over_many_clips(folder):
    """A clip's two frames take 18 kB, and its decoder far more."""
    table = ty.open(folder / "videos").select(np.zeros(200, np.int64))
    loader, used = ty.Loader(table, 20, transforms=CLIPS, processes=0, workers=0), []
    for _ in range(4):
        assert sum(len(batch["video"]) for batch in loader) == 200
        used.append((memory_mb("RssAnon"), threading.active_count()))
    assert used[-1][0] - used[0][0] < 5 and used[-1][1] <= used[0][1]
