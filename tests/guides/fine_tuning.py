import torch

import tensoryard as ty
from tests.checkpoint.huggingface.models import random_model

RANKS = 2
PEERS = ["transformers"]


def prepare(folder, architecture="LlamaForCausalLM"):
    random_model(architecture).bfloat16().save_pretrained(folder / "base")
    with ty.TableWriter(folder / "documents.ty", {"tokens": ty.Array("int32", (None,))}) as writer:
        writer.put_batch({"tokens": list(torch.randint(37, (40, 30)))})


def check(folder, names):
    """tests/examples/test_finetune.py compares the logits, for which the ranks need their group."""
    if names["mesh"].get_coordinate()[0] == 0:
        for name in ("model.safetensors", "config.json", "generation_config.json"):
            assert (folder / "published" / name).read_bytes() == (folder / "tuned" / name).read_bytes()
