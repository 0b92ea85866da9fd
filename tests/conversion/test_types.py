"""A converted pipeline gives torchvision's values on every kind of column, or refuses."""

import random

import numpy as np
import PIL.Image
import pytest
import torch

import tensoryard as ty
from tensoryard import transforms as T
from tensoryard.compat.torchvision import convert
from tests.samples import chw, encoded, images, picture, same, table_of
from tests.transforms.support import lines_for_each_sample, load

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore:convert leaves")]
torchvision = pytest.importorskip("torchvision")
timm = pytest.importorskip("timm")
v1, v2 = torchvision.transforms, pytest.importorskip("torchvision.transforms.v2")
tv_tensors = torchvision.tv_tensors

PIXELS = picture(12, 14)
GREY = PIXELS[..., 0].copy()
DTYPES = ["uint8", "uint16", "int16", "int32", "float16", "float32", "float64"]
FLOATS = [torch.float32, torch.float64]


def planes(dtype, channels):
    shares = chw(PIXELS)[:channels].double() / 255
    dtype = getattr(torch, dtype)
    return (shares if dtype.is_floating_point else shares * torch.iinfo(dtype).max).to(dtype)


def arrays(value):
    return table_of({"image": ty.Array(value.dtype, tuple(value.shape))}, [[value]])


def first(table, steps, **options):
    return load(table, steps, processes=0, **options)["image"][0]


def assert_close(ours, theirs, levels=0.0, message=None):
    theirs = (
        theirs.as_subclass(torch.Tensor) if isinstance(theirs, torch.Tensor) else chw(np.atleast_3d(theirs))
    )
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), message
    extent = max(float(theirs.double().abs().max()), 1e-9)
    allowed = extent * (levels / 255 + (2e-3 if ours.dtype == torch.float16 else 1e-5))
    allowed = allowed if ours.is_floating_point() else max(allowed, 1)
    error = float((ours.double() - theirs.double()).abs().max())
    assert error <= allowed, message


def any_step(rng):
    dtype, scale = rng.choice([*FLOATS, torch.uint8]), rng.random() < 0.7
    return rng.choice(
        [
            v2.ToDtype(dtype, scale=scale or dtype == torch.uint8),
            v2.ToDtype(torch.float32, scale=True),
            v2.ToDtype({torch.Tensor: rng.choice(FLOATS), "others": None}, scale=scale),
            v1.ConvertImageDtype(rng.choice(FLOATS)),
            v2.Normalize([0.4], [0.25]),
            v1.Normalize([0.1, 0.2, 0.3], [0.5, 0.6, 0.7]),
            v2.Lambda(lambda image: image.float() / 2),
            v2.Lambda(lambda image: image[:1]),
            v2.RandomApply([v2.Lambda(lambda image: image.double())], 1),
            v2.Grayscale(rng.choice([1, 3])),
            v2.RGB(),
            v2.CenterCrop(10),
            v2.Pad(1),
            v2.RandomHorizontalFlip(1),
            v2.RandomApply([v2.RandomVerticalFlip(1)], 1),
            v2.RandomInvert(1),
        ]
    )


@pytest.mark.parametrize("column", ["Image", "native", *DTYPES])
def test_random_pipelines_give_torchvisions_values(column):
    rng, compared = random.Random(column), 0
    for _ in range(150):
        channels = 3 if column == "Image" else rng.choice([1, 3])
        dtype = {"Image": "uint8", "native": rng.choice(["uint8", "uint16", "float32"])}.get(column, column)
        value, steps = planes(dtype, channels), [any_step(rng) for _ in range(rng.randint(1, 5))]
        try:
            theirs = v2.Compose(steps)(value)
        except (TypeError, RuntimeError, ValueError):
            continue
        if column in DTYPES:
            table = arrays(value)
        else:
            table = images([value], pixels="native") if column == "native" else images([PIXELS])
        is_rounded = any(isinstance(step, v2.Grayscale) for step in steps)
        if not (is_rounded and any(isinstance(step, v2.Normalize | v1.Normalize) for step in steps)):
            levels = 4 if is_rounded else dtype == "float16"
            assert_close(first(table, steps), theirs, levels, f"{dtype} x {channels}: {steps}")
            compared += 1
    assert compared > 40


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [False, True])
def test_to_dtype_goes_by_the_column(dtype, scale):
    value, step = planes(dtype, 3), v2.ToDtype(torch.float32, scale=scale)
    assert_close(first(arrays(value), convert(step)), step(value))


def test_steps_taken_out_of_a_conversion_are_not_used_for_another_dtype():
    with pytest.raises(ValueError, match="for uint8 images only"):
        first(arrays(planes("float32", 3)), [*convert(v2.ToDtype(torch.float32))])


@pytest.mark.parametrize(
    "steps",
    [
        [v1.ToTensor()],
        [v1.Lambda(lambda image: np.asarray(image, np.float32) / 255), v1.ToTensor(), v1.Normalize(0.5, 0.2)],
        [v2.ToImage(), v2.Lambda(lambda image: image / 255), v2.ToDtype(torch.float32, scale=True)],
        [v1.Lambda(lambda image: image.convert("L")), v1.CenterCrop(8), v1.ToTensor()],
        [v1.Lambda(lambda image: image.convert("F")), v1.CenterCrop(8), v1.ToTensor()],
        [v1.Lambda(lambda image: image.convert("RGBA")), v1.RandomHorizontalFlip(1), v1.PILToTensor()],
        [v2.ToImage(), v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, scale=True)],
        [v1.Grayscale(), v1.ToTensor(), v1.Normalize((0.1307,), (0.3081,))],
    ],
    ids=range(8),
)
@pytest.mark.parametrize("given", [convert, v1.Compose, list])
def test_a_pipeline_for_pil_images_needs_no_convert(steps, given):
    assert_close(first(images([PIXELS]), given(steps)), v1.Compose(steps)(PIL.Image.fromarray(PIXELS)))


def test_the_steps_after_own_code_are_native_and_draw_from_the_loaders_seed():
    pipeline = v1.Compose([lambda image: image.convert("RGB"), v1.RandomResizedCrop(8), v1.ToTensor()])
    once, again = (load(images([PIXELS]), pipeline, 16, processes=0)["image"] for _ in range(2))
    assert once.shape == (16, 3, 8, 8) and same(once, again) and len(once.flatten(1).unique(dim=0)) > 8


def test_own_code_may_give_each_sample_another_type():
    def floats_if_bright(image):
        return image / 255 if image.max() > 100 else image

    pipeline = v2.Compose([v2.ToImage(), floats_if_bright, v2.ToDtype(torch.float32, scale=True)])
    values = [PIXELS, PIXELS // 4, PIXELS[::-1].copy()]
    for ours, pixels in zip(load(images(values), pipeline, processes=0)["image"], values):
        assert_close(ours, pipeline(pixels))


MNIST = v1.Compose([v1.Pad(2), v1.ToTensor(), v1.Normalize((0.1307,), (0.3081,))])


def test_a_pipeline_for_one_channel_gives_one():
    expected, file = MNIST(PIL.Image.fromarray(GREY)), encoded(GREY, "PNG")
    assert_close(first(images([file], pixels="native"), MNIST), expected)
    assert_close(first(arrays(torch.from_numpy(GREY)), MNIST), expected)
    assert_close(first(images([file]), [v1.Grayscale(), MNIST]), expected)
    assert_close(convert(MNIST)(PIL.Image.fromarray(GREY)), expected)
    assert lines_for_each_sample(images([file] * 4), [v1.Grayscale(), v1.CenterCrop(8), MNIST]) < 0.5


def test_one_mean_is_refused_for_grey_images_that_come_as_rgb_and_serves_colour_images():
    with pytest.raises(ValueError, match="normalises one channel.*Grayscale.*native"):
        first(images([encoded(GREY, "PNG")]), MNIST)
    mostly_colour = images([PIXELS, encoded(GREY, "PNG")])
    assert_close(first(mostly_colour, MNIST), MNIST(PIL.Image.fromarray(PIXELS)))


def test_normalize_without_floats_is_refused_as_torchvision_refuses_it():
    with pytest.raises(ValueError, match="takes floats.*ToDtype"):
        first(images([PIXELS]), [v2.Normalize([0.5], [0.5])])


def test_steps_inside_views_and_policies_are_converted_too():
    flip = T.RandomApply([v2.RandomHorizontalFlip(1)], 1)
    views = T.Views("image", [flip, v1.CenterCrop((12, 14)), v1.ToTensor()], count=2)
    loader = ty.Loader(images([PIXELS]), 1, transforms={"views": views})
    assert_close(next(iter(loader))["views"][0, 1], chw(PIXELS).flip(-1) / 255)
    assert all(step["native"] for step in loader.stats()["steps"])


def test_a_plain_function_between_such_steps_still_gets_a_tensor():
    steps = [v2.CenterCrop(8), lambda image: image / 255, v2.ToDtype(torch.float32, scale=True)]
    assert_close(first(images([PIXELS]), steps), v2.Compose(steps)(chw(PIXELS)))


def labelled():
    values = [np.full((8, 8, 3), level, np.uint8) for level in (0, 255)]
    return table_of({"image": ty.Image(size=(8, 8)), "label": ty.Array("int64")}, [values, [0, 1]])


@pytest.mark.parametrize("given", [convert, lambda step: [step]])
@pytest.mark.parametrize(
    "options",
    [
        {"mixup_alpha": 0.8, "cutmix_alpha": 1.0, "switch_prob": 0.3},
        {"mixup_alpha": 0.0, "cutmix_alpha": 0.5, "prob": 0.6, "label_smoothing": 0},
        {"mixup_alpha": 0.2, "label_smoothing": 0.3},
    ],
)
def test_timms_mixup_gives_its_labels_and_pixels(options, given):
    mixup = timm.data.Mixup(num_classes=2, **options)
    np.random.seed(0)
    pair = torch.tensor([0.0, 1.0]).view(2, 1, 1, 1).expand(2, 3, 64, 64)
    theirs = [mixup(pair.clone(), torch.tensor([0, 1])) for _ in range(1500)]
    steps = [T.Resize((64, 64)), T.Normalize(0, 1)]
    batch = load(labelled(), steps, 1500, batch_transforms=given(mixup))

    def summary(firsts, labels):
        shares, is_blend = firsts.mean((1, 2, 3)), ((firsts > 0) & (firsts < 1)).any(1).any(1).any(1)
        smoothing = mixup.label_smoothing
        assert torch.allclose(labels[:, 1], shares * (1 - smoothing) + smoothing / 2, atol=1e-4)
        return torch.stack(
            [shares.mean(), shares.std(), (shares == 0).float().mean(), is_blend.float().mean()]
        )

    expected = summary(torch.stack([x[0] for x, _ in theirs]), torch.stack([y[0] for _, y in theirs]))
    assert torch.allclose(summary(batch["image"][::2], batch["label"][::2]), expected, atol=0.05)


def test_what_cannot_mix_natively_is_refused_by_name():
    with pytest.raises(ValueError, match="cutmix_minmax"):
        convert(timm.data.Mixup(cutmix_minmax=(0.2, 0.8)))
    with pytest.raises(TypeError, match="put Resize in transforms"):
        load(labelled(), [], batch_transforms=[v2.Resize(4)])
