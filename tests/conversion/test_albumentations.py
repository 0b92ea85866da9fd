"""An Albumentations pipeline as a step, and inside a function."""

import numpy as np
import pytest
import torch

import tensoryard as ty
from tensoryard import transforms as T
from tests.samples import chw, images, picture, same, table_of

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore:convert leaves")]
A = pytest.importorskip("albumentations")
v1 = pytest.importorskip("torchvision.transforms")

PIXELS = picture(90, 100)


def epoch(table, steps, batch_size=8, **options):
    return [batch["image"] for batch in ty.Loader(table, batch_size, transforms={"image": steps}, **options)]


@pytest.mark.parametrize("last", [[], [A.Normalize()], [A.Normalize(), A.ToTensorV2()], [A.ToGray(1, p=1)]])
def test_it_gets_its_own_layout_and_the_batch_has_ours(last):
    pipeline = A.Compose([A.CenterCrop(20, 30), A.HorizontalFlip(p=1), *last])
    expected = pipeline(image=PIXELS)["image"]
    expected = expected if isinstance(expected, torch.Tensor) else chw(np.atleast_3d(expected))
    (ours,) = epoch(images([PIXELS, picture()]), pipeline)
    assert ours.shape == (2, *expected.shape) and same(ours[0], expected)


def test_steps_may_stand_before_and_after_it():
    steps = [T.CenterCrop(20), A.VerticalFlip(p=1), v1.ToTensor()]
    (ours,) = epoch(images([PIXELS]), steps)
    assert torch.allclose(ours[0], chw(PIXELS)[:, 35:55, 40:60].flip(-2) / 255)


@pytest.mark.parametrize("seed", [None, 137])
@pytest.mark.parametrize("inside_a_function", [False, True])
def test_its_own_generator_is_seeded_for_each_sample(seed, inside_a_function):
    def crops(**options):
        pipeline = A.Compose([A.RandomCrop(8, 8), A.HorizontalFlip()], seed=seed)

        def crop(image):
            return chw(pipeline(image=image.permute(1, 2, 0).numpy())["image"])

        steps = [crop, T.Stack()] if inside_a_function else pipeline
        return torch.cat(epoch(images([PIXELS]), steps, indices=[0] * 64, **options))

    ours = crops(processes=4)
    assert len(ours.flatten(1).unique(dim=0)) >= 60
    assert same(ours, crops(batch_size=5))


def test_beside_a_mask_only_steps_that_move_no_pixel_are_taken():
    table = table_of({"image": ty.Image(), "mask": ty.Mask()}, [[PIXELS], [PIXELS[..., 0] // 64]])
    steps = [T.RandomHorizontalFlip(1), A.Compose([A.InvertImg(p=1), A.ToTensorV2()])]
    (batch,) = ty.Loader(table, 1, transforms={"image": steps})
    assert same(batch["image"][0], 255 - chw(PIXELS).flip(-1))
    assert np.array_equal(batch["mask"][0], PIXELS[:, ::-1, 0] // 64)
    with pytest.raises(ValueError, match="PixelsOnly"):
        ty.Loader(table, 1, transforms={"image": A.Compose([A.HorizontalFlip()])})


def test_a_pipeline_for_boxes_is_sent_to_map():
    pipeline = A.Compose([A.HorizontalFlip()], bbox_params=A.BboxParams("pascal_voc"))
    with pytest.raises(ValueError, match="bbox_params.*map"):
        ty.Loader(images([PIXELS]), 1, transforms={"image": pipeline})


@pytest.mark.parametrize("step", [A.VerticalFlip(p=1), v1.ToTensor()])
def test_an_array_with_its_channels_last_is_refused(step):
    table = table_of({"image": ty.Array("uint8", PIXELS.shape)}, [[PIXELS]])
    with pytest.raises(ValueError, match="looks like.*ty.Image"):
        epoch(table, step)
