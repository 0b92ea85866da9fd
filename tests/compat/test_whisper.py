"""convert against Whisper's own feature extractor."""

import numpy as np
import pytest
import soundfile
import torch

import tensoryard as ty
from tensoryard import transforms as T
from tests.samples import same, table_of
from tests.sounds import voice
from tests.support import sample_data

pytestmark = pytest.mark.peers


def converted(processor, table):
    from tensoryard.compat.transformers import convert

    (batch,) = ty.Loader(table, len(table), transforms={"audio": convert(processor)})
    return batch


def extractor_with(**options):
    from transformers import WhisperFeatureExtractor

    return WhisperFeatureExtractor(**options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"feature_size": 128, "chunk_length": 2},
        {"chunk_length": 1, "n_fft": 512, "hop_length": 150},
    ],
    ids=str,
)
def test_features_are_the_extractors(options):
    extractor = extractor_with(**options)
    longest = extractor.n_samples
    sounds = [voice(length, seed=length) for length in (1, 4001, longest - 30, longest + 500)]
    sounds.append(np.zeros(800, np.float32))
    expected = extractor(sounds, sampling_rate=16000, return_tensors="pt")
    batch = converted(extractor, table_of({"audio": ty.Audio(16000)}, [sounds]))
    torch.testing.assert_close(dict(batch), dict(expected), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "option",
    [{"dither": 1e-4}, {"sampling_rate": 22050}, {"padding_value": 1.0}, {"return_attention_mask": True}],
)
def test_an_option_that_is_not_reproduced_is_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        converted(extractor_with(**option), table_of({"audio": ty.Audio()}, [[]]))


def test_log_mel_has_the_extractors_mask_of_frames():
    sounds = [voice(length) for length in (1, 4001, 15990)]
    expected = extractor_with(chunk_length=1)(sounds, sampling_rate=16000, return_attention_mask=True)
    steps = {"audio": [T.LogMel(length=16000, mask="mask")]}
    (batch,) = ty.Loader(table_of({"audio": ty.Audio(16000)}, [sounds]), 3, transforms=steps)
    assert same(batch["mask"], torch.from_numpy(expected["attention_mask"]))


def test_whisper_hears_the_same_words():
    import soxr
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    paths = [sample_data("speech") / name for name in ("LJ001-0002.flac", "LJ001-0008.mp3")]
    processor = WhisperProcessor.from_pretrained("openai/whisper-tiny", local_files_only=True)
    model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny", local_files_only=True)
    sounds = [soxr.resample(*soundfile.read(path), 16000) for path in paths]
    theirs = processor(sounds, sampling_rate=16000, return_tensors="pt")
    ours = converted(processor, table_of({"audio": ty.Audio()}, [paths]))
    heard, expected = (
        processor.batch_decode(model.generate(**inputs, language="en"), skip_special_tokens=True)
        for inputs in (ours, theirs)
    )
    assert heard == expected and "comparatively modern" in heard[0]
