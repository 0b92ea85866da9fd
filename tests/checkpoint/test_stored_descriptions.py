"""A checkpoint with descriptions and a tensor subclass. It must load for ever, so never write it again."""

from pathlib import Path

import pytest
import torch
from torch import nn

import tensoryard as ty
from tests.checkpoint.huggingface.models import assert_same_model, blank_model, class_of, random_model

FIXTURE = Path(__file__).parent / "descriptions"
MODEL = "MixtralForCausalLM"


def quantized_job():
    from torchao.optim import AdamW8bit

    return AdamW8bit([nn.Parameter(torch.zeros(4096))])


def write(path):
    model = random_model(MODEL, num_hidden_layers=1, hidden_size=4, intermediate_size=4)
    for number, parameter in enumerate(model.parameters()):
        parameter.data = torch.arange(parameter.numel()).reshape(parameter.shape) / 8 + number
    quantized = quantized_job()
    (weight,) = quantized.param_groups[0]["params"]
    weight.grad = torch.linspace(-1, 1, 4096)
    with torch.compiler.set_stance("force_eager"):
        quantized.step()
    ty.save({"model": model, "optim": torch.optim.NAdam(model.parameters()), "quantized": quantized}, path)


def test_it_loads_without_the_libraries():
    state = ty.load(FIXTURE)
    assert state["model"]["model.embed_tokens.weight"][1].tolist() == [0.5, 0.625, 0.75, 0.875]
    assert state["quantized"]["state"][0]["exp_avg"].keys() == {"codes", "scale", "qmap"}
    with pytest.raises(ty.MismatchError, match="saved by NAdam, not Adam"):
        ty.load(FIXTURE, into=torch.optim.Adam([nn.Parameter(torch.zeros(1))]), key="optim")


@pytest.mark.peers
def test_it_is_published_and_resumed(tmp_path):
    ty.export(FIXTURE, tmp_path, key="model")
    assert "model.layers.0.block_sparse_moe.experts.2.w3.weight" in ty.load(tmp_path)
    ty.load(FIXTURE, into=(model := blank_model(MODEL, tmp_path)), key="model")
    assert_same_model(model, published := class_of(MODEL).from_pretrained(tmp_path))
    assert published.generation_config.max_length == 7
    ty.load(FIXTURE, into=(quantized := quantized_job()), key="quantized")
    (moments,) = quantized.state.values()
    torch.testing.assert_close(
        moments["exp_avg"].dequantize(), torch.linspace(-0.1, 0.1, 4096), atol=2e-3, rtol=0
    )
