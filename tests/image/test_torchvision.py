"""The kernels against torchvision's functions on tensors, with fixed parameters."""

import numpy as np
import pytest

from tensoryard.image import Edit, Interpolation
from tests.image.support import after, largest_difference, noise, psnr
from tests.samples import chw, picture

F = pytest.importorskip("torchvision.transforms.v2.functional")
pytestmark = pytest.mark.peers

EDITS = {
    Edit.BRIGHTNESS: (F.adjust_brightness, [0, 0.2, 1.8]),
    Edit.CONTRAST: (F.adjust_contrast, [0, 0.2, 1.8]),
    Edit.SATURATION: (F.adjust_saturation, [0, 0.2, 1.8]),
    Edit.HUE: (F.adjust_hue, [-0.5, -0.07, 0.2]),
    Edit.SHARPNESS: (F.adjust_sharpness, [0.01, 1.99]),
    Edit.SOLARIZE: (F.solarize, [0, 127.5, 128, 255]),
    Edit.POSTERIZE: (F.posterize, [0, 2, 8]),
    Edit.GREY: (lambda image, _: F.rgb_to_grayscale(image, 3), [0]),
    Edit.INVERT: (lambda image, _: F.invert(image), [0]),
    Edit.AUTOCONTRAST: (lambda image, _: F.autocontrast(image), [0]),
    Edit.EQUALIZE: (lambda image, _: F.equalize(image), [0]),
}


def hwc(tensor):
    return tensor.permute(1, 2, 0).numpy()


@pytest.mark.parametrize("edit", EDITS, ids=lambda edit: edit.name)
def test_edits_are_within_a_level(kernels, rng, edit):
    function, amounts = EDITS[edit]
    for pixels in [picture(75, 100), noise(rng, 41, 33), noise(rng, 40, 50) // 3 + 50]:
        for amount in amounts:
            expected = hwc(function(chw(pixels), amount))
            assert largest_difference(after(pixels, "edit", edit, amount), expected) <= 1, amount


@pytest.mark.parametrize("kernel", [(1, 3), (9, 9), (23, 23), (51, 5)])
def test_blur_is_within_a_level(kernels, rng, kernel):
    pixels = noise(rng, 41, 33)
    for sigmas in [(0.1, 0.1), (0.7, 1.3), (2, 2), (12, 12)]:
        expected = hwc(F.gaussian_blur(chw(pixels), list(kernel), list(map(float, sigmas))))
        assert largest_difference(after(pixels, "blur", np.array([sigmas]), kernel), expected) <= 1


@pytest.mark.parametrize("mode", ["BILINEAR", "BICUBIC"])
def test_resizes_are_close(kernels, mode):
    pixels = picture(150, 200)
    for width, height in [(64, 64), (224, 224), (200, 31)]:
        expected = hwc(F.resize(chw(pixels), [height, width], F.InterpolationMode[mode]))
        assert psnr(after(pixels, "resize", (width, height), Interpolation[mode]), expected) > 48


def test_a_turn_is_close_away_from_the_edges(kernels):
    """On tensors torchvision fades into the fill over one pixel, where Pillow and we do not."""
    pixels, centre = picture(100, 100), np.array([50, 50])
    cos, sin = np.cos(np.radians(30)), np.sin(np.radians(30))
    linear = np.array([[cos, -sin], [sin, cos]])
    matrix = np.c_[linear, centre - linear @ centre].ravel()
    expected = hwc(F.rotate(chw(pixels), 30, F.InterpolationMode.BILINEAR))
    ours = after(pixels, "warp", matrix, None, Interpolation.BILINEAR)
    assert largest_difference(ours[20:80, 20:80], expected[20:80, 20:80]) <= 1
