"""Hugging Face's Llama must see packed documents as it sees them one by one."""

import numpy as np
import pytest
import torch

import tensoryard as ty
from tensoryard import transforms as T
from tests.samples import table_of

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.peers

EOS = 1


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=2, initializer_range=0.5, **sizes)
    return transformers.LlamaForCausalLM(config).eval().requires_grad_(False)


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize(("method", "length"), [("best_fit", 24), ("cut", 200)])
def test_the_loss_is_that_of_the_documents_one_by_one(model, method, length, flatten):
    rng = np.random.default_rng(0)
    documents = [rng.integers(2, 50, size) for size in rng.integers(2, 20, 12)]
    replies = [np.arange(len(document)) >= len(document) // 2 for document in documents]
    schema = {"tokens": ty.Array("uint16", (None,)), "reply": ty.Array("bool", (None,))}
    rows = ty.sequences(table_of(schema, [documents, replies]), length, method=method, eos=EOS, mask="reply")
    (batch,) = ty.Loader(rows, len(rows), batch_transforms=[T.Flatten()] * flatten)

    total = count = 0
    for document, reply in zip(documents, replies):
        tokens = torch.tensor([[*document, EOS]])
        labels = tokens.masked_fill(~torch.tensor([[*reply, True]]), -100)
        total += model(tokens, labels=labels).loss * (int(reply.sum()) + 1)
        count += int(reply.sum()) + 1
    assert model(**batch).loss.item() == pytest.approx(total.item() / count, rel=1e-5)
    across_documents = model(batch["input_ids"], labels=batch["labels"]).loss.item()
    assert across_documents != pytest.approx(total.item() / count, rel=1e-4)
