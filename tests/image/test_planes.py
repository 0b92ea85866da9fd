"""Images that are not uint8 RGB: native pixels and tensors of any dtype."""

import itertools
import struct
import zlib

import numpy as np
import PIL.Image
import pytest
import torch

from tensoryard.format import address_of
from tensoryard.image import (
    NUMBER_TYPES,
    Canvas,
    Encoding,
    ImageBatch,
    Interpolation,
    UnreadableSample,
    upright,
)
from tensoryard.transforms import Normalize
from tests.image.support import Source, canvas_of, noise
from tests.samples import encoded, picture


def filtered(pixels):
    """The rows of (H, W, bytes), with PNG's five filters in turn."""
    around = np.pad(pixels.astype(int), [(1, 0), (1, 0), (0, 0)])
    neighbours = left, above, corner = np.array([around[1:, :-1], around[:-1, 1:], around[:-1, :-1]])
    paeth = np.choose(abs(left + above - corner - neighbours).argmin(0), neighbours)
    guesses = [0 * left, left, above, (left + above) // 2, paeth]
    return b"".join(
        bytes([y % 5]) + (row - guesses[y % 5][y]).astype(np.uint8).tobytes() for y, row in enumerate(pixels)
    )


def png_of(pixels):
    """From (H, W, C) of uint8 or uint16, of which Pillow cannot write all."""

    def chunk(name, data):
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))

    height, width, channels = pixels.shape
    header = struct.pack(">2I5B", width, height, 8 * pixels.itemsize, [0, 4, 2, 6][channels - 1], 0, 0, 0)
    rows = filtered(pixels.astype(pixels.dtype.newbyteorder(">")).view(np.uint8))
    data = zlib.compress(rows)
    chunks = (
        chunk(b"IHDR", header) + chunk(b"IDAT", data[:40]) + chunk(b"IDAT", data[40:]) + chunk(b"IEND", b"")
    )
    return b"\x89PNG\r\n\x1a\n" + chunks


def native_canvas(*images, stored=png_of, encoding=Encoding.OTHER, orientation=1, read=None):
    files = [np.frombuffer(stored(image), np.uint8) for image in images]
    batch = ImageBatch.of_native(
        np.array([address_of(file) for file in files]),
        [len(file) for file in files],
        [(*image.shape[:2], orientation, encoding) for image in images],
        [image.shape[2] for image in images],
        [NUMBER_TYPES[getattr(torch, image.dtype.name)] for image in images],
        files,
        read,
    )
    return Canvas(batch, None, np.arange(len(images)))


def samples(rng, channels, dtype=np.uint16):
    return rng.integers(0, np.iinfo(dtype).max, (23, 31, channels), dtype, endpoint=True)


@pytest.mark.parametrize(("channels", "dtype"), list(itertools.product([1, 2, 3, 4], [np.uint8, np.uint16])))
def test_a_png_keeps_its_samples_in_every_orientation(rng, channels, dtype):
    pixels = samples(rng, channels, dtype)
    for orientation in range(1, 9):
        canvas = native_canvas(pixels, orientation=orientation)
        canvas.crop((2, 3), (9, 7))
        (ours,) = canvas.finish()
        assert ours.is_contiguous() and ours.numpy().dtype == dtype
        assert np.array_equal(ours.numpy().transpose(1, 2, 0), upright(pixels, orientation)[3:10, 2:11])


def test_a_grey_jpeg_has_one_channel():
    source = Source.jpeg(encoded(picture(40, 50, 0)[..., 0]))
    grey = np.asarray(source.image)[..., :1]
    (ours,) = native_canvas(grey, stored=lambda _: source.data, encoding=Encoding.JPEG).finish()
    assert np.array_equal(ours[0], grey[..., 0])


def test_other_files_go_to_the_reader(rng):
    pixels = samples(rng, 7)
    canvas = native_canvas(
        pixels,
        stored=np.ndarray.tobytes,
        read=lambda file: np.frombuffer(file, np.uint16).reshape(pixels.shape).transpose(2, 0, 1),
    )
    canvas.flip(np.array([True]))
    assert np.array_equal(canvas.finish()[0].numpy(), pixels[:, ::-1].transpose(2, 0, 1))


@pytest.mark.parametrize("interpolation", list(Interpolation))
@pytest.mark.parametrize("size", [(11, 9), (50, 23), (64, 70)])
def test_sixteen_bits_are_resized_as_pillow_resizes_floats(kernels, rng, interpolation, size):
    pixels = samples(rng, 2)
    canvas = native_canvas(pixels)
    canvas.resize(size, interpolation)
    for ours, plane in zip(canvas.finish()[0].numpy(), pixels.transpose(2, 0, 1)):
        image = PIL.Image.fromarray(plane.astype(np.float32))
        theirs = np.asarray(image.resize(size, PIL.Image.Resampling[interpolation.name])).clip(0, 65535)
        assert abs(ours - theirs).max() <= 0.55


@pytest.mark.parametrize("interpolation", list(Interpolation)[:3])
@pytest.mark.parametrize("tilt", [(0, 0), (0.004, -0.006)])
def test_floats_are_warped_as_pillow_warps_them(rng, interpolation, tilt):
    depth = rng.uniform(0, 80, (37, 45)).astype(np.float32)
    matrix = (0.9371, 0.2113, -3.317, -0.1719, 1.1013, 2.113, *tilt)
    canvas = Canvas([torch.from_numpy(depth)], None, np.arange(1))
    canvas.warp(matrix, (50, 40), interpolation, fill=-7)
    theirs = PIL.Image.fromarray(depth).transform(
        (50, 40),
        PIL.Image.Transform.PERSPECTIVE,
        matrix,
        PIL.Image.Resampling[interpolation.name],
        fillcolor=-7,
    )
    assert np.isclose(canvas.finish()[0], theirs, atol=1e-3).mean() > 0.998


def test_unknown_depth_spreads_no_further_than_the_filter():
    depth = torch.ones(8, 8)
    depth[3, 3] = torch.nan
    canvas = Canvas([depth], None, np.arange(1))
    canvas.warp((1, 0, 1, 0, 1, 0), None, Interpolation.BICUBIC, fill=1)
    canvas.resize((16, 8))
    assert canvas.finish()[0].isnan().nonzero().tolist() == [[3, column] for column in range(3, 7)]


@pytest.mark.parametrize("dtype", [*NUMBER_TYPES, torch.complex64, torch.float8_e4m3fn])
@pytest.mark.parametrize("stack", [torch.stack, list])
def test_any_tensor_is_moved_without_change(rng, dtype, stack):
    numbers = torch.from_numpy(rng.integers(0, 2 if dtype == torch.bool else 9, (3, 2, 5, 6, 7)))
    canvas = Canvas(stack(list(numbers.to(dtype))), None, np.arange(3))
    canvas.flip(np.ones(3, bool))
    canvas.crop((-1, 2), (8, 4), fill=0)
    ours, expected = canvas.finish(), torch.nn.functional.pad(numbers.flip(-1), (1, 0, -2, 0)).to(dtype)
    assert ours.dtype == dtype and torch.equal(ours.to(torch.complex128), expected.to(torch.complex128))


def test_large_integers_survive_a_move():
    canvas = Canvas([torch.tensor([[2**62 + 1, -(2**62) - 3]])], None, np.arange(1))
    canvas.resize((4, 1), Interpolation.NEAREST)
    assert canvas.finish()[0].tolist() == [[2**62 + 1] * 2 + [-(2**62) - 3] * 2]


def test_stacks_of_unequal_counts_are_a_list_under_one_size():
    canvas = Canvas([torch.ones(count, 4, 5, dtype=torch.bool) for count in (2, 0, 3)], None, np.arange(3))
    canvas.resize((6, 7), Interpolation.NEAREST)
    assert [tuple(each.shape) for each in canvas.finish()] == [(2, 7, 6), (0, 7, 6), (3, 7, 6)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_normalizing_divides_each_image_by_its_own_range(kernels, rng, dtype):
    images, mean, std = [samples(rng, 2), samples(rng, 2, np.uint8)], [0.4, 0.5], [0.2, 0.3]
    canvas = native_canvas(*images)
    canvas.normalize(mean, std, dtype, full_range=True)
    canvas.crop((-1, 0), (32, 23), fill=-0.5)
    ours, exact = canvas.finish(), np.float64 if dtype == torch.float64 else np.float32
    for each, image, most in zip(ours, images, (65535, 255)):
        theirs = torch.from_numpy((image.astype(exact) / exact(most) - exact(mean)) / exact(std))
        assert torch.equal(each[..., 1:], theirs.permute(2, 0, 1).to(dtype)) and (each[..., 0] == -0.5).all()


def test_unlike_images_are_listed_but_never_stacked(rng):
    canvas = native_canvas(samples(rng, 3), samples(rng, 1, np.uint8))
    assert [(each.dtype, len(each)) for each in canvas.finish()] == [(torch.uint16, 3), (torch.uint8, 1)]
    canvas.resize((8, 8))
    with pytest.raises(UnreadableSample, match="1 channels of uint8 cannot be stacked") as caught:
        canvas.finish()
    assert caught.value.row == 1


def test_what_planes_cannot_take_is_refused(rng):
    canvas = native_canvas(samples(rng, 4))
    with pytest.raises(ValueError, match="an image of uint16"):
        canvas.crop((-1, -1), (8, 8), fill=-1)
    with pytest.raises(ValueError, match="is for three channels"):
        canvas.crop((-1, -1), (8, 8), fill=(1, 2, 3))
    with pytest.raises(ValueError, match="does not fit an image of 4 channels"):
        canvas.normalize([0, 0, 0], 1, torch.float32)


def test_noise_differs_between_planes():
    canvas = Canvas([torch.zeros(2, 80, 80)], None, np.arange(1))
    canvas.erase(np.array([[0, 0, 80, 79]]), seeds=np.array([0.3]))
    (ours,) = canvas.finish()
    assert not ours[:, 79].any() and abs(ours[:, :79].std() - 1) < 0.03
    assert abs(torch.corrcoef(ours.flatten(1))[0, 1]) < 0.05


@pytest.mark.parametrize("numbers", ["levels", "looked up", "looked up and flipped", "native"])
def test_the_output_is_padded_in_its_own_units(kernels, rng, numbers):
    images = [noise(rng, 5, 9), noise(rng, 7, 4)]
    canvas = native_canvas(*images) if numbers == "native" else canvas_of(*images)
    if numbers == "native":
        canvas.normalize(0.5, 0.2, torch.float32)
    elif numbers != "levels":
        canvas.look_up(Normalize(0.5, 0.2).lookup)
    if numbers == "looked up and flipped":
        canvas.flip(np.ones(2, bool))
    expected = torch.full((2, 3, 8, 9), 3.0)
    for slot, image in zip(expected, canvas.finish()):
        slot[:, : image.shape[1], : image.shape[2]] = image
    canvas.pad_output((9, 8), 3)
    assert torch.equal(canvas.finish().float(), expected)
