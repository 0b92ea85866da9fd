"""Mosaics, perspectives, instance masks, and where points end up."""

import colorsys
import itertools

import numpy as np
import PIL.Image
import PIL.ImageDraw
import pytest
import torch

from tensoryard.errors import CorruptError, SchemaError
from tensoryard.format import address_of
from tensoryard.image import (
    Canvas,
    Edit,
    Encoding,
    ImageBatch,
    Interpolation,
    UnreadableSample,
    encode_instances,
    kernel_counts,
)
from tests.image.support import (
    Source,
    after,
    canvas_of,
    largest_difference,
    noise,
    random_matrix,
    random_rect,
)
from tests.samples import encoded, picture


def stored_instances(*cells):
    arrays = [np.frombuffer(cell, np.uint8) for cell in cells]
    return ImageBatch.of_instances(np.array(list(map(address_of, arrays))), list(map(len, cells)), arrays)


def instance_canvas(*masks, views=1):
    return Canvas(stored_instances(*map(encode_instances, masks)), None, np.arange(len(masks)), views)


def random_steps(rng, canvas, interpolation=Interpolation.NEAREST):
    """The same kind of step for all rows, with numbers for each."""
    count = len(canvas.ids)
    for choice in rng.integers(6, size=rng.integers(4)):
        sizes = rng.integers(8, 50, (count, 2))
        matrices = np.array([random_matrix(rng, size) for size in canvas.sizes]) + rng.normal(0, 1e-3, 6) * (
            rng.random() < 0.7
        )
        if choice == 0:
            rects = np.array([random_rect(rng, size) for size in canvas.sizes])
            canvas.crop(rects[:, :2], rects[:, 2:])
        elif choice == 1:
            canvas.crop(rng.integers(-9, 9, (count, 2)), sizes, fill=0)
        elif choice == 2:
            canvas.resize(sizes, interpolation)
        elif choice == 3:
            canvas.warp(matrices, sizes, interpolation)
        elif choice == 4:
            canvas.warp(np.c_[matrices, rng.uniform(-0.003, 0.003, (count, 2))], sizes, interpolation)
        else:
            canvas.flip(rng.random(count) < 0.7, vertical=rng.random() < 0.5)


def join_at_random(rng, canvas, fill=0):
    """Four tiles that meet at a point. Returns their corners."""
    tiles = canvas.sizes.reshape(-1, 4, 2)
    corners = rng.integers(0, 60, (len(tiles), 1, 2)) - tiles * [[1, 1], [0, 1], [1, 0], [0, 0]]
    canvas.join(4, corners.reshape(-1, 2), (60, 50), fill)
    return corners


@pytest.mark.parametrize("interpolation", list(Interpolation)[:3])
def test_a_perspective_is_pillows(kernels, rng, interpolation):
    for seed in range(10):
        pixels = picture(40, 50, seed)
        matrix = np.r_[random_matrix(rng, (50, 40)), rng.uniform(-0.02, 0.02, 2)]
        resampling = PIL.Image.Resampling[interpolation.name]
        theirs = PIL.Image.fromarray(pixels).transform(
            (60, 45), PIL.Image.Transform.PERSPECTIVE, matrix, resampling, fillcolor=(1, 2, 3)
        )
        ours = after(pixels, "warp", matrix, (60, 45), interpolation, (1, 2, 3))
        assert largest_difference(ours, theirs) <= (2 if interpolation else 0)


def test_channels_take_each_order(kernels, rng):
    pixels = noise(rng, 5, 7)
    for number, order in enumerate(itertools.permutations(range(3))):
        assert np.array_equal(after(pixels, "edit", Edit.PERMUTE, number), pixels[..., order])


@pytest.mark.parametrize("gains", [(0, 1, 1), (0.015, 1.7, 0.6), (-0.3, 0.3, 1.4), (0.5, 0, 0)])
def test_hsv_gains_are_those_of_colorsys(kernels, rng, gains):
    pixels = noise(rng, 20, 21)
    pixels[0, :3] = [[0, 0, 0], [255, 255, 255], [255, 0, 0]]
    hsv = np.array([colorsys.rgb_to_hsv(*pixel) for pixel in pixels.reshape(-1, 3) / 255])
    changed = np.c_[(hsv[:, 0] + gains[0]) % 1, np.minimum(hsv[:, 1:] * gains[1:], 1)]
    theirs = 255 * np.array([colorsys.hsv_to_rgb(*pixel) for pixel in changed]).reshape(pixels.shape)
    assert largest_difference(after(pixels, "edit", Edit.HSV, np.array([gains])), theirs) <= 0.51


@pytest.mark.parametrize("channels", [3, 2])
@pytest.mark.parametrize("interpolation", [Interpolation.NEAREST, Interpolation.BILINEAR])
def test_a_mosaic_equals_pasted_tiles(kernels, rng, channels, interpolation):
    for seed in range(25):
        images = [torch.from_numpy(noise(rng, *rng.integers(5, 40, 2))).permute(2, 0, 1) for _ in range(8)]
        canvas = Canvas([image[:channels] for image in images], None, np.arange(8))
        random_steps(rng, canvas, interpolation)
        tiles, corners = canvas.finish(), join_at_random(rng, canvas, fill=114).reshape(-1, 2) + 50
        pasted = torch.full((2, channels, 160, 160), 114, dtype=torch.uint8)
        for row, (tile, (left, top)) in enumerate(zip(tiles, corners)):
            pasted[row // 4, :, top : top + tile.shape[1], left : left + tile.shape[2]] = tile
        expected = Canvas(pasted[..., 50:100, 50:110], None, np.arange(2))
        for each in canvas, expected:
            random_steps(np.random.default_rng(seed), each, interpolation)
        for ours, theirs in zip(canvas.finish(), expected.finish(), strict=True):
            # Only a position exactly between two pixels may fall either way.
            assert ours.shape == theirs.shape and (abs(ours.int() - theirs) > 1).float().mean() < 0.01


def test_a_tile_that_is_not_seen_is_not_decoded():
    canvas = canvas_of(*[Source.jpeg(encoded(picture(30, 30, seed))) for seed in range(4)])
    canvas.join(4, [[0, 0], [30, 0], [0, 30], [30, 30]], (60, 60))
    canvas.warp((0.5, 0, 15, 0, 0.5, 15), None, Interpolation.BILINEAR)
    canvas.crop((40, 0), (20, 20))
    before = kernel_counts()
    canvas.finish()
    assert sum(count for name, count in (kernel_counts() - before).items() if "decode" in name) == 1


def test_tiles_that_only_pillow_reads_are_joined_and_a_bad_one_is_named(rng):
    pixels = [noise(rng, 4, 5) for _ in range(4)]
    sources = [Source(encoded(each, "BMP"), PIL.Image.fromarray(each), Encoding.OTHER) for each in pixels]
    canvas = canvas_of(*sources)
    canvas.join(2, [[0, 0], [5, 0]] * 2, (10, 4))
    assert np.array_equal(canvas.finish()[1].permute(1, 2, 0), np.hstack(pixels[2:]))
    canvas = canvas_of(*sources[:3], Source(b"nonsense", sources[3].image, Encoding.OTHER))
    canvas.join(2, [[0, 0], [5, 0]] * 2, (10, 4))
    with pytest.raises(UnreadableSample, match="record 3 of its mosaic") as caught:
        canvas.finish()
    assert caught.value.row == 1


def test_instances_come_back_as_they_were(kernels, rng):
    masks = [rng.random((count, 9, 13)) < share for count, share in [(0, 1), (3, 0), (2, 1), (19, 0.5)]]
    for ours, theirs in zip(stored_instances(*map(encode_instances, masks)).render(None), masks):
        assert ours.dtype == torch.bool and np.array_equal(ours, theirs)


def test_instances_of_version_1_stay_readable():
    stored = bytes.fromhex("01000000 02000000 02000000 04000000" + "04 02 04 02 01" + "00")
    masks = [[[0, 1, 1, 0], [0, 1, 0, 0]], [[0] * 4] * 2]
    assert stored_instances(stored).render(None)[0].int().tolist() == masks
    assert encode_instances(np.array(masks)) == stored


def test_an_object_takes_about_two_bytes_a_row():
    image = PIL.Image.new("1", (640, 480))
    PIL.ImageDraw.Draw(image).ellipse((100, 50, 500, 349), 1)
    assert len(encode_instances(np.asarray(image)[None])) < 2.2 * 300


@pytest.mark.parametrize(
    "masks", [np.zeros((4, 5), bool), np.arange(20).reshape(1, 4, 5), np.full((1, 2, 2), 0.5)]
)
def test_what_is_no_stack_of_bools_is_refused(masks):
    with pytest.raises(SchemaError, match="instance masks"):
        encode_instances(masks)


def test_damaged_instances_are_an_error(rng):
    stored = encode_instances(rng.random((2, 9, 13)) < 0.5)
    for damaged in stored[:9], stored[:-3], b"\2" + stored[1:], stored[:7] + b"\1" + stored[8:]:
        with pytest.raises((UnreadableSample, CorruptError), match="instance masks"):
            stored_instances(damaged).render(None)


@pytest.mark.parametrize("tiles", [1, 4])
def test_instances_follow_as_the_bits_of_an_image_do(kernels, rng, tiles):
    for _ in range(40):
        images = [noise(rng, *rng.integers(5, 40, 2)) for _ in range(4)]
        masks = [np.unpackbits(image, 2).transpose(2, 0, 1)[: 11 + n] for n, image in enumerate(images)]
        canvas, instances = canvas_of(*images), instance_canvas(*masks)
        random_steps(rng, canvas)
        if tiles == 4:
            join_at_random(rng, canvas)
            random_steps(rng, canvas)
        kept = [(rng.random(len(each)) < 0.8) | (np.arange(len(each)) == 0) for each in masks]
        instances.keep(np.concatenate(kept))
        instances.follow(canvas.geometry)
        bits = [np.unpackbits(image.numpy(), 0) for image in canvas.finish()]
        if tiles == 1:
            assert all(np.array_equal(a, b[: len(k)][k]) for a, b, k in zip(instances.finish(), bits, kept))
        else:
            (ours,) = instances.finish()
            firsts = ours[np.cumsum([0] + [each.sum() for each in kept[:3]])]
            assert len(ours) == sum(map(sum, kept)) and (firsts.sum(0).numpy() != bits[0][0]).mean() < 0.01


def test_each_view_keeps_its_own_instances():
    canvas = instance_canvas(np.eye(3, dtype=bool)[:, None], np.eye(2, dtype=bool)[:, None], views=2)
    canvas.keep(np.array([1, 1, 1, 1, 1, 1, 1, 0, 0, 1], bool))
    assert [each.tolist() for each in canvas[1:].finish()] == [[[[True, False]]], [[[False, True]]]]


def positions(width, height, factor=1):
    """A float image whose pixels hold where their centres lie."""
    xs, ys = np.meshgrid(np.arange(width * factor) + 0.5, np.arange(height * factor) + 0.5)
    return torch.from_numpy(np.stack([xs, ys]) / factor)


@pytest.mark.parametrize("tiles", [1, 4])
def test_the_matrix_leads_to_where_a_position_is_shown(rng, tiles):
    errors = []
    for _ in range(60):
        canvas = canvas_of(*[np.zeros((37, 45, 3), np.uint8)] * 4)
        if tiles == 4:
            join_at_random(rng, canvas)
        random_steps(rng, canvas, Interpolation.BILINEAR)
        shown = Canvas([positions(45, 37) + 100 * row for row in range(4)], None, np.arange(4))
        shown.follow(canvas.geometry, np.nan)
        for row, matrix in enumerate(canvas.geometry.matrices):
            image = shown.finish()[row // tiles].numpy() - 100 * row
            ys, xs = np.nonzero(((image > 6) & (image < 31)).all(0))
            expected = np.linalg.solve(matrix, [xs + 0.5, ys + 0.5, np.ones(len(xs))])
            errors += abs(expected[:2] / expected[2] - image[:, ys, xs]).ravel().tolist()
    assert len(errors) > 10_000 and np.quantile(errors, 0.9) < 0.1


def test_points_and_boxes_go_where_the_matrix_says():
    canvas = canvas_of(*[np.zeros((40, 40, 3), np.uint8)] * 2)
    canvas.crop((10, 0), (20, 40))
    canvas.warp((0.9, 0.1, -9, -0.1, 1.1, -5, 0.002, 0.001), (60, 60))
    geometry, rows = canvas.geometry, np.array([0, 1, 1, 1, 1])
    points = np.array([[5, 5], [12, 8], [20, 8], [12, 30], [20, 30]])
    moved, inside = geometry.points(points, rows)
    expected = np.c_[points, np.ones(5)] @ geometry.matrices[0].T
    assert np.allclose(moved, expected[:, :2] / expected[:, 2:]) and inside.tolist() == [False] + [True] * 4
    assert np.allclose(geometry.boxes([[12, 8, 20, 30]], rows[:1]), np.r_[moved[1:].min(0), moved[1:].max(0)])
    canvas.flip(np.array([True, True]))
    canvas.flip(np.array([False, True]), vertical=True)
    assert canvas.geometry.mirrored.tolist() == [True, False]
    assert np.allclose(canvas.geometry.points(points, rows)[0][:, 0], 59 - moved[:, 0])


@pytest.mark.parametrize(("theirs", "ours"), [(1, 3), (4, 1)])
def test_a_whole_multiple_shows_the_same_places(rng, theirs, ours):
    errors = []
    for _ in range(60):
        leader = Canvas([positions(20, 16, theirs)], None, np.arange(1))
        random_steps(rng, leader, Interpolation.BILINEAR)
        shown, follower = (Canvas([positions(20, 16, k)], None, np.arange(1)) for k in (theirs, ours))
        assert (
            leader.geometry.fits(follower.sizes).all() and not leader.geometry.fits(follower.sizes + 1).any()
        )
        for each in shown, follower:
            each.follow(leader.geometry, np.nan)
        large, small = sorted((shown.finish()[0], follower.finish()[0]), key=torch.numel, reverse=True)
        assert abs(follower.sizes - leader.sizes * ours / theirs).max() < 1
        between = torch.nn.functional.interpolate(large[None], small.shape[1:], mode="bilinear")[0]
        errors += abs(between - small)[((between > 3) & (between < 13)).all(0).expand(2, -1, -1)].tolist()
    assert len(errors) > 2000 and np.nanquantile(errors, 0.9) < 0.1


def test_crops_on_a_grid_give_exact_pairs(rng):
    small = torch.from_numpy(rng.random((9, 10)))
    large = small.repeat_interleave(4, 0).repeat_interleave(4, 1)
    leader, follower = Canvas([large], None, np.arange(1)), Canvas([small], None, np.arange(1))
    leader.grid = 4
    leader.crop(np.array([[7, 9]]), np.array([[22, 17]]))
    leader.flip(np.array([True]))
    follower.follow(leader.geometry)
    assert torch.equal(follower.finish()[0], leader.finish()[0][::4, ::4])
