import torch

import tensoryard as ty

RANKS = 2
PEERS = ["transformers"]


def prepare(folder):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(**sizes, num_hidden_layers=2, tie_word_embeddings=True)
    LlamaForCausalLM(config).bfloat16().save_pretrained(folder / "base")
    with ty.TableWriter(folder / "documents.ty", {"tokens": ty.Array("int32", (None,))}) as writer:
        writer.put_batch({"tokens": list(torch.randint(50, (40, 30)))})


def check(folder, names):
    from transformers import AutoModelForCausalLM

    if names["mesh"].get_coordinate()[0] == 0:
        base, tuned = (AutoModelForCausalLM.from_pretrained(folder / name) for name in ("base", "tuned"))
        changed = {
            name for name, value in base.named_parameters() if not value.equal(tuned.get_parameter(name))
        }
        assert changed and all(name.startswith("model.layers.1.") for name in changed)
        assert torch.equal(names["model"].model.rotary_emb.inv_freq, base.model.rotary_emb.inv_freq)
        assert (folder / "published/model.safetensors").read_bytes() == (
            folder / "tuned/model.safetensors"
        ).read_bytes()
