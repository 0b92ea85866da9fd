import copy
import threading

import numpy as np
import pytest
import torch

import tensoryard as ty
from tensoryard.image import kernel_counts
from tests.compat import ffcv_program as program
from tests.compat.ffcv_program import MEAN, STD
from tests.samples import encoded, images, picture, table_of

f = program.imported(program.ADAPTER)
PIXELS = np.stack([picture(12, 16, seed) for seed in range(64)])
SCHEMA = {"image": ty.Image(), "label": ty.Array("int64")}


@pytest.fixture(scope="module")
def table():
    return table_of(SCHEMA, {"image": list(PIXELS), "label": np.arange(64)})


def one_batch(table, *steps, label=None, **options):
    (batch,) = f.Loader(table, len(table), pipelines={"image": list(steps), "label": label}, **options)
    return batch if label else batch[0]


@pytest.mark.filterwarnings("ignore:custom operations are not compiled")
def test_the_program_gives_what_it_gives_on_ffcv(tmp_path):
    ours, recorded = program.observe(program.ADAPTER, tmp_path), dict(np.load(program.RECORDING))
    assert list(program.differences(ours, recorded)) == []
    ours["defaults, exact/0/0"][0, 0, 0, 0] += 1
    ours["central crop, close/0/0"] += 4
    assert len(list(program.differences(ours, recorded))) == 2


def test_the_imagenet_pipeline_is_one_kernel_call_with_the_pixels_of_ty_loader():
    photos = images([encoded(picture(seed=seed)) for seed in range(8)])
    ending = [f.ToTensor(), f.ToDevice("cpu"), f.ToTorchImage(), f.NormalizeImage(MEAN, STD, np.float32)]
    steps = [f.RandomResizedCropRGBImageDecoder((20, 24)), f.RandomHorizontalFlip(), *ending]
    chain = [ty.RandomResizedCrop((20, 24)), ty.RandomHorizontalFlip(), ty.Normalize(MEAN / 255, STD / 255)]
    adapter = f.Loader(photos, 4, order=f.OrderOption.RANDOM, seed=3, pipelines={"image": steps})
    native = ty.Loader(photos, 4, "random", 3, transforms={"image": chain})
    for _ in range(2):
        counts = [kernel_counts()]
        ours = [batch for (batch,) in adapter]
        counts.append(kernel_counts())
        torch.testing.assert_close(ours, [batch["image"] for batch in native], check_stride=True)
        assert counts[1] - counts[0] == kernel_counts() - counts[1] != {}


def shifted(image, down, across, fill):
    padded = np.full((12 + 4, 16 + 4, 3), fill, image.dtype)
    padded[2:-2, 2:-2] = image
    return padded[down : down + 12, across : across + 16]


def shift_of(result, image, fill):
    shifts = [(down, across) for down in range(5) for across in range(5)]
    return next((s for s in shifts if np.array_equal(result, shifted(image, *s, fill))), None)


UNFUSED = [f.ReplaceLabel([], 0)]  # Changes nothing, but what follows cannot join the decode.
AS_FLOATS = [f.NormalizeImage(np.zeros(3), np.ones(3), np.float32)]


@pytest.mark.parametrize("before", [[], UNFUSED, AS_FLOATS])
def test_translation_and_cutout_fill_with_their_colours(table, before):
    moved = one_batch(table, *before, f.RandomTranslate(2, (9.7, 8, 7)))
    shifts = [shift_of(result, image, (9, 8, 7)) for result, image in zip(moved, PIXELS)]
    assert {down for down, _ in shifts} == {across for _, across in shifts} == set(range(5))
    for result, image in zip(one_batch(table, *before, f.Cutout(5, (1, 255, 3))), PIXELS):
        rows, columns = np.nonzero((result != image).any(2))
        assert (len(rows), np.ptp(rows), np.ptp(columns)) == (25, 4, 4)
        assert (result[rows, columns] == (1, 255, 3)).all()


def test_two_translations_keep_their_own_colours(table):
    first = f.RandomTranslate(2, (255, 0, 255))
    once, twice = one_batch(table, first, seed=1), one_batch(table, first, f.RandomTranslate(2), seed=1)
    assert None not in [shift_of(result, image, 0) for result, image in zip(twice, once)]


@pytest.mark.parametrize("name", ["RandomBrightness", "RandomContrast", "RandomSaturation"])
def test_colour_changes_blend_by_a_factor_within_the_magnitude(table, name):
    factors = []
    for result, image in zip(one_batch(table, getattr(f, name)(0.4, p=0.75)), PIXELS):
        grey = np.floor(image @ [0.2989, 0.587, 0.114])[..., None]
        other = {"RandomBrightness": 0.0, "RandomContrast": grey.mean(), "RandomSaturation": grey}[name]
        unclipped = (result > 0) & (result < 255)
        before, after = (image - other)[unclipped], (result + 0.5 - other)[unclipped]
        if not np.array_equal(result, image):
            factors.append(before @ after / (before @ before))
            assert np.abs(factors[-1] * before - after).max() < 1.5
    assert 36 < len(factors) < 60
    assert 0.59 < min(factors) < 0.7 and 1.3 < max(factors) < 1.41


@pytest.mark.parametrize("same_lambda", [False, True])
def test_mixed_labels_describe_the_mixed_images(same_lambda):
    pixels = np.stack([picture(100, 100, seed) for seed in range(7)])
    classes = np.array([0, 1, 1, 2, 3, 4, 2])
    table = table_of(SCHEMA, {"image": list(pixels), "label": classes})
    mixup = [f.LabelMixup(2, same_lambda), f.ToTensor()]
    mixed, labels = one_batch(table, f.ImageMixup(2, same_lambda), label=mixup, seed=1)
    own, partner, weights = labels.numpy().T
    assert (own == classes).all() and (partner == np.roll(classes, 1)).all()
    assert len(set(weights)) == (1 if same_lambda else 7)
    share = weights[:, None, None, None]
    assert np.abs(share * pixels + (1 - share) * np.roll(pixels, 1, 0) - 0.5 - mixed).max() < 0.51
    _, one_hot = one_batch(table, label=[*mixup, f.MixupToOneHot(5)], seed=1)
    expected = weights[:, None] * np.eye(5)[classes] + (1 - weights[:, None]) * np.eye(5)[np.roll(classes, 1)]
    np.testing.assert_allclose(one_hot, expected, atol=1e-6)


@pytest.mark.parametrize("before", [UNFUSED, [f.Convert(torch.float32)]])
@pytest.mark.parametrize("layout", [[], [f.ToTorchImage()], [f.ToTorchImage(channels_last=False)]])
def test_normalizing_gives_the_same_wherever_it_runs(table, before, layout):
    result = one_batch(table, *before, f.ToTensor(), *layout, f.NormalizeImage(MEAN, STD, np.float16))
    expected = torch.from_numpy((PIXELS - MEAN) / STD).half()
    torch.testing.assert_close(result, expected.permute(0, 3, 1, 2) if layout else expected)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_only_the_outputs_that_ask_go_to_the_device(table, device):
    steps = [f.ToTensor(), f.ToDevice(device), f.ToTorchImage(), f.NormalizeImage(MEAN, STD, np.float16)]
    result, labels = one_batch(table, *steps, label=[f.ToTensor(), f.Squeeze()])
    assert (result.device, result.dtype, result.shape) == (torch.device(device), torch.half, (64, 3, 12, 16))
    assert result.is_contiguous(memory_format=torch.channels_last)
    assert labels.tolist() == list(range(64))
    if not result.is_meta:
        expected = torch.from_numpy((PIXELS - MEAN) / STD).half()
        torch.testing.assert_close(result.cpu().permute(0, 2, 3, 1), expected)


def test_modules_get_whole_batches_on_the_callers_thread_outside_autocast(table):
    linear, threads = torch.nn.Linear(3, 2), []
    linear.register_forward_hook(lambda *_: threads.append(threading.current_thread()))
    with torch.autocast("cpu"):
        result = one_batch(table, f.ToTensor(), f.Convert(torch.float32), linear)
    assert threads == [threading.current_thread()] and not result.requires_grad
    torch.testing.assert_close(result, linear(torch.from_numpy(PIXELS).float()))


@pytest.mark.parametrize("before", [[], UNFUSED])
def test_a_branch_shares_what_came_before_it_and_nothing_after(table, before):
    crop, flip = f.RandomResizedCropRGBImageDecoder((8, 8)), f.RandomHorizontalFlip()
    pipelines = {
        "image": [crop, *before, flip, f.RandomHorizontalFlip()],
        "label": None,
        "branch": f.PipelineSpec(flip, transforms=[f.RandomHorizontalFlip()]),
        "view": f.PipelineSpec("image", copy.copy(crop)),
    }
    ((image, branch, view),) = f.Loader(table, 64, pipelines=pipelines, seed=0)

    def equal(a, b):
        return (a == b).all((1, 2, 3))

    assert (equal(image, branch) | equal(image, branch[:, :, ::-1])).all()
    assert 16 < equal(image, branch).sum() < 48
    assert (equal(image, view) | equal(image, view[:, :, ::-1])).sum() < 8


def test_changed_attributes_take_effect_with_the_next_epoch(table):
    decoder = f.RandomResizedCropRGBImageDecoder((8, 8))
    loader = f.Loader(table, 2, pipelines={"image": [decoder]})
    running = iter(loader)
    decoder.output_size = np.array([4, 6])
    assert {image.shape for image, _ in running} == {(2, 8, 8, 3)}
    assert {image.shape for image, _ in loader} == {(2, 4, 6, 3)}


SHARED = f.ToTensor()


@pytest.mark.parametrize(
    ("pipelines", "error", "message"),
    [
        ({"image": [abs]}, TypeError, "neither a torch module nor derived from"),
        ({"image": [f.ToTensor]}, TypeError, "class ToTensor; call it"),
        ({"image": f.ToTensor()}, ValueError, "must be a list"),
        ({"imgae": [f.ToTensor()]}, ValueError, r"'imgae', but the fields are \['image', 'label'\]"),
        ({"label": [f.SimpleRGBImageDecoder()]}, TypeError, "SimpleRGBImageDecoder cannot read Array"),
        ({"image": [f.ToTensor(), f.Cutout(2)]}, ValueError, "Cutout must come before ToTensor"),
        ({"label": [f.ToTensor(), f.IntDecoder()]}, ValueError, "can only come first"),
        ({"image": [SHARED], "label": [SHARED], "x": f.PipelineSpec(SHARED)}, ValueError, "exactly one"),
        ({"x": f.PipelineSpec(SHARED, transforms=[SHARED])}, ValueError, "exactly one"),
    ],
)
def test_bad_pipelines_are_refused_by_the_constructor(table, pipelines, error, message):
    with pytest.raises(error, match=message):
        f.Loader(table, 4, pipelines=pipelines)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("Cutout", (4, (0, 0, 256)), "fill"),
        ("RandomTranslate", (-1,), "padding"),
        ("RandomContrast", (0.5, 2), "p from 0 to 1"),
        ("ImageMixup", (0, True), "alpha"),
        ("CenterCropRGBImageDecoder", ((8, 8), 1.5), "ratio"),
        ("RandomResizedCropRGBImageDecoder", ((8, 0),), "output_size"),
        ("NormalizeImage", (MEAN, 0 * STD, np.float32), "std"),
    ],
)
def test_bad_arguments_are_refused_where_they_are_given(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(f, name)(*arguments)


def test_the_simple_decoder_refuses_mixed_sizes():
    with pytest.raises(TypeError, match=r"\(4, 6\) and \(5, 6\); use RandomResizedCrop"):
        f.Loader(images([picture(4, 6), picture(5, 6)]), 1)


def test_an_exception_in_a_pipeline_reaches_the_caller(table):
    with pytest.raises(ValueError, match="broadcast"):
        one_batch(table, f.Poison(np.zeros((3, 3, 3)), np.zeros((3, 3)), [1]))
