"""JPEGs of text and charts are resized as Pillow resizes them, and photos keep the fast path."""

import numpy as np
import pytest

from tensoryard.image import Interpolation, kernel_counts
from tests.image.graphics import graphic
from tests.image.support import Crop, Source, by_kernels, by_pillow, padded, psnr, random_rect
from tests.samples import encoded, picture

CAREFUL = "resize of text or line art"


@pytest.mark.parametrize("interpolation", list(Interpolation)[1:])
def test_any_graphic_reaches_35_decibels(rng, interpolation):
    for _ in range(60):
        size = tuple(rng.integers(60, 250, 2).tolist())
        options = {"quality": int(rng.choice([30, 75, 100])), "subsampling": int(rng.choice([0, 1, 2, 2]))}
        pixels = graphic(rng, size)
        source = Source.jpeg(padded(encoded(pixels[..., 0] if rng.random() < 0.1 else pixels, **options)))
        orientation = int(rng.choice([1, 1, 3, 6]))
        size = size[::-1] if orientation > 4 else size
        box = random_rect(rng, size) if rng.random() < 0.5 else (0, 0, *size)
        scales = np.exp(rng.uniform(-2, 1)) * rng.uniform(0.7, 1.4, 2)
        resized = tuple(np.maximum(box[2:] * scales, 8).astype(int).tolist())
        crop = Crop(box, resized, (0, 0, *resized), orientation, rng.random() < 0.5, interpolation)
        expected = by_pillow(source, crop)
        for each in source, source.without_index(), Source.raw(np.asarray(source.image)):
            assert psnr(by_kernels(each, crop), expected) >= 35


@pytest.mark.parametrize("interpolation", [Interpolation.BILINEAR, Interpolation.BICUBIC])
def test_a_photo_takes_no_second_pass(interpolation):
    source = Source.jpeg(padded(encoded(picture(200, 300, 0), subsampling=2)))
    before = kernel_counts()[CAREFUL]
    by_kernels(source, Crop((0, 0, 300, 200), (99, 99), (0, 0, 99, 99), interpolation=interpolation))
    assert kernel_counts()[CAREFUL] == before
