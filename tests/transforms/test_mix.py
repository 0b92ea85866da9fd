import numpy as np
import pytest
import torch

import tensoryard as ty
from tensoryard import transforms as T
from tests.samples import same, table_of
from tests.transforms.support import load

MIXUP, CUTMIX = T.MixUp(alpha=0.8, num_classes=3), T.CutMix(num_classes=3)


@pytest.fixture(scope="module")
def table():
    """Class n is an image with only channel n lit, so an image's mean colour should be its label."""
    pixels = np.broadcast_to(255 * np.eye(3, dtype=np.uint8)[:, None, None], (3, 12, 20, 3))
    return table_of({"image": ty.Image(size=(12, 20)), "label": ty.Array("int64")}, [pixels, [0, 1, 2]])


def mixed(table, *steps, copies=200, dtype=torch.float32):
    return load(table, [T.Normalize(0, 1, dtype)], copies, batch_transforms=steps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "steps", [[MIXUP], [CUTMIX], [MIXUP, CUTMIX], [T.RandomApply([T.RandomChoice([MIXUP, CUTMIX])], 0.7)]]
)
def test_labels_describe_the_mixed_images(table, steps, dtype):
    batch = mixed(table, *steps, dtype=dtype)
    assert batch["label"].dtype == torch.float32 and batch["image"].dtype == dtype
    error = (batch["image"].float().mean((2, 3)) - batch["label"]).abs().max()
    assert error < (1e-5 if dtype == torch.float32 else 1e-2)
    assert len(batch["label"].unique(dim=0)) > 50


def test_a_policy_draws_for_each_pair(table):
    batch = mixed(table, T.RandomApply([T.RandomChoice([MIXUP, CUTMIX], p=[1, 3])], 0.8), copies=1000)
    untouched = (batch["label"].amax(1) == 1).view(-1, 2)
    blended = (batch["image"][:, :, 0, 0].amax(1) < 1).view(-1, 2)
    assert same(blended[:, 0], blended[:, 1])
    assert abs(blended.float().mean() - 0.2) < 0.03 and abs(untouched.float().mean() - 0.21) < 0.04


@pytest.mark.parametrize("alpha", [0.01, 0.2, 0.8, 5.0])
def test_weights_follow_the_beta_distribution(table, alpha):
    batch = mixed(table, T.MixUp(alpha=alpha, num_classes=3), copies=2000)
    own = batch["label"].gather(1, batch.ids[:, None])[::2, 0].numpy()
    expected, points = np.random.default_rng(0).beta(alpha, alpha, 100_000), np.linspace(0.001, 0.999, 50)
    assert abs((own[:, None] < points).mean(0) - (expected[:, None] < points).mean(0)).max() < 0.03


def test_smoothing_and_the_last_sample_of_an_odd_batch(table):
    batch = mixed(table, T.MixUp(num_classes=3, smoothing=0.3), copies=1)
    assert torch.allclose(batch["label"], 0.7 * batch["image"].mean((2, 3)) + 0.1)
    assert batch["image"][2].mean((1, 2)).tolist() == [0, 0, 1]


def test_a_function_gets_the_batch_and_a_seeded_generator(table):
    def noted(batch, rng):
        return {**batch, "noise": rng.random(), "classes": batch["label"].shape[1]}

    first, again, other = (load(table, [], batch_transforms=[CUTMIX, noted], seed=seed) for seed in (0, 0, 1))
    assert first["noise"] == again["noise"] != other["noise"] and first["classes"] == 3
    assert first.ids.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([T.MixUp()], "needs num_classes="),
        ([T.MixUp(num_classes=2)], "record 2 has label 2"),
        ([T.MixUp(num_classes=3, label="target")], "no column 'target'.*pass label="),
        ([T.MixUp(num_classes=3, image="label")], "one .B, C, H, W. tensor"),
        ([T.Resize(4)], "belongs in the chain of a column"),
    ],
)
def test_what_cannot_be_mixed_is_refused(table, steps, message):
    with pytest.raises(ValueError, match=message):
        mixed(table, *steps, copies=1)


def test_mixing_is_refused_in_a_chain(table):
    with pytest.raises(ValueError, match="belongs in batch_transforms"):
        load(table, [T.RandomChoice([MIXUP, CUTMIX])])
