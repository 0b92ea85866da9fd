"""New heads, other models' weights, and conversions that are more than a new name."""

import json
import re
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tensoryard as ty
from tensoryard.storage import LocalFolder
from tests.checkpoint.huggingface.models import (
    assert_same_folder,
    assert_same_model,
    blank_model,
    class_of,
    random_model,
)
from tests.checkpoint.support import assert_same
from tests.launch import run_ranks

pytestmark = pytest.mark.peers
LLAMA, MIXTRAL = "LlamaForCausalLM", "MixtralForCausalLM"


def refusal(folder, model, **options):
    with pytest.raises(ty.MismatchError) as caught:
        ty.load(folder, into=model, **options)
    return str(caught.value)


def test_a_new_head_starts_as_transformers_would_start_it(tmp_path):
    (saved := random_model("BertForMaskedLM")).save_pretrained(tmp_path)
    model = blank_model("BertForSequenceClassification", tmp_path, num_labels=50)
    assert re.search("classifier.weight: missing.*strict=False", refusal(tmp_path, model), re.S)
    result = ty.load(tmp_path, into=model, strict=False)
    assert {name.rpartition(".")[0] for name in result.missing} == {"bert.pooler.dense", "classifier"}
    assert 0.015 < model.classifier.weight.std() < 0.025 and not model.classifier.bias.any()
    assert_same_model(model.bert.encoder, saved.bert.encoder)


@pytest.mark.parametrize(
    "changes",
    [{"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"attention_bias": True}, {"vocab_size": 9}],
)
def test_another_models_weights_are_refused_without_advice_to_go_on(tmp_path, changes):
    random_model(LLAMA).save_pretrained(tmp_path)
    text = refusal(tmp_path, blank_model(LLAMA, tmp_path, **changes))
    assert not re.search("strict=|cast=|rename=", text)


def test_a_missing_expert_and_a_folder_of_other_names_are_refused(tmp_path):
    random_model(MIXTRAL).save_pretrained(tmp_path)
    model, weights = blank_model(MIXTRAL, tmp_path), load_file(tmp_path / "model.safetensors")
    assert "another model's" in refusal(tmp_path, model, rename=lambda name: f"net.{name}", strict=False)
    for lost, cause in ((".1.w1", "does not fit the model"), (".1.w2", r"down_proj: float32 \(2, ")):
        save_file({k: v for k, v in weights.items() if lost not in k}, tmp_path / "model.safetensors")
        assert re.search(cause, refusal(tmp_path, model, strict=False))


def test_after_to_empty_lost_ties_are_refused_and_buffers_are_rebuilt(tmp_path):
    name = "Gemma3ForCausalLM"
    random_model(name).save_pretrained(tmp_path)
    model = blank_model(name, tmp_path).to_empty(device="cpu")
    text = refusal(tmp_path, model)
    assert "tie_weights()" in text and "strict=" not in text
    model.tie_weights()
    ty.load(tmp_path, into=model)
    assert_same_model(model, expected := class_of(name).from_pretrained(tmp_path))
    expected.model.embed_tokens.embed_scale = torch.tensor(2.0)
    ty.load(tmp_path, into=expected)
    assert expected.model.embed_tokens.embed_scale == 2


def test_a_model_inside_another_module(tmp_path):
    (saved := random_model(MIXTRAL)).save_pretrained(tmp_path / "hub")
    outer = nn.ModuleDict({"net": torch.compile(blank_model(MIXTRAL, tmp_path / "hub"))})
    ty.load(tmp_path / "hub", into=outer, rename=lambda name: f"net.{name}")
    assert_same_model(outer["net"]._orig_mod, saved)
    ty.save({"task": outer}, tmp_path / "run")
    ty.export(tmp_path / "run", tmp_path / "out", key="task/net")
    class_of(MIXTRAL).from_pretrained(tmp_path / "hub").save_pretrained(tmp_path / "expected")
    assert_same_folder(tmp_path / "out", tmp_path / "expected")


def test_generation_settings_are_loaded_again_and_again_unless_the_user_has_set_some(tmp_path):
    random_model(LLAMA).save_pretrained(tmp_path)
    model = blank_model(LLAMA, tmp_path)
    for _ in range(2):
        ty.load(tmp_path, into=model)
        assert model.generation_config.max_length == 7
    model.generation_config.max_length = 9
    ty.load(tmp_path, into=model)
    assert model.generation_config.max_length == 9


def test_an_export_renames_and_keeps_dtypes_by_either_name(tmp_path):
    ty.save(model := random_model(MIXTRAL), tmp_path / "run")
    keep = ["*.mlp.gate.*", "*.0.w2.*"]
    ty.export(tmp_path / "run", tmp_path / "out", dtype="bf16", keep_dtype=keep, rename={"lm_head": "head"})
    found = load_file(tmp_path / "out/model.safetensors")
    kept = {name.split(".", 4)[4] for name, tensor in found.items() if tensor.dtype == torch.float32}
    assert kept == {"gate.weight", "experts.0.w2.weight"}
    assert_same(found["head.weight"], model.lm_head.weight.data.bfloat16())
    ty.export(tmp_path / "out", tmp_path / "again", dtype="float16")
    assert json.loads((tmp_path / "again/config.json").read_text())["dtype"] == "float16"
    ty.export(tmp_path / "run", tmp_path / "one.safetensors")
    assert load_file(tmp_path / "one.safetensors").keys() == model.state_dict().keys()


def test_a_configuration_that_cannot_be_stored_stops_the_export_and_not_the_save(tmp_path):
    model = random_model(LLAMA)
    model.config.note = object()
    ty.save(model, tmp_path / "run")
    with pytest.raises(ty.SchemaError, match="without its configuration.*not JSON serializable"):
        ty.export(tmp_path / "run", tmp_path / "out")


def test_conversions_that_shuffle_rows(tmp_path, monkeypatch):
    from transformers import conversion_mapping
    from transformers import core_model_loading as core

    conversions = [
        core.WeightConverter(
            "self_attn.qk.weight",
            ["self_attn.q_proj.weight", "self_attn.k_proj.weight"],
            [core.Chunk(dim=0), core.PermuteForRope()],
        ),
        core.WeightConverter(
            "mlp.both.weight",
            ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
            [core.Transpose(), core.Interleave(dim=0), core.Chunk(dim=0)],
        ),
        core.WeightConverter("o_proj.weight", "o_proj.weight", [core.Transpose()]),
    ]
    conversion_mapping.get_checkpoint_conversion_mapping("llama")
    monkeypatch.setitem(conversion_mapping._checkpoint_conversion_mapping_cache, "llama", conversions)
    (saved := random_model(LLAMA)).save_pretrained(tmp_path / "hub")
    assert "model.layers.0.mlp.both.weight" in load_file(tmp_path / "hub/model.safetensors")
    ty.load(tmp_path / "hub", into=(model := blank_model(LLAMA, tmp_path / "hub")))
    assert_same_model(model, expected := class_of(LLAMA).from_pretrained(tmp_path / "hub"))
    ty.save(model, tmp_path / "run")
    ty.export(tmp_path / "run", tmp_path / "out")
    expected.save_pretrained(tmp_path / "expected")
    assert_same_folder(tmp_path / "out", tmp_path / "expected")
    torch.save(saved.state_dict(), tmp_path / "own.pt")  # Which is in the model's form already.
    ty.load(tmp_path / "own.pt", into=model)
    assert_same_model(model, saved)


def shares_and_stages(rank, folder):
    model, read, real = blank_model(MIXTRAL, folder), [], LocalFolder.read_ranges
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))

    def read_ranges(self, ranges):
        read.extend(len(request.into) for request in ranges)
        real(self, ranges)

    with mock.patch.object(LocalFolder, "read_ranges", read_ranges):
        ty.load(folder, into=model)
    assert 1 <= sum(read) / sum(weight.to_local().nbytes for weight in model.parameters()) <= 1.1

    stage = blank_model(MIXTRAL, folder)
    stage.model.layers[1 - rank] = nn.Identity()
    assert ty.load(folder, into=stage).unexpected == []
    assert_same_model(stage.model.layers[rank], class_of(MIXTRAL).from_pretrained(folder).model.layers[rank])

    torch.manual_seed(rank)
    classifier = blank_model("MixtralForSequenceClassification", folder)
    ty.load(folder, into=classifier, strict=False)
    return classifier.score.weight.tolist()


def test_ranks_read_their_share_of_fused_experts_and_agree_on_stages_and_heads(tmp_path):
    random_model(MIXTRAL, intermediate_size=256, num_local_experts=4).save_pretrained(tmp_path)
    first, second = run_ranks(shares_and_stages, 2, tmp_path)
    assert first == second


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_weights_that_the_file_holds_apart_are_untied(tmp_path, device):
    name, folder = "T5ForConditionalGeneration", tmp_path / "flan"
    saved = random_model(name)
    saved.lm_head.weight = nn.Parameter(torch.randn_like(saved.shared.weight))
    saved.save_pretrained(folder)
    model, expected = blank_model(name, folder, device), class_of(name).from_pretrained(folder)
    assert model.lm_head.weight is model.shared.weight
    ty.load(folder, into=model)
    assert_same_model(model, expected)
    ty.save(model, tmp_path / "step")
    ty.export(tmp_path / "step", tmp_path / "ours")
    expected.save_pretrained(tmp_path / "theirs")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")

    model = blank_model(name, folder, device)
    optimizer = torch.optim.SGD(model.parameters())
    assert "before you shard the model or make its optimizer" in refusal(folder, model) and optimizer
