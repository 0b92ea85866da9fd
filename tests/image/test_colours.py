"""Colour edits and blurs against Pillow, and what follows the lookup."""

import numpy as np
import PIL.Image
import PIL.ImageEnhance
import PIL.ImageFilter
import PIL.ImageOps
import pytest
import torch

from tensoryard.errors import DecodeError
from tensoryard.image import Edit, Lookup, mix_pairs
from tests.image.support import after, canvas_of, largest_difference, noise
from tests.samples import picture

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]

# Amounts, what Pillow does with one, and by how many levels we may differ.
EDITS = {
    Edit.BRIGHTNESS: ([0.1, 1.9], lambda image, f: PIL.ImageEnhance.Brightness(image).enhance(f), 1),
    Edit.CONTRAST: ([0.1, 1.9], lambda image, f: PIL.ImageEnhance.Contrast(image).enhance(f), 2),
    Edit.SATURATION: ([0.1, 1.9], lambda image, f: PIL.ImageEnhance.Color(image).enhance(f), 2),
    Edit.SHARPNESS: ([0, 0.6, 1, 1.9], lambda image, f: PIL.ImageEnhance.Sharpness(image).enhance(f), 1),
    Edit.GREY: ([0], lambda image, _: image.convert("L").convert("RGB"), 0),
    Edit.INVERT: ([0], lambda image, _: PIL.ImageOps.invert(image), 0),
    Edit.AUTOCONTRAST: ([0], lambda image, _: PIL.ImageOps.autocontrast(image), 0),
    Edit.EQUALIZE: ([0], lambda image, _: PIL.ImageOps.equalize(image), 0),
    Edit.SOLARIZE: ([0, 77.5, 128, 256], PIL.ImageOps.solarize, 0),
    Edit.SOLARIZE_ADD: (
        [0, 99, 200],
        lambda image, n: image.point(lambda v: min(255, v + n) if v < 128 else v),
        0,
    ),
    Edit.POSTERIZE: ([1, 4, 8], PIL.ImageOps.posterize, 0),
    Edit.BOX_BLUR: (
        [0, 0.1, 0.7, 2, 9, 64],
        lambda image, r: image.filter(PIL.ImageFilter.GaussianBlur(r)),
        0,
    ),
}


def some_images(rng):
    flat = np.full((30, 20, 3), (0, 255, 77), np.uint8)
    return [
        picture(75, 100),
        noise(rng, 41, 33),
        noise(rng, 40, 50) // 3 + 50,
        noise(rng, 1, 1),
        noise(rng, 2, 9),
        flat,
    ]


@pytest.mark.parametrize("edit", EDITS, ids=lambda edit: edit.name)
def test_edits_match_pillow(kernels, rng, edit):
    amounts, by_pillow, tolerance = EDITS[edit]
    for pixels in some_images(rng):
        for amount in amounts:
            expected = by_pillow(PIL.Image.fromarray(pixels), amount)
            assert largest_difference(after(pixels, "edit", edit, amount), expected) <= tolerance, (
                amount,
                pixels.shape,
            )


@pytest.mark.parametrize(
    ("sigmas", "kernel"),
    [((0.1, 0.1), (23, 23)), ((2, 2), (23, 23)), ((2, 0.8), (9, 3)), ((300, 9), (1023, 1))],
)
def test_blur_is_a_gaussian_with_reflected_edges(kernels, rng, sigmas, kernel):
    for pixels in some_images(rng):
        expected = pixels.astype(float)
        for axis, sigma, taps in zip((1, 0), sigmas, kernel):
            weights = np.exp(-0.5 * ((np.arange(taps) - taps // 2) / sigma) ** 2)
            wider = np.pad(expected, [(taps // 2 * (each == axis),) * 2 for each in range(3)], "reflect")
            expected = np.lib.stride_tricks.sliding_window_view(wider, taps, axis) @ (weights / weights.sum())
        assert largest_difference(after(pixels, "blur", np.array([sigmas]), kernel), expected) < 1


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (("blur", np.array([0.0]), (3, 3)), "sigma"),
        (("blur", np.array([np.nan]), (3, 3)), "sigma"),
        (("blur", np.array([1.0]), (1025, 3)), "kernel size"),
        (("edit", Edit.BOX_BLUR, 65), "radius"),
    ],
)
def test_a_blur_beyond_its_limits_is_refused(rng, step, cause):
    with pytest.raises(DecodeError, match=cause):
        after(noise(rng, 4, 4), *step)


def normalizing(dtype):
    return ((torch.arange(256) - torch.tensor([[120], [110], [100]])) / 60).to(dtype)


@pytest.mark.parametrize("dtype", FLOATS[:3])
def test_computing_a_lookup_gives_the_bits_of_its_table(kernels, rng, dtype):
    for _ in range(30):
        mean, std = torch.tensor(rng.uniform(0, 1, (2, 3, 1)) ** 3, dtype=torch.float32)
        table = ((torch.arange(256) / 255 - mean) / std).to(dtype)
        pixels = [noise(rng, 31, rng.integers(1, 60))] * 3
        canvas, lookup = canvas_of(*pixels), Lookup(table, mean.numpy(), std.numpy())
        assert lookup.arguments[2].size == (6 if dtype == torch.float32 else 0)  # Only float32 is computed.
        canvas.size = pixels[0].shape[:2]
        canvas.look_up(lookup)
        expected = table.gather(1, torch.from_numpy(pixels[0]).reshape(-1, 3).T.long())
        assert torch.equal(canvas.finish().flatten(2), expected.expand(3, -1, -1))


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float8_e4m3fn])
def test_erasing_after_the_lookup(rng, dtype):
    pixels = noise(rng, 200, 210)
    canvas = canvas_of(pixels, views=4)
    canvas.look_up(Lookup(normalizing(dtype)))
    nothing, rect, colour = (0, 0, 0, 0), (5, 9, 200, 180), (-1.37, 1e-6, 2.5)
    canvas.erase(np.array([nothing, rect, nothing, nothing]), colour)
    canvas.erase(np.array([nothing, nothing, rect, rect]), seeds=np.array([0, 0, 0.25, 0.5]))
    whole, coloured, first, second = (image.double() for image in canvas.finish())
    inside = np.s_[:, 9:189, 5:205]
    assert (
        coloured[inside] == torch.tensor(colour, dtype=torch.float64).to(dtype).double().view(3, 1, 1)
    ).all()
    values = first[inside]
    assert abs(values.mean()) < 0.02 and abs(values.std() - 1) < 0.02 and abs((values**4).mean() - 3) < 0.15
    for other in [second[inside], values.roll(1, 0), values.roll(1, 1), values.roll(1, 2)]:
        assert abs((values * other).mean()) < 0.02
    for image in (coloured, first):
        image[inside] = whole[inside]
        assert torch.equal(image, whole)


@pytest.mark.parametrize("layout", ["channels last", "contiguous", "strided"])
@pytest.mark.parametrize("dtype", [torch.uint8, *FLOATS])
def test_pairs_are_blended_and_swap_their_boxes(kernels, dtype, layout):
    before = (torch.rand(7, 3, 11, 26, generator=torch.Generator().manual_seed(0)) * 255).to(dtype)
    images = before.clone(
        memory_format=torch.channels_last if layout == "channels last" else torch.contiguous_format
    )
    if layout == "strided":
        before, images = before[..., ::2], images[..., ::2]
    mix_pairs(images, np.array([0.3, 1, 1]), np.array([(0, 0, 0, 0), (2, 3, 9, 5), (0, 0, 0, 0)]))
    exact = before.double() if dtype == torch.float64 else before.float()
    blended, expected = 0.3 * exact[:2] + 0.7 * exact[[1, 0]], before.clone()
    expected[:2] = blended + 0.5 if dtype == torch.uint8 else blended
    expected[2:4, :, 3:8, 2:11] = before[[3, 2], :, 3:8, 2:11]
    assert torch.equal(images, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_float_is_blended_as_by_torch(kernels, rng, dtype):
    bits = np.arange(1 << 16).astype(np.int16)
    for partners in np.roll(bits, 7), rng.permutation(bits):
        images = torch.from_numpy(np.stack([bits, partners])).view(dtype).reshape(2, 1, 256, 256)
        expected = (0.3 * images.float() + 0.7 * images.float().flip(0)).to(dtype)
        mix_pairs(images, np.array([0.3]), np.array([(0, 0, 0, 0)]))
        torch.testing.assert_close(images, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("weights", "box", "cause"),
    [([1.5], (0, 0, 0, 0), "weight"), ([1], (3, 0, 2, 1), "outside"), ([1, 1], (0, 0, 0, 0), "each pair")],
)
def test_a_wrong_mix_is_refused(weights, box, cause):
    with pytest.raises(ValueError, match=cause):
        mix_pairs(torch.zeros(2, 3, 4, 4), np.array(weights), np.array([box]))
