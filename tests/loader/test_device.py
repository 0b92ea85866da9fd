"""`device=` and `batch.to`."""

from collections import namedtuple

import pytest
import torch
from torch.utils._pytree import tree_leaves

import tensoryard as ty
from tensoryard.loader import _device
from tests.launch import run_alone
from tests.samples import numbers, table_of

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


def gpus_opened_by_an_epoch(stacked):
    """Without a stacked column, the first call to CUDA is the one that pins the ids."""
    table = numbers(8) if stacked else table_of({"text": ty.Text()}, [["a"] * 8])
    assert {str(batch.ids.device) for batch in ty.Loader(table, 2, workers=2, device="cuda:1")} == {"cuda:1"}
    return [gpu for gpu in range(2) if torch._C._cuda_hasPrimaryContext(gpu)]


@pytest.mark.gpu
@pytest.mark.parametrize("stacked", [False, True])
def test_a_loader_for_the_second_gpu_opens_no_context_on_the_first(stacked):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert run_alone(gpus_opened_by_an_epoch, stacked) == [1]


@pytest.mark.gpu
def test_a_list_of_cuda_scalars_is_taken_as_ids():
    table, ids = numbers(5), list(torch.tensor([3, 1, 3], device="cuda"))
    (batch,) = ty.Loader(table, 3, indices=ids)
    assert batch["x"].tolist() == table.take(ids)["x"].tolist() == [3, 1, 3]
