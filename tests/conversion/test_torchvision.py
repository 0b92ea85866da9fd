"""torchvision and timm as oracles, for `convert` and for the transforms that it makes."""

import inspect
import random
import warnings
from collections import defaultdict

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch

import tensoryard as ty
from tensoryard import transforms as T
from tensoryard.compat.torchvision import convert
from tests.samples import chw, images, picture, psnr, same, table_of
from tests.support import require, sample_data
from tests.transforms.support import lines_for_each_sample, load

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("error:convert leaves")]
torchvision = pytest.importorskip("torchvision")
timm = pytest.importorskip("timm")
v1, v2 = torchvision.transforms, pytest.importorskip("torchvision.transforms.v2")
auto_augment = timm.data.auto_augment

MODE = v1.InterpolationMode
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# Brighter to the right, so that a flip shows, and with room for autocontrast.
PIXELS = (picture(30, 40, seed=3) * 0.5 + np.linspace(20, 100, 40)[:, None]).astype(np.uint8)


def as_tensor(image):
    return image.as_subclass(torch.Tensor) if isinstance(image, torch.Tensor) else chw(image)


def by_them(pipeline, count=1, pixels=PIXELS):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    return [as_tensor(pipeline(PIL.Image.fromarray(pixels))) for _ in range(count)]


def by_us(steps, count=1, pixels=PIXELS):
    return list(load(images([pixels]), steps, count, processes=0)["image"])


@pytest.mark.parametrize("name", [name for name in T.__all__ if hasattr(v2, name) and name != "Pad"])
def test_arguments_and_defaults_are_torchvisions(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters for module in (T, v2))
    for argument, parameter in theirs.items():
        if argument != "labels_getter":
            default = getattr(parameter.default, "value", parameter.default)
            assert (ours[argument].default or 0) == (default or 0), argument


# With fixed parameters.


@pytest.fixture(scope="module")
def photos():
    paths = sorted(sample_data("photos").glob("*/*"))[::25]
    return images(paths), [PIL.ImageOps.exif_transpose(PIL.Image.open(path)).convert("RGB") for path in paths]


@pytest.mark.parametrize(
    "step",
    [
        *(v2.Resize(150, mode) for mode in (MODE.NEAREST, MODE.BILINEAR, MODE.BICUBIC, MODE.LANCZOS)),
        v1.Resize(200, MODE.BICUBIC, max_size=240),
        v2.Resize(None, max_size=99),
        v2.RandomResize(120, 121),
        v2.RandomShortestSize(160, 200),
        v2.ScaleJitter((180, 120), (1.234, 1.234)),
        v2.RandomVerticalFlip(1),
        *(v1.Pad((3, 9, 20, 1), (9, 99, 199), mode) for mode in ("constant", "edge", "reflect", "symmetric")),
        v2.RandomRotation((20, 20), MODE.BILINEAR, fill=70),
        v1.RandomRotation((-33, -33), MODE.BICUBIC, expand=True),
        v2.RandomRotation((90, 90), expand=True),
        v2.RandomRotation((10, 10), center=(5, 40)),
        v2.RandomAffine((15, 15), None, (1.2, 1.2), (10, 10, -20, -20), MODE.BILINEAR),
        v1.RandomAffine((-50, -50), shear=(7, 7), interpolation=MODE.BICUBIC, center=(30, 90)),
        timm.data.create_transform(160, crop_mode="border", interpolation="bicubic", normalize=False),
    ],
    ids=lambda step: type(step).__name__,
)
def test_geometry_on_photos(photos, step):
    table, originals = photos
    ours, theirs = load(table, convert(step))["image"], [as_tensor(step(image)) for image in originals]
    assert [image.shape for image in ours] == [image.shape for image in theirs]
    scores = [min(psnr(*pair), 60) for pair in zip(ours, theirs)]
    assert np.mean(scores) >= 46 and min(scores) >= 35


@pytest.mark.parametrize(
    "step",
    [
        *(v2.ColorJitter(**{name: (1.7, 1.7)}) for name in ("brightness", "contrast", "saturation")),
        v2.ColorJitter(hue=(-0.2, -0.2)),
        v2.RandomGrayscale(1),
        v1.Grayscale(3),
        v2.GaussianBlur(9, 1.7),
        v1.GaussianBlur((3, 23), 2),
        v2.RandomSolarize(99.5, 1),
        v2.RandomInvert(1),
        v2.RandomPosterize(3, 1),
        v2.RandomEqualize(1),
        v2.RandomAutocontrast(1),
        v2.RandomAdjustSharpness(1.9, 1),
    ],
    ids=lambda step: type(step).__name__,
)
def test_colours_are_within_two_levels(step):
    pixels = picture(90, 70) // 2 + 40
    (ours,) = by_us(convert(step), pixels=pixels)
    assert (ours.int() - step(chw(pixels))).abs().max() <= 2


@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation", "hue"])
def test_colour_jitter_on_pil_photos(photos, name):
    """Pillow's hue passes through 8-bit HSV, so there torchvision's own two results differ by more."""
    originals = [image.resize((60, 40)) for image in photos[1]]
    for amount in (-0.2, 0.03, 0.5) if name == "hue" else (0.3, 1.7):
        step = v2.ColorJitter(**{name: (amount, amount)})
        theirs = torch.stack([chw(step(image)) for image in originals]).float()
        errors = (torch.stack(load(images(originals), convert(step))["image"]) - theirs).abs()
        own_errors = (step(torch.stack([chw(image) for image in originals])) - theirs).abs()
        assert errors.mean() < 0.6 and (errors <= (own_errors + 1 if name == "hue" else 2)).all()


def assert_same_outcomes(step, count):
    """For a step with few possible results: each side gives the other's, about as often."""
    results = torch.stack(by_us(convert(step), count) + by_them(step, count)).flatten(1)
    outcomes, numbers = results.unique(dim=0, return_inverse=True)
    # Where a pixel's centre falls on an edge of another, nearest neighbour may take either.
    alike = ((outcomes[:, None].short() - outcomes).abs() > 2).float().mean(2) < 0.004
    ours, theirs = alike[:, numbers].view(-1, 2, count).sum(2).T
    assert ours.all() and theirs.all()
    assert ((ours - theirs).abs() <= 4 * (ours + theirs).sqrt()).all()


@pytest.mark.parametrize(
    "step",
    [
        v2.RandAugment(1, 13, interpolation=MODE.BILINEAR, fill=(1, 99, 200)),
        v1.RandAugment(1),
        v2.TrivialAugmentWide(3, MODE.BILINEAR),
        v2.RandomCrop((31, 39), (1, 0, 2, 0), pad_if_needed=True, fill=200),
        v1.RandomCrop((32, 40), 2, padding_mode="reflect"),
        v2.RandomChoice([v2.RandomInvert(0.5), v2.RandomApply([v2.RandomVerticalFlip(1)], 0.8)], [1, 4]),
    ],
    ids=lambda step: type(step).__name__,
)
def test_policies_give_torchvisions_outcomes(step):
    assert_same_outcomes(step, 900)


@pytest.mark.parametrize("name", sorted(set(auto_augment.NAME_TO_OP) - {"GaussianBlurRand"}))
def test_each_of_timms_operations(name):
    settings = {"img_mean": (124, 116, 104), "translate_const": 11}  # Interpolation is then random.
    assert_same_outcomes(auto_augment.rand_augment_transform("rand-m7-n1", settings, [name]), 120)


# Distributions.


def features(results):
    """Rows of numbers, about in levels, that tell where pixels went and what became of their colours."""
    alike = defaultdict(list)
    for image in results:
        alike[image.shape].append(image.numpy())
    return np.concatenate([features_of_stack(np.stack(each)) for each in alike.values()])


def features_of_stack(stack):
    pixels, whole = stack * np.float32(1 if stack.dtype == np.uint8 else 57), (1, 2, 3)
    count, _, height, width = pixels.shape
    corners = [part.mean((2, 3)) for part in (pixels[:, :, : height // 3], pixels[..., : width // 3])]
    slopes, colour = np.diff(pixels, axis=3), abs(pixels[:, 0] - pixels[:, 1]).mean((1, 2))
    spread = [pixels.std(whole), pixels.max(whole), 8 * abs(slopes).mean(whole), slopes.mean(whole) * width]
    return np.column_stack([*corners, *spread, colour, np.tile([9 * height, 9 * width], (count, 1))])


def distance(first, second, slack=1.5):
    """Kolmogorov and Smirnov's, over all features, where values within `slack` count as equal."""
    gaps = [
        (np.arange(1, len(a) + 1) - np.searchsorted(b, a + slack, side="right")).max() / len(a)
        for pair in zip(np.sort(first, 0).T, np.sort(second, 0).T)
        for a, b in (pair, pair[::-1])
    ]
    return max(gaps)


def timm_training(**options):
    return timm.data.create_transform(24, is_training=True, scale=(0.7, 1), **options).transforms


RECIPES = {
    "DeiT": timm_training(
        auto_augment="rand-m9-mstd0.5-inc1", interpolation="random", re_prob=0.25, re_mode="pixel"
    ),
    "DeiT-III": timm_training(auto_augment="3a", color_jitter=0.3, interpolation="bicubic"),
    "timm's other options": timm_training(
        auto_augment="rand-m8-mstd101-tweights-n3", re_prob=0.6, re_count=3
    ),
    "SimCLR": [
        v1.RandomResizedCrop(24),
        v1.RandomHorizontalFlip(),
        v1.RandomApply([v1.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8),
        v1.RandomGrayscale(0.2),
        v1.RandomApply([v1.GaussianBlur(9, (1, 3))]),
        v1.RandomSolarize(128, 0.4),
    ],
    "erasing": [v2.PILToTensor(), v2.RandomErasing(0.7, (0.1, 0.6), (0.1, 1), value=255)],
    "resize": [v2.RandomResize(12, 40)],
    "shortest size": [v2.RandomShortestSize([12, 20, 36], 40)],
    "scale jitter": [v2.ScaleJitter((40, 20), (0.4, 2))],
    "rotation": [v2.RandomRotation((-20, 70), expand=True)],
    "affine": [v2.RandomAffine(20, (0.4, 0.1), (0.6, 1.1), 25)],
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_draws_follow_the_same_distribution_and_no_step_can_be_left_out(recipe):
    count, limit = 1000, 0.07
    pipeline = v1.Compose(RECIPES[recipe])
    theirs, steps = features(by_them(pipeline, count)), list(convert(pipeline))
    assert distance(features(by_us(steps, count)), theirs) < limit
    for position, step in enumerate(steps):
        if not isinstance(step, T.Normalize):
            fewer = steps[:position] + steps[position + 1 :]
            assert distance(features(by_us(fewer, count)), theirs) > limit, step


@pytest.mark.parametrize("recipe", ["DeiT", "DeiT-III", "SimCLR"])
def test_a_converted_recipe_runs_no_python_for_each_sample(recipe):
    assert lines_for_each_sample(images([PIXELS] * 4), convert(RECIPES[recipe])) < 0.5


def test_cutmix_draws_torchvisions_areas():
    torch.manual_seed(0)
    theirs = v2.CutMix(alpha=0.7, num_classes=2)
    expected = [[theirs.make_params([chw(PIXELS)])["lam_adjusted"]] for _ in range(5000)]
    table = table_of({"image": ty.Image(size=(30, 40)), "label": ty.Array("int64")}, [[PIXELS] * 2, [0, 1]])
    ours = load(table, [], 5000, batch_transforms=convert(theirs))["label"][::2, :1]
    assert distance(ours.numpy(), np.array(expected), slack=1e-4) < 0.04


# Types and scales.


@pytest.mark.parametrize(
    ("steps", "tolerance"),
    [
        ([v1.ToTensor()], 0),
        ([v1.ToTensor(), v1.Normalize(MEAN, STD)], 0),
        ([v1.PILToTensor(), v1.ConvertImageDtype(torch.float16)], 1e-3),
        ([v2.ToImage(), v2.ToDtype(torch.float32)], 1e-4),
        ([v2.ToImage(), v2.ToDtype(torch.float32), v2.Normalize([100.0], [50.0]), v2.ToPureTensor()], 1e-5),
        (
            [
                v2.ToImage(),
                v2.ToDtype(torch.float32, True),
                v2.Normalize(MEAN, STD),
                v2.ToDtype(torch.bfloat16),
            ],
            0,
        ),
        ([v1.ToTensor(), v1.Pad(2, 0.4), v1.RandomSolarize(0.5, 1), v1.Normalize(MEAN, STD)], 1e-5),
        ([v1.ToTensor(), v1.Normalize(MEAN, STD), v1.CenterCrop(50), v1.RandomHorizontalFlip(1)], 0),
        ([v1.ToTensor(), v1.ToPILImage(), v1.CenterCrop(9)], 0),
        (timm.data.create_transform(16, use_prefetcher=True).transforms, 1),
    ],
)
def test_the_result_has_the_same_dtype_and_scale(steps, tolerance):
    (ours,), (theirs,) = by_us(convert(steps)), by_them(v1.Compose(steps))
    assert ours.dtype == theirs.dtype and (ours.double() - theirs).abs().max() <= tolerance


def test_unknown_steps_get_the_type_they_expect_and_one_warning():
    seen = []

    def mirror(image):
        seen.append(type(image))
        return PIL.ImageOps.mirror(image)

    class Doubled(v1.CenterCrop):
        def forward(self, image):
            seen.append(image.dtype)
            return 2 * image

    pipeline = v1.Compose(
        [v1.CenterCrop(20), v1.RandomApply([mirror], 1), v1.Grayscale(), np.array, v1.ToTensor(), Doubled(1)]
    )
    with pytest.warns(UserWarning, match="RandomApply, array, Doubled$") as caught:
        steps = convert(pipeline)
    assert len(caught) == 1 and same(by_us(steps), by_them(pipeline))
    assert seen == [PIL.Image.Image, torch.float32] * 2


@pytest.mark.parametrize("last", [v1.Grayscale(3), v2.RGB(), v1.RandomVerticalFlip(1)])
def test_one_grey_channel_is_native(last):
    pipeline = v1.Compose([v1.Grayscale(), v1.CenterCrop(20), v1.ColorJitter((2, 2)), last, v1.ToTensor()])
    assert same(by_us(convert(pipeline)), by_them(pipeline))


def test_the_preset_of_a_models_weights_is_native():
    preset = torchvision.models.ResNet50_Weights.DEFAULT.transforms()
    (ours,), (theirs,) = by_us(convert(preset)), by_them(preset)
    assert ours.shape == theirs.shape and (ours - theirs).abs().max() <= 2 / 255 / min(STD)


def test_a_pipeline_for_tensors_gets_tensors_and_a_python_resize_is_stacked():
    pipeline = [v2.Resize((8, 8), antialias=False), v2.ToDtype(torch.float32, scale=True)]
    with warnings.catch_warnings(record=True):
        warnings.simplefilter("always")
        column = load(images([PIXELS, picture()]), convert(pipeline))["image"]
    assert column.shape == (2, 3, 8, 8) and torch.allclose(column[0], v2.Compose(pipeline)(chw(PIXELS)))
    with pytest.raises(TypeError, match="convert takes a transform"):
        convert([v2.ToImage])


def test_resnet18_predicts_what_it_predicts_with_its_own_pipeline():
    hub = pytest.importorskip("huggingface_hub")
    weights = hub.try_to_load_from_cache("timm/resnet18.a1_in1k", "model.safetensors")
    require(isinstance(weights, str), "hf download timm/resnet18.a1_in1k")
    model = timm.create_model("resnet18.a1_in1k", checkpoint_path=weights).eval()
    pipeline = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    paths = sorted(sample_data("photos").glob("*/*"))
    changed = 0
    for batch in ty.Loader(images(paths), 50, transforms={"image": convert(pipeline)}):
        upright = [PIL.ImageOps.exif_transpose(PIL.Image.open(paths[i])).convert("RGB") for i in batch.ids]
        theirs = torch.stack([pipeline(image) for image in upright]).to(memory_format=torch.channels_last)
        with torch.inference_mode():
            changed += int((model(batch["image"]).argmax(1) != model(theirs).argmax(1)).sum())
    print(f"{changed} of {len(paths)} predictions changed")
    assert changed <= len(paths) / 100
