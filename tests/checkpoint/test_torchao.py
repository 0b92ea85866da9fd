"""torchao's tensor subclasses."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tensoryard as ty
from tests.checkpoint.support import assert_same, full
from tests.launch import run_ranks

pytestmark = pytest.mark.peers
INPUTS = torch.linspace(-1, 1, 256).reshape(2, 128)


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 16))


def quantized(kind, seed):
    from torchao import quantization

    model = network(seed)
    if kind == "NF4":
        from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

        model[0].weight = nn.Parameter(to_nf4(model[0].weight.data, 64, 16), requires_grad=False)
    else:
        quantization.quantize_(model, getattr(quantization, f"{kind}WeightOnlyConfig")())
    return model


def values(weight):
    return weight.get_original_weight() if hasattr(weight, "nf4") else weight.dequantize()


@pytest.mark.parametrize("kind", ["Float8", "Int8", "NF4"])
def test_quantized_weights_come_back(tmp_path, kind):
    ty.save_async({"model": (saved := quantized(kind, 0))}, tmp_path / "run").wait()
    ty.save(ty.load(tmp_path / "run"), tmp_path / "edited")
    for path in ("run", "edited"):
        ty.load(tmp_path / path, into={"model": (model := quantized(kind, 1))})
        assert_same(values(model[0].weight).data, values(saved[0].weight).data)
    for other in (network(1), quantized("Float8" if kind == "Int8" else "Int8", 1)):
        with pytest.raises(ty.MismatchError, match=f"model/0.weight: .*{kind}Tensor"):
            ty.load(tmp_path / "run", into={"model": other}, cast=True, strict=False)
    with pytest.raises(ty.SchemaError, match=f"'0.weight' is a {kind}Tensor"):
        ty.export(tmp_path / "run", tmp_path / "out", key="model")


def resumes(kind, path, mesh=None):
    from torchao import optim

    def job(seed):
        model = network(seed) if mesh is None else fully_shard(network(seed), mesh=mesh)
        return {"model": model, "optim": getattr(optim, kind)(model.parameters())}

    def step(state):
        state["model"](INPUTS).square().mean().backward()
        with torch.compiler.set_stance("force_eager"):
            state["optim"].step()
        state["optim"].zero_grad()

    step(saved := job(0))
    ty.save(saved, path)
    step(saved)
    step(stepped := job(1))
    for state in (job(1), stepped):
        ty.load(path, into=state)
        step(state)
        assert_same(full(state["model"].state_dict()), full(saved["model"].state_dict()))
    return job


@pytest.mark.parametrize("kind", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_an_optimizer_with_quantized_moments_resumes(tmp_path, kind):
    resumes(kind, tmp_path)


def in_shards(rank, folder):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    mesh = init_device_mesh("cpu", (2,))
    resumes("AdamW8bit", folder / "moments", mesh)
    with torch.device("meta"):
        config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        model = fully_shard(convert_to_float8_training(network(1), config=config), mesh=mesh)
    ty.load(folder / "plain", into=model)
    assert "Float8" in type(model[0].weight.to_local()).__name__
    ty.save(model, folder / "float8")
    dist.barrier()


def test_shards(tmp_path):
    from torchao.optim import AdamW8bit

    ty.save(network(0), tmp_path / "plain")
    run_ranks(in_shards, 2, tmp_path)
    assert_same(dict(ty.load(tmp_path / "float8")), dict(network(0).state_dict()))
    state = {"model": (model := network(1)), "optim": AdamW8bit(model.parameters())}
    with pytest.raises(ty.MismatchError, match="only 2 ranks can load it"):
        ty.load(tmp_path / "moments", into=state, per_rank="wrap")
