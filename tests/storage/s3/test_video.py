"""A clip costs the same from a long video as from a short one."""

import numpy as np
import pytest

import tensoryard as ty
from tensoryard import transforms as T
from tensoryard.storage import open_storage
from tests.videos import distance, plain_decode, video_file


@pytest.fixture(scope="module")
def data():
    noise = np.random.default_rng(0).integers(0, 256, (600, 64, 96, 3), np.uint8)
    data = video_file(noise, options={"g": "10", "qp": "1", "preset": "ultrafast"})
    assert len(data) > 5 << 20
    return data


@pytest.mark.parametrize("copy", [True, False])
def test_only_a_clips_packets_are_downloaded(location, proxy, data, copy):
    open_storage(location + "/clips").create("long.mp4", data)
    ty.pack(location + "/clips", location + "/table", copy=copy, workers=1)
    proxy.seen.clear()
    steps = {"video": [T.Clip(4, stride=2, start=333)]}
    (batch,) = ty.Loader(location + "/table", 1, transforms=steps, workers=1)
    assert distance(batch["video"][0], plain_decode(data, 340)[333::2]) <= 3
    assert proxy.downloaded() < len(data) / 6


def test_nested_videos_are_not_downloaded_whole_either(location, proxy, data):
    with ty.TableWriter(location, {"one": ty.Optional(ty.Video()), "some": ty.ListOf(ty.Video())}) as writer:
        writer.put_batch({"one": [None, data], "some": [[data], []]})
    proxy.seen.clear()
    steps = {name: [T.Clip(4, stride=2, start=333)] for name in ("one", "some")}
    (batch,) = ty.Loader(location, 2, transforms=steps, workers=1)
    assert all(
        distance(clip, plain_decode(data, 340)[333::2]) <= 3 for clip in [batch["one"][1], *batch["some"][0]]
    )
    assert proxy.downloaded() < len(data) / 3
