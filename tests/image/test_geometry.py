"""Resizes, padding and warps against Pillow and NumPy, and the masks, boxes and tensors that follow."""

import numpy as np
import PIL.Image
import pytest
import torch

from tensoryard._native import images
from tensoryard.errors import DecodeError
from tensoryard.format import dtype_of
from tensoryard.image import Canvas, ImageBatch, Interpolation, Padding, encode_mask
from tests.image.support import (
    Source,
    after,
    canvas_of,
    largest_difference,
    noise,
    padded,
    psnr,
    random_matrix,
    random_rect,
)
from tests.samples import encoded, picture
from tests.support import instruction_set

SMOOTH = [Interpolation.BILINEAR, Interpolation.BICUBIC, Interpolation.LANCZOS]
YES = np.array([True])


def pillow_filter(interpolation):
    return PIL.Image.Resampling[interpolation.name]


def random_size(rng, most=90):
    return tuple(rng.integers(1, most, 2).tolist())


@pytest.mark.parametrize("interpolation", SMOOTH)
def test_resizes_are_within_rounding_of_pillow(kernels, rng, interpolation):
    for _ in range(60):
        # Without room above and below, it would matter which axis is clipped first.
        pixels, size = noise(rng, *random_size(rng, 200)) // 2 + 64, random_size(rng)
        expected = PIL.Image.fromarray(pixels).resize(size, pillow_filter(interpolation))
        assert largest_difference(after(pixels, "resize", size, interpolation), expected) <= 2


@pytest.mark.parametrize("sampling", ["4:4:4", "4:2:0"])
@pytest.mark.parametrize("interpolation", list(Interpolation))
def test_resizes_of_jpegs(kernels, rng, interpolation, sampling):
    source = Source.jpeg(padded(encoded(picture(150, 200), subsampling=sampling)))
    for size in [(64, 64), (224, 224), (200, 31)]:
        expected = np.asarray(source.image.resize(size, pillow_filter(interpolation)))
        assert psnr(after(source, "resize", size, interpolation), expected) > 46


def test_overshoot_is_clipped(kernels):
    pixels = (
        np.kron(np.indices((4, 4)).sum(0) % 2 * 255, np.ones((8, 8))).astype(np.uint8)[..., None].repeat(3, 2)
    )
    expected = np.asarray(PIL.Image.fromarray(pixels).resize((77, 32), PIL.Image.Resampling.LANCZOS))
    assert largest_difference(after(pixels, "resize", (77, 32), Interpolation.LANCZOS), expected) <= 1


@pytest.mark.parametrize("padding", list(Padding))
def test_padding_equals_numpy(rng, padding):
    for _ in range(50):
        pixels, (left, top, right, bottom) = noise(rng, *random_size(rng, 12)), rng.integers(0, 30, 4)
        expected = np.pad(pixels, [(top, bottom), (left, right), (0, 0)], padding.name.lower())
        assert np.array_equal(
            after(pixels, "crop", (-left, -top), expected.shape[1::-1], 0, padding), expected
        )


@pytest.mark.parametrize("interpolation", SMOOTH[:2])
def test_smooth_warps_are_within_rounding_of_pillow(kernels, rng, interpolation):
    for _ in range(40):
        pixels, size = noise(rng, *random_size(rng)), random_size(rng)
        matrix = random_matrix(rng, pixels.shape[1::-1])
        expected = PIL.Image.fromarray(pixels).transform(
            size, PIL.Image.Transform.AFFINE, matrix, pillow_filter(interpolation), fillcolor=(9, 99, 199)
        )
        assert (
            largest_difference(after(pixels, "warp", matrix, size, interpolation, (9, 99, 199)), expected)
            <= 2
        )


@pytest.mark.parametrize("interpolation", SMOOTH[:2])
def test_shears_and_shifts_along_one_axis_are_within_rounding_of_pillow(kernels, rng, interpolation):
    for _ in range(25):
        pixels, size = noise(rng, *random_size(rng)), random_size(rng)
        shear, shift, whole = rng.uniform(-1, 1), rng.uniform(-40, 40), int(rng.integers(-9, 9))
        for matrix in [(1, shear, shift, 0, 1, whole), (1, 0, shift, 0, 1, 0), (1, 0, whole, 0, 1, shift)]:
            expected = PIL.Image.fromarray(pixels).transform(
                size, PIL.Image.Transform.AFFINE, matrix, pillow_filter(interpolation), fillcolor=(9, 99, 199)
            )
            ours = after(pixels, "warp", matrix, size, interpolation, (9, 99, 199))
            assert largest_difference(ours, expected) <= 2, matrix


@pytest.mark.parametrize("interpolation", SMOOTH[:2])
@pytest.mark.parametrize("name", images.instruction_sets()[1:])
def test_every_instruction_set_warps_to_the_portable_bytes(name, rng, interpolation):
    for _ in range(40):
        pixels, size = noise(rng, *random_size(rng)), random_size(rng)
        matrix = random_matrix(rng, pixels.shape[1::-1])
        with instruction_set(name):
            ours = after(pixels, "warp", matrix, size, interpolation, (9, 99, 199))
        with instruction_set("portable"):
            assert np.array_equal(ours, after(pixels, "warp", matrix, size, interpolation, (9, 99, 199)))


@pytest.mark.parametrize("interpolation", list(Interpolation)[:3])
def test_a_whole_shift_changes_no_pixel(kernels, rng, interpolation):
    pixels = noise(rng, 20, 30)
    assert np.array_equal(after(pixels, "warp", (1, 0, 4, 0, 1, 3), (26, 17), interpolation), pixels[3:, 4:])


@pytest.mark.parametrize("reach", [np.nan, np.inf, 1e30])
def test_a_warp_that_reaches_too_far_is_refused(rng, reach):
    with pytest.raises(DecodeError, match="warp reaches"):
        after(noise(rng, 5, 5), "warp", (1, reach, 0, 0, 1, 0))


def random_moves(rng, canvas, image, interpolation=Interpolation.NEAREST, fill=7):
    """Does the same few steps to the canvas and to a PIL image."""
    for choice in rng.integers(6, size=rng.integers(1, 6)):
        size = random_size(rng, 50)
        colour = (fill,) * 3 if image.mode == "RGB" else fill
        if choice == 0:
            left, top, width, height = random_rect(rng, image.size)
            canvas.crop((left, top), (width, height))
            image = image.crop((left, top, left + width, top + height))
        elif choice == 1:
            left, top = rng.integers(-20, 10, 2).tolist()
            canvas.crop((left, top), size, fill)
            image, before = PIL.Image.new(image.mode, size, colour), image
            image.paste(before, (-left, -top))
        elif choice == 2:
            canvas.resize(size, interpolation)
            image = image.resize(size, pillow_filter(interpolation))
        elif choice == 3:
            matrix = random_matrix(rng, image.size)
            canvas.warp(matrix, size, interpolation, fill)
            image = image.transform(
                size, PIL.Image.Transform.AFFINE, matrix, pillow_filter(interpolation), fillcolor=colour
            )
        else:
            canvas.flip(YES, vertical=choice == 5)
            image = image.transpose(PIL.Image.Transpose(choice - 4))
    return np.asarray(image)


def test_any_chain_of_nearest_steps_equals_pillow(rng):
    for _ in range(300):
        pixels = noise(rng, *random_size(rng, 60))
        canvas = canvas_of(pixels)
        expected = random_moves(rng, canvas, PIL.Image.fromarray(pixels))
        assert np.array_equal(canvas.finish()[0].permute(1, 2, 0), expected)


def stored_mask(numbers, dtype):
    mask = encode_mask(numbers, dtype_of(dtype))
    address = np.array([np.frombuffer(mask.data, np.uint8).ctypes.data])
    return ImageBatch.of_masks(address, len(mask.data), numbers.shape, mask, dtype_of(dtype))


FOLLOWERS = {
    "a mask": lambda numbers: stored_mask(numbers, "uint8"),
    "a wider mask": lambda numbers: stored_mask(numbers, "int64"),
    "an integer array": lambda numbers: [torch.tensor(numbers, dtype=torch.int16)],
    "a stack of them": lambda numbers: [torch.tensor(numbers, dtype=torch.int32).expand(2, -1, -1)],
}


@pytest.mark.parametrize("follower", FOLLOWERS)
def test_numbers_follow_a_smooth_image_by_their_nearest(follower):
    for seed in range(60):
        numbers = np.random.default_rng(seed).integers(0, 200, (37, 45), np.uint8)
        image, unused = canvas_of(np.zeros((37, 45, 3), np.uint8)), canvas_of(np.zeros((37, 45, 3), np.uint8))
        random_moves(
            np.random.default_rng(seed), image, PIL.Image.new("RGB", (45, 37)), Interpolation.BICUBIC
        )
        expected = random_moves(np.random.default_rng(seed), unused, PIL.Image.fromarray(numbers), fill=255)
        mask = Canvas(FOLLOWERS[follower](numbers), None, np.arange(1))
        mask.follow(image.geometry, 255)
        ours = mask.finish()[0].numpy()
        assert ours.shape[-2:] == expected.shape and (ours == expected).all()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_a_stack_of_no_masks_follows_too(rng, dtype):
    for _ in range(20):
        image = canvas_of(np.zeros((37, 45, 3), np.uint8))
        shape = random_moves(rng, image, PIL.Image.new("L", (45, 37)), Interpolation.BILINEAR).shape
        masks = Canvas([torch.zeros(0, 37, 45, dtype=dtype)], None, np.arange(1))
        masks.follow(image.geometry)
        assert masks.finish()[0].shape == (0, *shape)


def test_a_depth_map_is_interpolated(rng):
    for _ in range(60):
        depth = rng.uniform(0, 80, (37, 45)).astype(np.float32)
        image = canvas_of(np.zeros((37, 45, 3), np.uint8))
        expected = random_moves(rng, image, PIL.Image.fromarray(depth), Interpolation.BILINEAR, fill=7)
        follower = Canvas([torch.from_numpy(depth)], None, np.arange(1))
        follower.follow(image.geometry, 7)
        # A pixel on the very edge of a warp may fall on either side of it.
        assert np.isclose(follower.finish()[0], expected, atol=0.02).mean() > 0.98


@pytest.mark.parametrize("interpolation", SMOOTH)
def test_tensors_of_other_kinds_are_resized_as_pillow_does(rng, interpolation):
    depth = rng.uniform(0, 80, (37, 45)).astype(np.float32)
    canvas = Canvas([torch.from_numpy(depth)], None, np.arange(1))
    canvas.resize((20, 50), interpolation)
    expected = PIL.Image.fromarray(depth).resize((20, 50), pillow_filter(interpolation))
    assert np.allclose(canvas.finish()[0], expected, atol=0.01)


@pytest.mark.parametrize("fill", [-1, 256, 0.5])
def test_a_fill_must_fit_the_mask(fill):
    mask = Canvas(stored_mask(np.zeros((4, 5), np.uint8), "uint8"), None, np.arange(1))
    with pytest.raises(ValueError, match="a mask of uint8"):
        mask.crop((-1, -1), (8, 8), fill)


def test_a_box_still_holds_its_pixels(rng):
    kept = 0
    for _ in range(200):
        left, top, width, height = random_rect(rng, (45, 37))
        pixels = np.zeros((37, 45, 3), np.uint8)
        pixels[top : top + height, left : left + width] = 255
        canvas = canvas_of(pixels)
        ys, xs, _ = np.nonzero(random_moves(rng, canvas, PIL.Image.fromarray(pixels), fill=0))
        box = canvas.geometry.boxes(np.array([[left, top, left + width, top + height]]), np.array([0]))[0]
        assert (box >= 0).all() and (box.reshape(2, 2) <= canvas.sizes).all()
        if len(xs) > 50 and len(canvas.geometry.steps) == 1:
            kept += 1
            found = np.array([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1])
            assert (box[:2] <= found[:2] + 1).all() and (box[2:] >= found[2:] - 1).all()
            assert canvas.geometry.steps[0].kind.name == "WARP" or abs(box - found).max() <= 1
    assert kept > 10


def test_a_box_that_was_cropped_away_does_not_come_back():
    canvas = canvas_of(np.zeros((40, 40, 3), np.uint8))
    canvas.crop((20, 0), (20, 40))
    canvas.warp((0.7, 0.7, -10, -0.7, 0.7, 10))
    boxes = canvas.geometry.boxes(np.array([[0, 0, 10, 30], [25, 10, 35, 30]]), np.array([0, 0]))
    assert (np.prod(boxes[:, 2:] - boxes[:, :2], 1) > 0).tolist() == [False, True]
