"""`device=` and `batch.to`."""

from collections import namedtuple

import pytest
import torch
from torch.utils._pytree import tree_leaves

import tensoryard as ty
from tensoryard.loader import _device
from tests.samples import numbers

DEVICES = ["meta", pytest.param("cuda", marks=pytest.mark.gpu)]
Pair = namedtuple("Pair", "first second")


def nested(batch, rng):
    x = batch["x"]
    return {"x": x, "nested": {"pair": Pair(x + 1, "text"), "wide": [x[:1].expand(3, 2)]}}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("by_loader", [False, True])
def test_tensors_move_at_any_depth(device, by_loader):
    loader = ty.Loader(
        numbers(2), 2, batch_transforms=[nested], id_columns=True, device=device if by_loader else None
    )
    (batch,) = loader
    batch = batch if by_loader else batch.to(device, non_blocking=True)
    tensors = [leaf for leaf in tree_leaves(batch) if torch.is_tensor(leaf)] + [batch.ids, batch.valid]
    assert [tensor.device.type for tensor in tensors] == [device] * 7
    pair, (wide,) = batch["nested"]["pair"], batch["nested"]["wide"]
    assert pair.second == "text" and wide.shape == (3, 2)
    assert device == "meta" or (pair.first.tolist(), wide.tolist()) == ([1, 2], [[0, 0]] * 3)


@pytest.mark.parametrize("device", DEVICES)
def test_no_more_than_two_batches_are_on_the_device(device, monkeypatch):
    uploads, upload = [], _device.upload
    monkeypatch.setattr(_device, "upload", lambda *arguments: uploads.append(None) or upload(*arguments))
    ahead = [
        len(uploads) - step for step, _ in enumerate(ty.Loader(numbers(200), 2, workers=8, device=device))
    ]
    assert max(ahead) == 2 and len(uploads) == 100
