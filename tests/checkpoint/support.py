"""States to save, and ways to compare them."""

import importlib.util
import os

import numpy as np
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tensoryard.format._manifest import read_manifest
from tensoryard.storage import open_storage
from tests.support import require

GPT2 = "openai-community/gpt2"


def assert_same(found, expected, path=""):
    """Equal in type and in every bit."""
    assert type(found) is type(expected), (path, type(found), type(expected))
    if isinstance(expected, dict):
        assert [(type(key), key) for key in found] == [(type(key), key) for key in expected], path
        for key in expected:
            assert_same(found[key], expected[key], f"{path}/{key}")
    elif isinstance(expected, (list, tuple)):
        assert len(found) == len(expected), path
        for place, pair in enumerate(zip(found, expected)):
            assert_same(*pair, f"{path}/{place}")
    elif isinstance(expected, torch.Tensor):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), path
        assert torch.equal(bits(found), bits(expected)), path
    elif isinstance(expected, (np.ndarray, np.generic)):
        assert (found.dtype, found.shape, found.tobytes()) == (
            expected.dtype,
            expected.shape,
            expected.tobytes(),
        )
    else:
        assert repr(found) == repr(expected), path


def bits(tensor):
    flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach()).reshape(-1)
    return flat.view(torch.uint8)


def full(value):
    if isinstance(value, dict):
        return {key: full(item) for key, item in value.items()}
    return value.full_tensor() if isinstance(value, DTensor) else value


def make_model(seed, width=6):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 5), nn.ReLU(), nn.Linear(5, 3))


def train(model, optimizer, steps, *, first=0, dtype=torch.float32):
    for step in range(first, first + steps):
        inputs = torch.randn(8, 4, generator=torch.Generator().manual_seed(step)).to(dtype)
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()


def data_parts(path):
    """The manifest's entries of the parts that hold tensors."""
    manifest = read_manifest(open_storage(path))
    return [part for number, part in enumerate(manifest.parts) if number != manifest.content["index"]]


def stored_bytes(path):
    return sum(part["data_size"] for part in data_parts(path))


def leftovers(path):
    """Files that are neither a manifest nor one of the newest manifest's parts."""
    storage = open_storage(path)
    used = {part["name"] for part in read_manifest(storage).parts}
    return [name for name in storage.names() if name not in used and not name.endswith(".json")]


def rewrite(path, name, change):
    storage = open_storage(path)
    data = bytes(change(bytearray(storage.read(name))))
    storage.write(name, [data], len(data))


def flipped(position):
    def change(data):
        data[position] ^= 1
        return data

    return change


class Stateful:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = state


def state_at(step):
    """A state in which every value tells the step, so that a mixture shows."""
    return {"step": step, **{name: torch.full((5000,), step + shift) for shift, name in enumerate("abcd")}}


def gpt2_folder():
    """In Hugging Face's cache; the test is skipped without it."""
    require(importlib.util.find_spec("transformers"), "pip install transformers")
    from huggingface_hub import try_to_load_from_cache

    files = ["config.json", "model.safetensors"]
    paths = [try_to_load_from_cache(GPT2, name) for name in files]
    require(all(isinstance(path, str) for path in paths), f"hf download {GPT2} {' '.join(files)}")
    return os.path.dirname(paths[0])
