import pytest
import torch

from tensoryard.transfer import snapshot, upload

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.mark.parametrize("device", ["meta", CUDA])
def test_upload_keeps_strides(device):
    tensors = [torch.rand(4, 5, 6, 3).permute(0, 3, 1, 2), torch.arange(4), torch.empty(0, 2)]
    for host, copy in zip(tensors, upload(tensors, device).wait(), strict=True):
        assert (copy.device.type, copy.shape, copy.stride()) == (device, host.shape, host.stride())
        assert device == "meta" or torch.equal(copy.cpu(), host)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("threads", [None, 3])
def test_snapshot_copies_every_kind_of_tensor(device, threads):
    with torch.device(device):
        numbers = torch.randn(6, dtype=torch.complex64)
        sources = [
            *(torch.rand(size) for size in (1_000_003, 0, 1, 17, 700_001, ())),
            torch.nn.Parameter(torch.rand(5, 3).bfloat16()),
            torch.rand(5, 7, requires_grad=True).T,
            torch.rand(1).expand(9),
            torch.rand(20)[3:9] > 0.5,
            numbers.conj(),
            numbers[:1].conj().imag,
        ]
    targets = [torch.zeros(source.shape, dtype=source.dtype) for source in sources]
    snapshot(sources, targets, threads)
    for source, target in zip(sources, targets):
        assert torch.equal(source.cpu(), target) and not target.requires_grad
    snapshot([], [])


def test_snapshot_refuses_a_target_of_another_size():
    with pytest.raises(ValueError, match=r"\(4,\) into torch.float32 \(3,\)"):
        snapshot([torch.rand(4)], [torch.rand(3)])
