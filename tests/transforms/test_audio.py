"""LogMel and SpecAugment."""

import numpy as np
import pytest
import torch
from transformers.audio_utils import mel_filter_bank

import tensoryard as ty
from tensoryard import transforms as T
from tensoryard._native import images
from tests.samples import same, table_of
from tests.sounds import audio_file, tone, voice
from tests.support import instruction_set


def sounds(values, **options):
    return table_of({"audio": ty.Audio(**options)}, {"audio": values})


def batch_of(table, *steps, **options):
    (batch,) = ty.Loader(table, len(table), transforms={"audio": steps}, processes=0, **options)
    return batch


def by_torch(samples, mels=80, fft=400, hop=160, rate=16000):
    window = torch.hann_window(fft, dtype=torch.float64)
    power = (
        torch.stft(torch.tensor(samples).double(), fft, hop, window=window, return_complex=True).abs() ** 2
    )
    filters = mel_filter_bank(fft // 2 + 1, mels, 0, rate / 2, rate, "slaney", "slaney")
    logs = (torch.tensor(filters.T) @ power[:, : len(samples) // hop]).clamp(1e-10).log10()
    return ((logs.clamp(logs.max() - 8) + 4) / 4).float()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mels": 128},
        {"fft": 1024, "hop": 256, "rate": 22050},
        {"mels": 20, "fft": 126, "hop": 200},
        {"fft": 512},
    ],
)
def test_log_mels_equal_an_exact_transform(options):
    values = [voice(length, seed=length) for length in (600, 2560, 9001)] + [np.zeros(999, np.float32)]
    values.append(np.concatenate([voice(3000), np.zeros(3000, np.float32), voice(700) / 100]))
    table = sounds(values, rate=options.get("rate", 16000))
    results = batch_of(table, T.LogMel(**options))["audio"]
    for result, samples in zip(results, values, strict=True):
        torch.testing.assert_close(result, by_torch(samples, **options), atol=2e-4, rtol=0)
    for name in images.instruction_sets()[:-1]:
        with instruction_set(name):
            assert same(batch_of(table, T.LogMel(**options))["audio"], results)


def test_a_length_fills_with_silence_and_cuts_only_on_request():
    values = [voice(length) for length in (1, 150, 1000, 3190, 3200, 5000)]
    table = sounds(values, rate=16000)
    batch = batch_of(table, T.LogMel(length=3200, truncate=True, mask="mask"))
    expected = [by_torch(np.pad(samples, (0, 3200))[:3200]) for samples in values]
    torch.testing.assert_close(batch["audio"], torch.stack(expected), atol=2e-4, rtol=0)
    assert batch["mask"].sum(1).tolist() == [1, 1, 7, 20, 20, 20]
    assert [each.shape[1] for each in batch_of(table, T.LogMel())["audio"]] == [1, 1, 6, 19, 20, 31]
    with pytest.raises(ValueError, match="record 5 has 5000 samples.*truncate=True"):
        batch_of(table, T.LogMel(length=3200))


def test_pad_masks_frames():
    table = sounds([voice(1600), voice(3200)], rate=16000)
    batch = batch_of(table, T.LogMel(), T.Pad(mask="mask"))
    assert batch["audio"].shape == (2, 80, 20) and batch["mask"].sum(1).tolist() == [10, 20]
    torch.testing.assert_close(batch["audio"][0, :, :10], by_torch(voice(1600)), atol=2e-4, rtol=0)
    assert batch_of(table, T.LogMel(), T.SpecAugment(), T.Pad(30))["audio"].shape == (2, 80, 30)


def test_the_rate_is_said_or_is_whispers():
    table = sounds([audio_file(tone(rate=rate), rate=rate) for rate in (16000, 44100)])
    usual, resampled = batch_of(table, T.LogMel(rate=16000))["audio"]
    torch.testing.assert_close(usual[:, 5:-5], resampled[:, 5:-5], atol=0.01, rtol=0)
    assert same(batch_of(table.select([0]), T.LogMel())["audio"], [usual])
    with pytest.raises(ValueError, match=r"record 1 has 44100.*LogMel\(rate="):
        batch_of(table, T.LogMel())


def test_arrays_python_steps_and_nulls_reach_log_mel():
    samples = voice(2000)
    array = table_of({"audio": ty.Array("float32", [None])}, [[samples]])
    listed = table_of({"audio": ty.ListOf(ty.Optional(ty.Audio(16000)))}, [[[None, samples]]])
    absent, present = batch_of(listed, T.LogMel(), T.SpecAugment(0, 0, 0))["audio"][0]
    for result in [
        batch_of(array, T.LogMel(rate=16000))["audio"][0],
        batch_of(sounds([-samples], rate=16000), torch.neg, T.LogMel())["audio"][0],
        present,
    ]:
        torch.testing.assert_close(result, by_torch(samples), atol=2e-4, rtol=0)
    assert absent is None


@pytest.mark.parametrize(
    ("field", "steps", "cause"),
    [
        (ty.Audio(), [torch.neg, T.LogMel()], "lose the rates"),
        (ty.Audio(), [T.Pad(), T.LogMel()], "before Pad"),
        (ty.Audio(), [T.SpecAugment()], "LogMel"),
        (ty.Audio(), [T.LogMel(), T.Pad(), T.SpecAugment()], "before Pad"),
        (ty.Array("float32", [None]), [T.LogMel()], "rate="),
        (ty.Array("int16", [None]), [T.LogMel(rate=16000)], "of floats"),
    ],
)
def test_steps_in_the_wrong_place_are_refused(field, steps, cause):
    with pytest.raises(ValueError, match=cause):
        ty.Loader(table_of({"audio": field}, [[]]), 1, transforms={"audio": steps})


def test_samples_that_are_not_finite_do_not_become_silence():
    table = sounds([voice(900), np.zeros(900)], rate=16000)
    with pytest.raises(ValueError, match="record 1.*not finite"):
        batch_of(table, lambda samples: samples / samples.abs().max(), T.LogMel())


def test_masks_are_drawn_uniformly_within_the_sound():
    table, mel = sounds([voice(6400)], rate=16000).select([0] * 600), T.LogMel(length=9600)
    plain = batch_of(table.select([0]), mel)["audio"]
    for step, axis, size, widest in [
        (T.SpecAugment(1, 27, 0, value=9), 2, 80, 27),
        (T.SpecAugment(0, 0, 1, 0.25, value=9), 1, 40, 10),
        (T.SpecAugment(0, 0, 1, 500, value=9), 1, 40, 40),
    ]:
        masked = batch_of(table, mel, step)["audio"]
        is_masked = masked == 9
        assert (is_masked | (masked == plain)).all() and not is_masked[..., 40:].any()
        lines = is_masked[..., :40].all(axis)
        assert lines.sum() * (3200 // size) == is_masked.sum() and lines[:, 0].any() and lines[:, -1].any()
        assert set(lines.sum(1).tolist()) == set(range(widest + 1))
        assert abs(lines.sum(1).float().mean() / widest - 0.5) < 0.05


def test_masks_depend_on_the_seed_and_the_sample_alone():
    table = sounds([voice(8000)] * 4, rate=16000)
    steps = T.LogMel(), T.SpecAugment()
    first = batch_of(table, *steps)["audio"]
    assert same([batch["audio"][0] for batch in ty.Loader(table, 1, transforms={"audio": steps})], first)
    assert not same(first[0], first[1]) and not same(batch_of(table, *steps, seed=1)["audio"], first)
