"""Policies, Python steps between native ones, transforms outside a loader, and bad arguments."""

import pickle

import numpy as np
import PIL.Image
import pytest
import torch

import tensoryard as ty
from tensoryard import transforms as T
from tensoryard.image import Canvas
from tests.samples import chw, images, picture, same, table_of
from tests.transforms.support import load

ALL = [
    T.RandomResizedCrop(30, interpolation="bicubic"),
    T.Resize(20, max_size=24, interpolation="lanczos"),
    T.CenterCrop(30),
    T.RandomCrop(70, 2, pad_if_needed=True, padding_mode="reflect"),
    T.RandomHorizontalFlip(1),
    T.RandomVerticalFlip(1),
    T.RandomRotation(40, expand=True),
    T.RandomAffine(20, (0.1, 0.1), (0.8, 1.2), (1, 2, 3, 4), "bicubic", fill=(1, 2, 3)),
    T.RandomResize(10, 40),
    T.RandomShortestSize([20, 30]),
    T.ScaleJitter((32, 32)),
    T.ColorJitter(0.4, None, 0.4, 0.2),
    T.RandomGrayscale(1),
    T.GaussianBlur((3, 5), 1),
    T.RandomSolarize(100, 1),
    T.Cutout(9),
    T.RandomErasing(1, value=(1, 2, 3)),
    T.RandAugment(4),
    T.TrivialAugmentWide(),
    T.Compose([T.RandomApply([T.Cutout(9)], 1), T.RandomChoice([T.Resize(9), T.CenterCrop(9)])]),
]


@pytest.mark.parametrize("step", ALL, ids=lambda step: step.name)
def test_a_transform_can_be_called_on_one_image_and_draws_from_torch(step):
    tensor = chw(picture())
    torch.manual_seed(1)
    results = [step(tensor) for _ in range(3)]
    torch.manual_seed(1)
    from_pil = [pickle.loads(pickle.dumps(step))(PIL.Image.fromarray(picture())) for _ in range(3)]
    assert same(results, [chw(image) for image in from_pil])
    assert same(tensor, chw(picture())) and not all(same(result, tensor) for result in results)


def test_calls_draw_anew_and_normalize_gives_a_tensor():
    steps, image = T.Compose([T.RandomResizedCrop(8), T.Normalize(0, 1)]), PIL.Image.fromarray(picture())
    first, second = steps(image), steps(image)
    assert first.dtype == torch.float32 and first.is_contiguous() and not same(first, second)
    with pytest.raises(TypeError, match="tensor or a PIL image; got ndarray"):
        steps(picture())


def test_compose_draws_what_the_list_draws():
    table, (a, b, c) = images([picture()]), (T.RandomResizedCrop(9), T.ColorJitter(0.5), T.Cutout(2))
    assert same(*(load(table, steps, 8)["image"] for steps in ([a, b, c], T.Compose([a, T.Compose([b, c])]))))


def test_policies_choose_for_each_sample_by_their_weights():
    paint = [T.Compose([T.CenterCrop(1), T.RandomSolarize(0, 1)]), T.CenterCrop(1), T.RandomCrop(99)]
    policy = T.RandomApply([T.RandomChoice(paint, p=[3, 1, 0]), T.ColorJitter((0.5, 0.5))], p=0.8)
    column = load(images([np.full((1, 1, 3), 20, np.uint8)], size=1), [policy], 4000)["image"]
    shares = {level: np.mean([image[0] == level for image in column]) for level in (20, 10, 117)}
    assert shares == pytest.approx({20: 0.2, 10: 0.2, 117: 0.6}, abs=0.02)


def test_a_column_is_stacked_if_every_branch_ends_in_one_size():
    table = images([picture()], size=(48, 64))
    assert load(table, [T.RandomChoice([T.CenterCrop(8), T.Resize((8, 8))])], 4)["image"].shape == (
        4,
        3,
        8,
        8,
    )
    for varying in (T.RandomApply([T.CenterCrop(8)]), T.RandomResize(8, 20)):
        assert isinstance(load(table, [varying], 4)["image"], list)
        assert isinstance(load(table, [torch.clone, varying], 4)["image"], list)


def test_a_python_step_in_a_policy_runs_on_the_chosen_samples_with_the_same_draws():
    table, calls = images([picture()], size=(48, 64)), []

    def inverted(image):
        calls.append(None)
        return 255 - image

    native, python = (
        load(table, [T.RandomApply([T.Cutout(9), step], 0.3)], 40)["image"]
        for step in (T.RandomSolarize(0, 1), inverted)
    )
    assert same(native, python) and 4 < len(calls) == (native != chw(picture())).flatten(1).any(1).sum() < 20


@pytest.mark.parametrize("as_pil", [False, True])
def test_normalize_after_a_python_step_is_one_native_call_and_stack_stacks(monkeypatch, as_pil):
    def corner(image):
        return PIL.Image.fromarray(image[:, :8, :8].permute(1, 2, 0).numpy()) if as_pil else image[:, :8, :8]

    table, lookups = images([picture(), picture(30, 20)]), []
    look_up = Canvas.look_up
    monkeypatch.setattr(Canvas, "look_up", lambda *arguments: lookups.append(look_up(*arguments)))
    column = load(table, [corner, T.Normalize(0.5, 0.25), T.Stack()])["image"]
    expected = torch.stack([record["image"][:, :8, :8] for record in table])
    assert same(column, (expected / 255 - 0.5) / 0.25) and len(lookups) == 1
    assert column.is_contiguous(memory_format=torch.channels_last)
    assert same(load(table, [corner, T.Stack()])["image"], expected)
    with pytest.raises(ValueError, match="record 0 became.*record 1"):
        load(table, [torch.clone, T.Stack()])


def test_stack_looks_at_one_batch_at_a_time():
    table = table_of({"x": ty.Array("int64", (None,))}, [[[1] * (1 + row // 2) for row in range(40)]])
    loader = ty.Loader(table, 2, transforms={"x": [T.Stack()]}, workers=0)
    assert [batch["x"].shape for batch in loader] == [(2, length) for length in range(1, 21)]


def test_noise_is_standard_normal_and_needs_floats():
    table, erasing = images([np.zeros((40, 40, 3), np.uint8)], size=40), T.RandomErasing(1, value="random")
    column = load(table, [T.Normalize(-9, 1), erasing], 50)["image"]
    noise = column[column != 9]
    assert (
        abs(noise.mean()) < 0.02 and abs(noise.std() - 1) < 0.02 and 0.1 < len(noise) / column.numel() < 0.25
    )
    with pytest.raises(ValueError, match="after Normalize"):
        load(table, [erasing])


@pytest.mark.parametrize(
    "call",
    [
        "Resize(8, interpolation='box')",
        "Resize(8, antialias=False)",
        "Resize(8, max_size=8)",
        "Resize((8, 8), max_size=20)",
        "Resize(None)",
        "RandomCrop(8, padding_mode='wrap')",
        "RandomCrop(8, fill=256)",
        "RandomCrop(8, fill=(1, 2))",
        "RandomVerticalFlip('half')",
        "RandomRotation(-1)",
        "RandomRotation(float('nan'))",
        "RandomRotation(9, 'lanczos')",
        "RandomRotation(9, center=1)",
        "RandomAffine(0, translate=(2, 0))",
        "RandomAffine(0, scale=(0, 1))",
        "RandomAffine(0, shear=90)",
        "RandomResize(9, 9)",
        "RandomShortestSize([])",
        "ScaleJitter((8, 8), (2, 1))",
        "ColorJitter(1e30)",
        "RandomGrayscale(2)",
        "GaussianBlur(4)",
        "GaussianBlur(3, 0)",
        "RandomSolarize(0.5)",
        "RandomErasing(value='noise')",
        "RandomErasing(scale=(0.5, 2))",
        "RandAugment(magnitude=31)",
        "RandAugment(fill=-1)",
        "TrivialAugmentWide(1)",
        "RandomApply([])",
        "RandomApply([Cutout(1)], 2)",
        "RandomApply([RandomResizedCrop(8, report='box')])",
        "RandomApply([GeometryOf('image')])",
        "RandomChoice([Cutout(1)], [1, 1])",
        "RandomChoice([Cutout(1)], [0])",
        "RandomChoice([MixUp(), Cutout(1)])",
        "RandomChoice([MixUp(num_classes=2), CutMix(num_classes=3)])",
        "MixUp(alpha=0)",
        "CutMix(smoothing=2)",
        "GeometryOf('image', fill='white')",
        "BoxesOf(['classes'])",
    ],
)
def test_a_wrong_argument_raises_where_the_transform_is_made(call):
    with pytest.raises(ValueError):
        eval(call, dict(vars(T)))


@pytest.mark.parametrize(
    ("mean", "std"),
    [(127.5, 127.5), ((123.7, 116.3, 103.5), (58.4, 57.1, 57.4)), ((104, 117, 123), 1), (0, 255)],
)
def test_statistics_in_levels_are_refused_wherever_uint8_is_divided(mean, std):
    step, message = T.Normalize(mean, std), "divide mean and std by 255"
    arrays = table_of({"image": ty.Array("uint8", (3, 2, 2))}, [[np.zeros((3, 2, 2), np.uint8)]])
    for table in images([picture()]), arrays:
        with pytest.raises(ValueError, match=message):
            ty.Loader(table, 1, transforms={"image": [step]})
        with pytest.raises(ValueError, match=message):
            load(table, [torch.clone, step])
    with pytest.raises(ValueError, match=message):
        step(torch.zeros(3, 2, 2, dtype=torch.uint8))
    in_levels = load(arrays, [lambda image: image + 255.0, step])["image"]
    assert torch.allclose(in_levels[0, :, 0, 0], (255 - torch.tensor(mean)) / torch.tensor(std))


def test_arguments_are_in_torchvisions_places():
    assert T.Resize(256, "bicubic", 300) == T.Resize(256, interpolation="bicubic", max_size=300)
    assert T.RandomResizedCrop(8, (0.5, 1), (1, 1), "bicubic").interpolation == "bicubic"
    assert T.RandomCrop(8, 1, True, 9, "edge") == T.RandomCrop(
        8, 1, pad_if_needed=True, fill=9, padding_mode="edge"
    )
    assert T.Normalize(0.5, 0.25, True) == T.Normalize(0.5, 0.25) != T.Normalize(0.5, 0.25, torch.float16)
