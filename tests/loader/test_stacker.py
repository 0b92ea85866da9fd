from unittest import mock

import pytest
import torch

import tensoryard as ty
from tensoryard.image import Canvas, ImageBatch, Stacker
from tests.samples import encoded, images, picture, same

NORMALIZE = ty.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def stacked_and_not(steps):
    """The batches, how many times a stacker ran for them, and the batches without one."""
    table = images([encoded(picture(40, 50, seed)) for seed in range(10)])

    def batches():
        return [batch["image"] for batch in ty.Loader(table, 4, workers=0, transforms={"image": steps})]

    with mock.patch.object(Stacker, "batches", autospec=True, side_effect=Stacker.batches) as spy:
        stacked = batches()
    with mock.patch.object(Canvas, "stacker", return_value=None):
        return stacked, spy.call_count, batches()


@pytest.mark.parametrize(
    "steps",
    [
        [ty.RandomResizedCrop((24, 32)), ty.RandomHorizontalFlip(), NORMALIZE],
        [ty.Resize(32), ty.CenterCrop(24)],
    ],
)
def test_the_usual_recipes_get_a_stacker_which_changes_nothing(steps):
    stacked, calls, plain = stacked_and_not(steps)
    assert calls > 0 and same(stacked, plain)
    assert [batch.stride() for batch in stacked] == [batch.stride() for batch in plain]


def test_a_subclass_of_image_batch_gets_no_stacker():
    class Own(ImageBatch):
        pass

    pixels = [torch.zeros(8, 8, 3, dtype=torch.uint8).numpy()]
    batch = ImageBatch.of_pixels(pixels)
    assert Canvas(batch, (8, 8), torch.arange(1).numpy()).stacker() is not None
    batch.__class__ = Own
    assert Canvas(batch, (8, 8), torch.arange(1).numpy()).stacker() is None
