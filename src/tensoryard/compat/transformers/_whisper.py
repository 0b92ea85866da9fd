"""Whisper's feature extractor as a native step."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensoryard import transforms as T

_RATE = 16_000  # Its filters end at 8 kHz, whatever its rate is.


def _extractor_of(processor: Any) -> Any:
    return getattr(processor, "feature_extractor", processor)


def is_whisper(processor: Any) -> bool:
    """Of the class itself, since a subclass may compute anything."""
    kind = type(_extractor_of(processor))
    return kind.__name__ == "WhisperFeatureExtractor" and kind.__module__.startswith("transformers.")


def whisper_step(processor: Any) -> T.LogMel:
    """What a call of the extractor does by default. Sounds at other rates are resampled."""
    extractor = _extractor_of(processor)
    usual = {"sampling_rate": _RATE, "dither": 0, "padding_value": 0, "padding_side": "right"}
    for name, value in usual.items():
        if getattr(extractor, name, value) != value:
            raise ValueError(
                f"convert reproduces Whisper's extractor only with {name}={value!r}, and this one has "
                f"{getattr(extractor, name)!r}; call it in a Python step instead"
            )
    if extractor.return_attention_mask:  # Its mask then counts samples or frames, by how it is called.
        raise ValueError(
            "convert does not reproduce return_attention_mask=True; for a mask of frames, use "
            f"T.LogMel({extractor.feature_size}, length={extractor.n_samples}, mask='attention_mask')"
        )
    fresh = type(extractor)(feature_size=extractor.feature_size, n_fft=extractor.n_fft)
    if not np.array_equal(extractor.mel_filters, fresh.mel_filters):
        raise ValueError("the extractor's mel_filters have been changed; call it in a Python step instead")
    return T.LogMel(
        extractor.feature_size,
        extractor.n_fft,
        extractor.hop_length,
        rate=_RATE,
        length=extractor.n_samples,
        truncate=True,
    )
