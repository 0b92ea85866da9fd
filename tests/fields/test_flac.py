"""The kernel for FLAC, against libFLAC."""

import io

import numpy as np
import pytest
import soundfile

from tensoryard._native import audio
from tests.sounds import audio_file, voice


def by_kernel(data, length):
    samples = np.empty(length, np.float32)
    return samples if audio.decode_flac(np.frombuffer(data, np.uint8), samples) else None


def check(data):
    channels = soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)[0]
    np.testing.assert_allclose(
        by_kernel(data, len(channels)), channels.mean(1, np.float64), atol=2e-7, rtol=0
    )
    assert by_kernel(data, len(channels) + 1) is None


def varied(channels):
    """Stretches that get each kind of subframe: speech, silence, noise, coarse steps and clicks."""
    rng, speech = np.random.default_rng(channels), voice(9000)
    clicks = np.where(np.arange(5000) % 700 == 0, 0.99, 0)
    sound = np.concatenate(
        [speech, np.zeros(9000), rng.uniform(-1, 1, 9000), np.rint(speech * 64) / 64, clicks]
    )
    return np.stack([sound * 0.9**number for number in range(channels)])


@pytest.mark.parametrize("subtype", ["PCM_S8", "PCM_16", "PCM_24"])
@pytest.mark.parametrize(
    ("channels", "rate", "level"), [(1, 16000, 0), (2, 11025, 0.6), (5, 37800, 1), (1, 11000, 1)]
)
def test_files_of_libflac(subtype, channels, rate, level):
    soundfile.write(
        file := io.BytesIO(), varied(channels).T, rate, subtype, format="FLAC", compression_level=level
    )
    check(file.getvalue())


@pytest.mark.parametrize(
    "options",
    [
        *({"ch_mode": mode} for mode in ("indep", "left_side", "right_side", "mid_side")),
        *({"lpc_type": "fixed", "min_prediction_order": n, "max_prediction_order": n} for n in "01234"),
        *({"min_prediction_order": n, "max_prediction_order": n} for n in ("1", "7", "12", "13", "32")),
        *({"frame_size": n} for n in ("16", "192", "1000", "65535")),
    ],
    ids=str,
)
def test_files_of_ffmpeg(options):
    check(audio_file(varied(2), "flac", codec_options=options))


def test_damaged_files_are_harmless():
    rng, clean = (
        np.random.default_rng(0),
        audio_file(varied(2)[:, ::20], "flac", codec_options={"frame_size": "192"}),
    )
    outcomes = set()
    for _ in range(2000):
        data = np.frombuffer(clean, np.uint8)[: rng.choice([len(clean), rng.integers(1, len(clean))])].copy()
        data[rng.integers(len(data), size=4)] = rng.integers(256, size=4)
        outcomes.add(by_kernel(data, 2050) is None)
    assert outcomes == {True, False}
