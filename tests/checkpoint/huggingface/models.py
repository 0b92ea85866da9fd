"""Tiny models of real architectures, and comparisons with what transformers makes of them."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.checkpoint.support import assert_same, full

TEXT = {
    "vocab_size": 37,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
DECODER = {**TEXT, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
GEMMA = {**DECODER, "head_dim": 8}
EXPERTS = {**DECODER, "num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
VISION = {**TEXT, "image_size": 8, "patch_size": 4}
SEQ2SEQ = {
    "vocab_size": 37,
    "d_model": 16,
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 8 for side in ("encoder", "decoder")},
    **{f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")},
}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 16}

ARCHITECTURES = {
    "LlamaForCausalLM": {**DECODER, "tie_word_embeddings": True},
    "GPT2LMHeadModel": {"vocab_size": 37, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 8},
    "GPTNeoXForCausalLM": TEXT,
    "Gemma2ForCausalLM": GEMMA,
    "Gemma3ForCausalLM": GEMMA,
    "BertForMaskedLM": TEXT,
    "NomicBertModel": TEXT,
    "T5ForConditionalGeneration": {"vocab_size": 37, "d_model": 16, "d_kv": 4, "d_ff": 8, "num_layers": 1},
    "BartForConditionalGeneration": SEQ2SEQ,
    "MixtralForCausalLM": {**DECODER, "num_local_experts": 3},
    "Qwen2MoeForCausalLM": {**EXPERTS, "shared_expert_intermediate_size": 8},
    "Qwen3MoeForCausalLM": EXPERTS,
    "ViTForImageClassification": VISION,
    "Dinov2Model": {**VISION, "use_swiglu_ffn": True},
    "ResNetForImageClassification": {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]},
    "CLIPModel": {"text_config": DECODER, "vision_config": VISION, "projection_dim": 8},
    "LlavaForConditionalGeneration": {"text_config": DECODER, "vision_config": VISION},
    "Gemma3ForConditionalGeneration": {
        "text_config": GEMMA,
        "vision_config": VISION,
        "mm_tokens_per_image": 4,
    },
    "Qwen3VLMoeForConditionalGeneration": {
        "text_config": EXPERTS,
        "vision_config": {**QWEN_VISION, "patch_size": 2, "num_position_embeddings": 4},
    },
    "WhisperForConditionalGeneration": {**SEQ2SEQ, "max_source_positions": 8, "max_target_positions": 8},
    "Wav2Vec2ForCTC": {
        **TEXT,
        **{"conv_dim": [8], "conv_stride": [2], "conv_kernel": [2], "num_conv_pos_embeddings": 4},
    },
}


def class_of(name):
    import transformers

    return getattr(transformers, name)


def random_model(name, **changes):
    """No two of its tensors are equal, so one in another's place shows."""
    torch.manual_seed(0)
    cls = class_of(name)
    model = cls(cls.config_class(**json.loads(json.dumps(ARCHITECTURES[name] | changes))))
    for parameter in model.parameters():
        parameter.data.normal_(std=0.3)
    if model.can_generate():
        model.generation_config.max_length = 7
    return model


def blank_model(name, folder, device="meta", **changes):
    cls = class_of(name)
    with torch.device(device):
        return cls(cls.config_class.from_pretrained(folder, **changes))


def tensors_of(model):
    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return {name.replace("_checkpoint_wrapped_module.", ""): full(tensor.detach()) for name, tensor in named}


def assert_same_model(found, expected):
    assert_same(*(sorted(tensors_of(model).items()) for model in (found, expected)))
    assert len([*found.parameters()]) == len([*expected.parameters()])


def contents(folder):
    def read(path):
        if path.suffix == ".safetensors":
            return sorted(load_file(path).items())
        if path.suffix != ".json":
            return None
        content = json.loads(path.read_text())
        if path.name == "adapter_config.json":  # peft writes sets in any order.
            content = {key: sorted(value) if type(value) is list else value for key, value in content.items()}
        return json.dumps(content, sort_keys=True)

    files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): read(path) for path in files}


def assert_same_folder(found, expected):
    assert_same(contents(found), contents(expected))
