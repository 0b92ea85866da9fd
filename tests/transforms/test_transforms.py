import colorsys
import io

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensoryard as ty
from tests.samples import chw, encoded, images, picture, psnr, same, table_of
from tests.support import sample_data

BILINEAR = PIL.Image.Resampling.BILINEAR
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def load(table, *chain, copies=1, **options):
    indices = list(range(len(table))) * copies
    return next(iter(ty.Loader(table, len(indices), indices=indices, transforms={"image": chain}, **options)))


def by_pillow(image, step):
    """The deterministic transforms, as torchvision defines them."""
    if isinstance(step, ty.RandomHorizontalFlip):
        return PIL.ImageOps.mirror(image) if step.p else image
    if isinstance(step, ty.Resize):
        size = step.size[::-1] if isinstance(step.size, tuple) else None
        return image.resize(
            size or [int(step.size * side / min(image.size)) for side in image.size], BILINEAR
        )
    slack = [image.width - step.size[1], image.height - step.size[0]]
    left, top = (round(extra / 2) if extra >= 0 else -(-extra // 2) for extra in slack)
    return image.crop((left, top, left + step.size[1], top + step.size[0]))


sides = st.integers(3, 70)
steps = st.one_of(
    st.builds(ty.Resize, sides | st.tuples(sides, sides)),
    st.builds(ty.CenterCrop, st.tuples(sides, sides)),
    st.builds(ty.RandomHorizontalFlip, st.sampled_from([0, 1])),
)


@given(st.lists(steps, max_size=4), st.sampled_from(["JPEG", "PNG", "float"]), st.integers(1, 8))
def test_any_chain_matches_pillow(chain, kind, orientation):
    data = encoded(picture(), "PNG" if kind == "float" else kind, orientation)
    expected = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data)))
    for step in chain:
        expected = by_pillow(expected, step)
    column = load(images([data]), *([torch.Tensor.float] if kind == "float" else []), *chain)["image"]
    assert isinstance(column, list) != any(isinstance(getattr(step, "size", 0), tuple) for step in chain)
    assert column[0].shape == chw(expected).shape
    resized = any(isinstance(step, ty.Resize) for step in chain)
    assert psnr(column[0], chw(expected)) > (40 if resized else 100)


def test_reported_boxes_give_the_same_pixels_in_pillow_on_real_photos():
    paths = sorted(sample_data("photos").glob("*/*"))
    batch = load(images(paths), ty.RandomResizedCrop(224, report="box"))
    scores = []
    for path, ours, (left, top, width, height) in zip(paths, batch["image"], batch["box"].tolist()):
        upright = PIL.ImageOps.exif_transpose(PIL.Image.open(path)).convert("RGB")
        scores.append(
            psnr(
                ours, chw(upright.crop((left, top, left + width, top + height)).resize((224, 224), BILINEAR))
            )
        )
    assert np.mean(scores) >= 48 and min(scores) >= 35


def test_a_box_is_in_the_upright_image_even_after_a_flip():
    data = encoded(picture(), "PNG", orientation=6)
    upright = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data)))
    batch = load(
        images([data]), ty.RandomHorizontalFlip(1), ty.RandomResizedCrop((20, 30), report="box"), copies=9
    )
    for ours, (left, top, width, height) in zip(batch["image"], batch["box"].tolist()):
        expected = upright.crop((left, top, left + width, top + height)).resize((30, 20), BILINEAR)
        assert psnr(ours.flip(-1), chw(expected)) > 45
    with pytest.raises(ValueError, match="upright"):
        load(images([data]), ty.Resize(9), ty.RandomResizedCrop(4, report="box"))


def test_random_boxes_follow_scale_and_ratio():
    crop = ty.RandomResizedCrop(2, scale=(0.1, 0.3), ratio=(0.5, 2), report="box")
    left, top, width, height = load(images([picture(400, 400)]), crop, copies=2_000)["box"].T.double()
    area, ratio = width * height / 400**2, (width / height).log2()
    assert 0.098 < area.min() < 0.105 and 0.295 < area.max() < 0.303 and abs(area.mean() - 0.2) < 0.005
    assert -1.02 < ratio.min() < -0.95 and 0.95 < ratio.max() < 1.02 and abs(ratio.mean()) < 0.05
    assert left.min() == top.min() == 0 and (left + width).max() == (top + height).max() == 400


def test_an_impossible_box_falls_back_to_the_centre():
    crop = ty.RandomResizedCrop(2, scale=(0.9, 1), report="box")
    assert load(images([picture(3, 100), picture(100, 3)]), crop)["box"].tolist() == [
        [48, 0, 4, 3],
        [0, 48, 3, 4],
    ]


def test_random_crop_takes_every_window_of_the_padded_image():
    pixels = picture(4, 4)
    padded = torch.nn.functional.pad(chw(pixels).flip(-1), (1, 5, 2, 0))
    windows = {padded[:, y : y + 3, x : x + 4].numpy().tobytes() for y in range(4) for x in range(7)}
    batch = load(
        images([pixels]), ty.RandomHorizontalFlip(1), ty.RandomCrop((3, 4), (1, 2, 5, 0)), copies=500
    )
    assert {image.numpy().tobytes() for image in batch["image"]} == windows
    with pytest.raises(ValueError, match="record 0 is 4 wide.*too small"):
        load(images([pixels]), ty.RandomCrop(5))


@pytest.mark.parametrize("before", [[], [ty.Normalize(0, 1)]])
def test_cutout_zeroes_one_whole_square(before):
    batch = load(images([np.full((8, 8, 3), 9, np.uint8)], size=8), *before, ty.Cutout(3), copies=400)[
        "image"
    ]
    assert ((batch == 0).sum((1, 2, 3)) == 27).all() and len(batch.unique(dim=0)) == 36


@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation", "hue"])
def test_each_colour_change_matches_its_definition(name):
    pixels = chw(picture(9, 9)).double()
    grey = (pixels * torch.tensor([0.299, 0.587, 0.114]).view(3, 1, 1)).sum(0)
    if name == "hue":
        hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in pixels.reshape(3, -1).T.tolist()]
        expected = torch.tensor([colorsys.hsv_to_rgb((h + 0.4) % 1, s, v) for h, s, v in hsv]).T.view(3, 9, 9)
    else:
        expected = 0.4 * pixels + 0.6 * {"brightness": 0, "contrast": grey.mean(), "saturation": grey}[name]
    ours = load(images([picture(9, 9)]), ty.ColorJitter(**{name: (0.4, 0.4)}))["image"][0]
    assert (ours - expected).abs().max() <= 2


def test_jitter_spans_its_range():
    batch = load(images([np.full((1, 1, 3), 100, np.uint8)], size=1), ty.ColorJitter(0.2), copies=999)[
        "image"
    ]
    assert batch.min() == 80 and batch.max() in (119, 120)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_normalize_is_exact(dtype):
    table, chain = images([encoded(picture())]), [ty.RandomResizedCrop(17), ty.RandomHorizontalFlip()]
    plain = load(table, *chain, copies=4)["image"]
    expected = (plain / 255 - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)
    ours = load(table, *chain, ty.Normalize(MEAN, STD, dtype=dtype), copies=4)["image"]
    assert same(ours, expected.to(dtype)) and ours.is_contiguous(memory_format=torch.channels_last)


def test_image_transforms_take_arrays_too():
    grey = torch.from_numpy(picture()[:, :, 0].copy())
    table = table_of({"image": ty.Array("uint8", (48, 64))}, [[grey]])
    ours = load(table, ty.RandomHorizontalFlip(1), ty.Normalize(0.5, 0.25))["image"]
    assert same(ours, (grey.flip(-1)[None] / 255 - 0.5) / 0.25)
    with pytest.raises(ValueError, match="1 channels"):
        load(table, ty.Normalize(MEAN, STD))


def test_a_callable_gets_one_sample_between_fused_stages():
    table = images([picture(), picture(30, 20)])
    ours = load(table, ty.CenterCrop(8), lambda image: 255 - image, ty.RandomHorizontalFlip(1))["image"]
    assert same(ours, 255 - load(table, ty.CenterCrop(8))["image"].flip(-1))
    assert ours.is_contiguous(memory_format=torch.channels_last)
    assert isinstance(load(table, lambda image: image[:, :2, :2])["image"], list)
    with pytest.raises(ValueError, match="record 0 became.*record 1"):
        load(table, ty.CenterCrop(8), lambda image: image[image > 128])


def test_pad_stacks_variable_arrays():
    table = table_of({"image": ty.Array("int16", (1, None))}, [[[[1, 2]], np.zeros((1, 0)), [[3]]]])
    assert same(load(table, ty.Pad())["image"], torch.tensor([[[1, 2]], [[0, 0]], [[3, 0]]]).short())
    assert load(table, ty.Pad(3, value=-1))["image"][2].tolist() == [[3, -1, -1]]
    with pytest.raises(ValueError, match="record 0 has length 2"):
        load(table, ty.Pad(1))
    with pytest.raises(ValueError, match="0.5"):
        load(table, ty.Pad(value=0.5))
    texts = table_of({"image": ty.Text()}, [["", "ab"]])
    assert same(
        load(texts, lambda text: list(text.encode()), ty.Pad())["image"], torch.tensor([[0, 0], [97, 98]])
    )


def test_map_sees_the_whole_record_after_the_transforms():
    def flip_both(record, rng):
        flip = rng.random() < 0.5
        return {name: value.flip(-1) if flip else value for name, value in record.items()} | {"flip": flip}

    schema = {"image": ty.Image(), "mask": ty.Array("uint8", (48, 64))}
    table = table_of(schema, [[picture()], [picture()[:, :, 0]]])
    batch = load(table, ty.transforms.Stack(), map=flip_both, copies=40)
    assert same(batch["image"][:, 0], batch["mask"]) and 8 < batch["flip"].sum() < 32
    with pytest.raises(TypeError, match="return the record"):
        load(table, map=lambda record, rng: None)


def augmented(table, world_size, workers, epochs=2):
    chain = [ty.RandomResizedCrop(16), ty.RandomHorizontalFlip(), ty.ColorJitter(0.2, 0.2), ty.Cutout(2)]
    options = {"transforms": {"image": chain}, "map": lambda record, rng: {**record, "noise": rng.random()}}
    loaders = [
        ty.Loader(
            table, 8 // world_size, "random", workers=workers, rank=rank, world_size=world_size, **options
        )
        for rank in range(world_size)
    ]
    batches = [batch for _ in range(epochs) for step in zip(*loaders) for batch in step]
    return [torch.cat([batch[name] for batch in batches]) for name in ("image", "noise")]


def test_augmentations_all_differ_and_do_not_depend_on_ranks_or_workers():
    table = images([encoded(picture(100, 100))] * 64)
    pixels, noise = augmented(table, world_size=2, workers=4)
    assert len(pixels.unique(dim=0)) == len(noise.unique()) == 128
    assert same([pixels, noise], augmented(table, world_size=1, workers=0))


def test_each_column_draws_its_own_numbers():
    table = table_of({"a": ty.Image(), "b": ty.Image()}, [[picture()] * 4] * 2)
    batch = next(
        iter(
            ty.Loader(
                table,
                4,
                transforms={name: ty.transforms.Views(name, ty.RandomResizedCrop(8)) for name in "ab"},
            )
        )
    )
    assert not same(batch["a"], batch["b"])


@pytest.mark.parametrize(
    "make",
    [
        lambda: ty.Resize(0),
        lambda: ty.CenterCrop((1, 2, 3)),
        lambda: ty.RandomResizedCrop(8, scale=(1, 0.5)),
        lambda: ty.RandomResizedCrop(8, ratio=(0, 1)),
        lambda: ty.RandomCrop(8, padding=-1),
        lambda: ty.RandomHorizontalFlip(2),
        lambda: ty.ColorJitter(hue=0.6),
        lambda: ty.ColorJitter(brightness=-1),
        lambda: ty.Normalize(0, 0),
        lambda: ty.Normalize(0, 1, dtype=torch.int8),
        lambda: ty.Pad(-1),
    ],
)
def test_bad_parameters_are_refused_at_once(make):
    with pytest.raises(ValueError):
        make()


def test_too_many_pixels_between_steps_are_refused():
    table = images([picture()])
    assert load(table, ty.Resize(11_000), ty.CenterCrop(4))["image"].shape == (1, 3, 4, 4)
    with pytest.raises(ty.DecodeError, match="record 0.*would be 14666 x 11000, over 134,217,728 pixels"):
        load(table, ty.Resize(11_000), ty.ColorJitter(0.1), ty.CenterCrop(4))
