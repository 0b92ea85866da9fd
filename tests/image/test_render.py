"""Crop, resize, orientation, paste, edits and lookup, on raw pixels."""

import colorsys
import ctypes
import mmap
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from tensoryard._native import images
from tensoryard.image import Edit, Interpolation, kernel_counts
from tensoryard.image._steps import NUMBER_TYPES, StepKind
from tests.image.support import (
    Crop,
    Refused,
    Source,
    by_kernels,
    by_pillow,
    noise,
    padded,
    psnr,
    random_jpeg,
    random_rect,
    record_of,
    render,
    step,
)
from tests.samples import encoded, picture
from tests.support import instruction_set, memory_mb

SMOOTH_FILTERS = [Interpolation.BILINEAR, Interpolation.BICUBIC, Interpolation.LANCZOS]


def random_source(rng):
    return Source.raw(noise(rng, *rng.integers(1, rng.choice([12, 200]), 2)))


def edit(kind, amount=0):
    return step(StepKind.EDIT, mode=kind, values=[amount])


def test_crops_are_exact_in_every_orientation(kernels, rng):
    for _ in range(400):
        source = random_source(rng)
        crop = Crop.random(rng, source.image.size, scaled=False)
        assert np.array_equal(by_kernels(source, crop), by_pillow(source, crop)), crop


def test_resizing_noise_is_within_rounding_of_pillow(kernels, rng):
    errors = []
    for _ in range(400):
        source = random_source(rng)
        crop = Crop.random(rng, source.image.size, scaled=True)
        errors.append((by_kernels(source, crop).astype(int) - by_pillow(source, crop)).ravel())
        assert abs(errors[-1]).max() <= 2, crop
    assert abs(np.concatenate(errors).mean()) < 0.02


@pytest.mark.parametrize(
    ("size", "resized"),
    [((300_000, 2), (7, 3)), ((2, 70_000), (3, 1)), ((3000, 900), (1, 1)), ((1, 1), (500, 70))],
)
def test_extreme_scales(kernels, rng, size, resized):
    source, crop = Source.raw(noise(rng, *size[::-1])), Crop.whole(size, resized)
    assert abs(by_kernels(source, crop).astype(int) - by_pillow(source, crop)).max() <= 2


def test_a_flat_colour_stays_flat(kernels, rng):
    source = Source.raw(np.full((190, 170, 3), (0, 255, 77), np.uint8))
    for _ in range(100):
        assert (by_kernels(source, Crop.random(rng, (170, 190), scaled=True)) == (0, 255, 77)).all()


def test_a_window_or_a_flip_changes_no_pixel(kernels, rng):
    for _ in range(100):
        source = random_source(rng)
        crop = Crop.random(rng, source.image.size, scaled=True)
        whole = by_kernels(source, replace(crop, window=(0, 0, *crop.resized), flip=False))
        left, top, width, height = crop.window
        expected = whole[top : top + height, left : left + width][:, :: -1 if crop.flip else 1]
        assert np.array_equal(by_kernels(source, crop), expected), crop


@pytest.mark.parametrize("name", images.instruction_sets()[1:])
def test_every_instruction_set_gives_the_portable_bytes(name, rng):
    for _ in range(300):
        source = random_source(rng)
        crop = Crop.random(rng, source.image.size, scaled=True)
        crop = replace(crop, interpolation=rng.choice(SMOOTH_FILTERS))
        edits = [edit(kind, rng.uniform(0, 2)) for kind in rng.choice(list(Edit), 4)]
        before = kernel_counts()
        with instruction_set("portable"):
            expected = by_kernels(source, crop, then=edits)
        with instruction_set(name):
            assert np.array_equal(by_kernels(source, crop, then=edits), expected), crop
        if crop.resized != crop.box[2:]:
            ran = kernel_counts() - before
            assert ran["resize"] == ran["resize (portable)"] > 0


@pytest.mark.parametrize("name", images.instruction_sets()[2:])
@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0", "grey"])
def test_the_planes_of_a_jpeg_are_resized_alike_by_every_set_that_sees_them(name, subsampling, rng):
    pixels = picture(230, 310) // 2 + noise(rng, 230, 310) // 8 + 40  # So dull that planes are resized.
    grey = subsampling == "grey"
    source = Source.jpeg(encoded(pixels[..., 0]) if grey else encoded(pixels, subsampling=subsampling))
    before = kernel_counts()
    for _ in range(100):
        crop = Crop.random(rng, source.image.size, scaled=True)
        crop = replace(crop, interpolation=rng.choice(SMOOTH_FILTERS))
        with instruction_set(images.instruction_sets()[1]):
            expected = by_kernels(source, crop)
        with instruction_set(name):
            assert np.array_equal(by_kernels(source, crop), expected), crop
    assert (kernel_counts() - before)["resize of text or line art"] < 100


def test_normalizing_gives_the_very_numbers_of_a_division(kernels, rng):
    source = Source.raw(noise(rng, 40, 51))
    record, levels = record_of(source), np.asarray(source.image).astype(np.float32) / 255
    # The last deviations have no reciprocal in float32.
    for deviations in [*rng.uniform(0.01, 3, (100, 3)), (1, 2, 1e-39)]:
        statistics = np.array([rng.uniform(0, 1, 3), deviations], np.float32)
        out, lookup = (
            np.empty_like(levels),
            (bytes(3 * 256 * 4), NUMBER_TYPES[torch.float32], statistics, False),
        )
        assert not images.render(record, [([], 0, [out[None]], lookup)], 1, [])
        with np.errstate(over="ignore"):
            assert np.array_equal(out, (levels - statistics[0]) / statistics[1])


def test_nothing_is_read_outside_the_pixels(kernels, rng):
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, 3 * page), np.uint8)
    protect = ctypes.CDLL(None).mprotect
    for offset in (0, 2 * page):
        assert protect(ctypes.c_void_p(memory.ctypes.data + offset), ctypes.c_size_t(page), 0) == 0
    for _ in range(500):
        source = Source.raw(noise(rng, *rng.integers(1, 20, 2)))
        start = rng.choice([page, 2 * page - len(source.data)])
        memory[start : start + len(source.data)] = np.frombuffer(source.data, np.uint8)
        crop = Crop.random(rng, source.image.size, scaled=rng.random() < 0.5)
        fenced = by_kernels(source, crop, data=memory.ctypes.data + start)
        assert np.array_equal(fenced, by_kernels(source, crop))


@pytest.mark.parametrize("scaled", [False, True])
def test_a_window_is_pasted_on_the_fill_colour(kernels, rng, scaled):
    for _ in range(60):
        source = random_source(rng)
        crop = Crop.random(rng, source.image.size, scaled=scaled)
        (width, height), (left, top, right, bottom) = crop.window[2:], rng.integers(0, 4, 4)
        expected = np.full((top + height + bottom, left + width + right, 3), (1, 2, 3), np.uint8)
        expected[top : top + height, left : left + width] = by_kernels(source, crop)
        pad = step(StepKind.PAD, (-left, -top, *expected.shape[1::-1]), fill=(1, 2, 3))
        pasted = by_kernels(source, crop, then=[pad], canvas=expected.shape[1::-1])
        assert np.array_equal(pasted, expected)


def test_an_empty_window_leaves_the_fill_colour(rng):
    pad = step(StepKind.PAD, (8, 0, 5, 8), fill=(255, 0, 128))
    filled = by_kernels(Source.raw(noise(rng, 8, 8)), Crop.whole((8, 8)), then=[pad], canvas=(5, 8))
    assert (filled == (255, 0, 128)).all()


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8"])
def test_lookup_comes_after_paste_and_edits(kernels, rng, dtype):
    lookup = rng.integers(0, np.iinfo(dtype).max, (3, 256), dtype)
    for _ in range(20):
        source = random_source(rng)
        crop = Crop.random(rng, source.image.size, scaled=rng.random() < 0.5)
        size = crop.window[2] + 1, crop.window[3]
        options = {"canvas": size, "then": [step(StepKind.PAD, (0, 0, *size)), edit(Edit.BRIGHTNESS, 0.9)]}
        levels = by_kernels(source, crop, **options)
        assert np.array_equal(by_kernels(source, crop, lookup=lookup, **options), lookup[[0, 1, 2], levels])


def test_erase(rng):
    pixels = noise(rng, 30, 40)
    for _ in range(20):
        left, top, width, height = rect = random_rect(rng, (40, 30))
        expected = pixels.copy()
        expected[top : top + height, left : left + width] = (9, 8, 7)
        edits = [edit(Edit.NONE), step(StepKind.ERASE, rect, fill=(9, 8, 7))]
        assert np.array_equal(by_kernels(Source.raw(pixels), Crop.whole((40, 30)), then=edits), expected)


@pytest.mark.parametrize("factor", [0, 0.37, 1, 1.61, 40])
@pytest.mark.parametrize("kind", [Edit.BRIGHTNESS, Edit.CONTRAST, Edit.SATURATION])
def test_blends_match_the_tensor_formulas(kernels, rng, kind, factor):
    pixels = noise(rng, 50, 61)
    image = torch.from_numpy(pixels)
    grey = (0.2989 * image[..., :1] + 0.587 * image[..., 1:2] + 0.114 * image[..., 2:]).to(torch.uint8)
    other = {Edit.BRIGHTNESS: 0, Edit.CONTRAST: grey.float().mean(), Edit.SATURATION: grey}[kind]
    expected = (float(factor) * image + (1.0 - factor) * other).clamp(0, 255).to(torch.uint8).numpy()
    ours = by_kernels(Source.raw(pixels), Crop.whole((61, 50)), then=[edit(kind, factor)])
    # Truncation turns a last-bit difference in float32 into a whole level.
    assert abs(ours.astype(int) - expected).max() <= 1
    assert (ours != expected).mean() < 0.02


@pytest.mark.parametrize("turns", [-0.5, -0.13, 0, 0.02, 1 / 3, 0.5])
def test_hue_matches_a_round_trip_through_hsv(kernels, rng, turns):
    pixels = noise(rng, 40, 50)
    pixels[0, :4] = [(0, 0, 0), (255, 255, 255), (255, 0, 0), (9, 9, 200)]
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in pixels.reshape(-1, 3) / 255]
    turned = np.array([colorsys.hsv_to_rgb((h + turns) % 1, s, v) for h, s, v in hsv])
    expected = (turned * 255.999).astype(int).reshape(pixels.shape)
    ours = by_kernels(Source.raw(pixels), Crop.whole((50, 40)), then=[edit(Edit.HUE, turns)])
    assert abs(ours - expected).max() <= 1
    assert (ours != expected).mean() < 0.01


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"stored": (21, 10)}, "do not match the size"),
        ({"stored": (2**62, 4)}, "a size is not"),
        ({"resized": (0, 5)}, "a size is not"),
        ({"orientation": 0}, "orientation"),
        ({"orientation": 6}, "crop is empty or outside"),
        ({"box": (1, 0, 20, 10)}, "crop is empty or outside"),
        ({"box": (-1, 0, 5, 5)}, "crop is empty or outside"),
        ({"box": (2**63 - 1, 0, 2, 5)}, "crop is empty or outside"),
        ({"box": (0, 0, 0, 5)}, "crop is empty or outside"),
        ({"window": (0, 1, 20, 10)}, "crop is empty or outside"),
        ({"window": (0, 0, -1, 10)}, "crop is empty or outside"),
        ({"then": [step(StepKind.PAD, (0, 0, 20, 11))]}, "do not end at the size"),
        ({"then": [step(StepKind.PAD, (-(2**63), 0, 20, 10))]}, "padding"),
        ({"encoding": 2}, "neither raw nor JPEG"),
        ({"index_size": -1}, "negative"),
        ({"then": [step(99)]}, "unknown kind"),
        ({"then": [edit(99)]}, "unknown kind"),
        ({"then": [edit(Edit.HUE, np.nan)]}, "amount"),
        ({"then": [step(StepKind.ERASE, (19, 0, 2, 1))]}, "erased rectangle"),
    ],
)
def test_a_wrong_job_is_refused(rng, fields, cause):
    of_crop = {name: value for name, value in fields.items() if name in ("box", "resized", "window")}
    others = {name: value for name, value in fields.items() if name not in of_crop}
    crop = replace(Crop.whole((20, 10)), **of_crop)
    with pytest.raises(Refused, match=cause):
        by_kernels(Source.raw(noise(rng, 10, 20)), crop, canvas=(20, 10), **others)


def test_a_failed_job_leaves_the_others_alone(rng):
    pixels, out = noise(rng, 4, 4), np.zeros((3, 4, 4, 3), np.uint8)
    source = Source.raw(pixels)
    records = np.concatenate([record_of(source, orientation) for orientation in (1, 9, 1)])
    edits = np.concatenate([edit(Edit.NONE), edit(Edit.NONE), edit(Edit.BRIGHTNESS, 0.5)])
    assert [number for number, _ in render(records, [edits], out)] == [1]
    assert np.array_equal(out, [pixels, 0 * pixels, pixels // 2])
    assert render(records[:0], [], out[:0]) == []
    with pytest.raises(ValueError, match="one row per job"):
        render(records, [edits[:2]], out)
    with pytest.raises(ValueError, match="1, 2, 4 or 8"):
        render(records, [], out, np.zeros((3, 256, 3), np.uint8))


def test_threads_do_not_share_scratch(rng):
    sources = [Source.jpeg(padded(random_jpeg(rng, "4:2:0"))) for _ in range(10)]
    work = [(source, Crop.random(rng, source.image.size, scaled=True)) for source in sources * 30]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda job: by_kernels(*job), work))
    assert all(np.array_equal(result, by_kernels(*job)) for result, job in zip(together, work))


@pytest.mark.parametrize("kernels", ["portable"], indirect=True)  # Its RGB is far over the 48 MiB.
def test_scratch_for_a_huge_image_is_given_back(kernels):
    source = Source.jpeg(encoded(np.tile(picture(100, 100), (60, 60, 1)))).without_index()
    crop = Crop.whole((6000, 6000), (32, 32))
    before = memory_mb("RssAnon")
    small = by_kernels(source, crop)
    assert memory_mb("RssAnon") - before < 20
    assert psnr(small, by_pillow(source, crop)) > 48
