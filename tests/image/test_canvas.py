"""Views, slices, and steps that apply to some images only."""

import io

import numpy as np
import PIL.Image
import pytest
import torch

from tensoryard.image import Canvas, Edit, Encoding, Interpolation, finish_together, kernel_counts
from tests.image.support import Source, batch_of, canvas_of, noise, padded, random_rect
from tests.samples import encoded, picture


def file_source(pixels, kind):
    if kind == "raw":
        return Source.raw(pixels)
    if kind in ("PNG", "BMP"):
        return Source(encoded(pixels, kind), Source.raw(pixels).image, Encoding.OTHER)
    source = Source.jpeg(padded(encoded(pixels, subsampling="4:2:0")))
    return source if kind == "indexed" else source.without_index()


def cropped(batch, rects, views, size):
    canvas = Canvas(batch, None, np.arange(len(batch)), views)
    canvas.crop(rects[:, :2], rects[:, 2:])
    if size:
        canvas.resize(size, Interpolation.BICUBIC)
    canvas.edit(Edit.HUE, 0.2)
    return canvas


@pytest.mark.parametrize("kind", ["indexed", "libjpeg", "raw", "PNG", "BMP"])
def test_views_share_one_decode_and_equal_separate_ones(kernels, rng, kind):
    batch = batch_of(*(file_source(picture(90, 120, seed), kind) for seed in range(3)))
    rects = np.array([random_rect(rng, (120, 90)) for _ in range(15)])
    large, small = cropped(batch, rects[:6], 2, (40, 40)), cropped(batch, rects[6:], 3, None)
    before = kernel_counts()
    together = finish_together([large[1:], small[1:]])
    decodes = sum(count for name, count in (kernel_counts() - before).items() if "decode" in name)
    assert decodes == (0 if kind == "raw" else 2)
    for view in range(2):
        assert torch.equal(together[0][view::2], cropped(batch, rects[view:6:2], 1, (40, 40)).finish()[1:])
    for view in range(3):
        alone = cropped(batch, rects[6 + view :: 3], 1, None).finish()[1:]
        assert all(torch.equal(a, b) for a, b in zip(together[1][view::3], alone, strict=True))


def test_a_slice_is_independent(rng):
    pixels = [noise(rng, 4, 5) for _ in range(3)]
    whole = canvas_of(*pixels)
    part = whole[1:2]
    part.edit(Edit.INVERT)
    assert np.array_equal(part.finish()[0].permute(1, 2, 0), 255 - pixels[1])
    assert np.array_equal(whole.finish()[1].permute(1, 2, 0), pixels[1])


def test_steps_for_some_rows_leave_the_others_alone(rng):
    pixels = noise(rng, 4, 6)
    canvas = canvas_of(pixels, views=4)
    canvas.size = 4, 6
    with canvas.only(np.array([True, True, False, False])):
        canvas.crop((1, 1), (3, 2))
        with canvas.only(np.array([True, False, True, False])):
            assert canvas.active.tolist() == [True, False, False, False]
            canvas.edit(Edit.INVERT)
            canvas.flip(np.ones(4, bool))
    assert canvas.size is None and canvas.mirrored.tolist() == [True, False, False, False]
    for ours, expected in zip(canvas.finish(), [255 - pixels[1:3, 3:0:-1], pixels[1:3, 1:4], pixels, pixels]):
        assert np.array_equal(ours.permute(1, 2, 0), expected)


def test_branches_that_end_at_one_size_are_stacked(rng):
    pixels = noise(rng, 4, 6)
    canvas = canvas_of(pixels, views=2)
    canvas.branch(
        np.array([1, 0]), [lambda: canvas.crop((0, 0), (2, 2)), lambda: canvas.crop((3, 1), (2, 2))]
    )
    assert np.array_equal(canvas.finish().permute(0, 2, 3, 1), [pixels[1:3, 3:5], pixels[:2, :2]])
    canvas.branch(np.array([0, 0]), [lambda: None, lambda: canvas.resize((5, 5))])
    assert canvas.size is None


def test_a_list_takes_blocks_of_few_sizes(rng, monkeypatch):
    monkeypatch.setattr("tensoryard.image._render._BLOCK_BYTES", 1024)
    pixels, asked = [noise(rng, 9, width) for width in (10, 11, 12, 50, 20, 19, 3)], []
    column = canvas_of(*pixels).finish(lambda size: asked.append(size) or np.empty(size, np.uint8))
    assert asked == [1024, 1408, 1024, 1024]
    assert all(np.array_equal(ours.permute(1, 2, 0), each) for ours, each in zip(column, pixels, strict=True))


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "RGB"])
def test_transparent_pixels_are_blended_as_by_pillow(rng, kind, mode):
    image, file = PIL.Image.fromarray(rng.integers(0, 256, (60, 70, 4), np.uint8)), io.BytesIO()
    (image.quantize() if mode == "P" else image.convert(mode)).save(file, kind)
    stored = PIL.Image.open(file).convert("RGBA")
    batch = batch_of(Source(file.getvalue(), stored, Encoding.OTHER))
    plain, blended = (Canvas(batch, None, np.arange(1)) for _ in range(2))
    blended.blend_alpha_on(200)
    expected = stored, PIL.Image.alpha_composite(PIL.Image.new("RGBA", stored.size, (200, 200, 200)), stored)
    for (ours,), theirs in zip(finish_together([plain, blended[:]]), expected):
        assert np.array_equal(ours.permute(1, 2, 0), theirs.convert("RGB"))
