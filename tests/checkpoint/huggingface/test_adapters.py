"""peft's adapters."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tensoryard as ty
from tests.checkpoint.huggingface.models import (
    assert_same_folder,
    assert_same_model,
    blank_model,
    class_of,
    random_model,
)
from tests.launch import run_ranks

pytestmark = pytest.mark.peers
LLAMA = "LlamaForCausalLM"
CASES = {
    "lora": (LLAMA, "LoraConfig", {"task_type": "CAUSAL_LM", "lora_alpha": 5}),
    "dora": (LLAMA, "LoraConfig", {"use_dora": True}),
    "embeddings": ("MixtralForCausalLM", "LoraConfig", {"target_modules": ["embed_tokens", "o_proj"]}),
    "head": (
        "ViTForImageClassification",
        "LoraConfig",
        {"target_modules": ["v_proj"], "modules_to_save": ["classifier"]},
    ),
    "ia3": (LLAMA, "IA3Config", {}),
}


def adapted(model, case="lora", **changes):
    import peft

    _, kind, options = CASES[case]
    return peft.get_peft_model(model, getattr(peft, kind)(**options | changes))


def trained(folder, case):
    name = CASES[case][0]
    random_model(name).save_pretrained(folder / "base")
    model = adapted(class_of(name).from_pretrained(folder / "base"), case)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_()
    model.save_pretrained(folder / "theirs")
    return model


@pytest.mark.parametrize("case", CASES)
def test_an_adapter_goes_out_and_in(tmp_path, case):
    ty.save({"model": (saved := trained(tmp_path, case))}, tmp_path / "run")
    ty.export(tmp_path / "run", tmp_path / "ours", key="model")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")
    model = adapted(blank_model(CASES[case][0], tmp_path / "base", "cpu"), case)
    for folder in ("base", "theirs"):
        result = ty.load(tmp_path / folder, into=model)
        assert (result.missing, result.unexpected) == ([], [])
    assert_same_model(model, saved)


def test_several_adapters_and_those_that_transformers_adds(tmp_path):
    import peft

    model = trained(tmp_path, "lora")
    model.add_adapter("second", peft.LoraConfig(r=2))
    injected = class_of(LLAMA).from_pretrained(tmp_path / "base")
    injected.add_adapter(peft.LoraConfig(init_lora_weights=False))
    for number, each in enumerate((model, injected)):
        each.save_pretrained(tmp_path / f"theirs-{number}")
        ty.save(each, tmp_path / "run")
        ty.export(tmp_path / "run", tmp_path / f"ours-{number}")
        assert_same_folder(tmp_path / f"ours-{number}", tmp_path / f"theirs-{number}")


def test_an_adapter_that_would_act_otherwise_is_refused(tmp_path):
    trained(tmp_path, "lora")
    base = tmp_path / "base"
    for model, cause in (
        (blank_model(LLAMA, base, "cpu"), "holds an adapter"),
        (adapted(blank_model(LLAMA, base)), "load its base first"),
        (adapted(blank_model(LLAMA, base, "cpu"), lora_alpha=8), "lora_alpha=5, and this model's has 8"),
        (adapted(blank_model(LLAMA, base, "cpu"), target_modules=["q_proj"]), "v_proj.lora_A.*unexpected"),
    ):
        with pytest.raises(ty.MismatchError, match=cause):
            ty.load(tmp_path / "theirs", into=model)


def in_shards(rank, folder):
    import peft

    with torch.device("meta"):
        model = adapted(blank_model(LLAMA, folder / "base"))
    model.peft_config["default"].base_model_name_or_path = str(folder / "base")
    for module in (*model.base_model.model.model.layers, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    ty.load(folder / "base", into=model)
    base, tokens = class_of(LLAMA).from_pretrained(folder / "base"), torch.tensor([[3, 4, 5]])
    first = model.base_model.model.model.layers[0].self_attn.q_proj.lora_A.default.weight.full_tensor()
    assert first.std() > 0.05
    assert torch.equal(model(tokens).logits, base(tokens).logits)
    ty.load(folder / "theirs", into=model)
    assert_same_model(model, peft.PeftModel.from_pretrained(base, folder / "theirs"))
    ty.save(model, folder / "run")


def test_an_adapter_starts_loads_and_is_published_from_shards(tmp_path):
    trained(tmp_path, "lora")
    run_ranks(in_shards, 2, tmp_path)
    ty.export(tmp_path / "run", tmp_path / "ours")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")


def test_a_merged_model_is_not_exported_under_an_adapter(tmp_path):
    ty.save(trained(tmp_path, "lora").merge_and_unload(), tmp_path / "run")
    with pytest.raises(FileExistsError, match="adapter_config.json would make from_pretrained"):
        ty.export(tmp_path / "run", tmp_path / "theirs")
    assert not (tmp_path / "theirs/model.safetensors").exists()


def test_prompt_learning_is_saved_whole_and_sent_to_peft_for_its_folder(tmp_path):
    import peft

    random_model(LLAMA).save_pretrained(tmp_path / "base")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    saved, model = (peft.get_peft_model(random_model(LLAMA), config) for _ in range(2))
    saved.prompt_encoder["default"].embedding.weight.data.add_(1)
    ty.save(saved, tmp_path / "run")
    ty.load(tmp_path / "run", into=model)
    assert_same_model(model, saved)
    with pytest.raises(ty.Error, match="prompt-learning"):
        ty.export(tmp_path / "run", tmp_path / "ours")
    with pytest.raises(ty.Error, match="prompt-learning"):
        ty.load(tmp_path / "base", into=model)
