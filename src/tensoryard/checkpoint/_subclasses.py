"""Tensor subclasses that can flatten themselves, such as torchao's, are stored as their inner tensors."""

from __future__ import annotations

import json
import sys
from contextlib import suppress
from typing import Any

import torch

from tensoryard.checkpoint._index import to_json
from tensoryard.checkpoint._shards import PLAIN_TENSORS, is_dtensor, local_of, shard_of_local
from tensoryard.errors import SchemaError
from tensoryard.format import from_tree, to_tree

_MUST_FIT = ("class", "shape", "regions", "settings")


def is_subclass(tensor: Any) -> bool:
    if type(tensor) in PLAIN_TENSORS or type(local := local_of(tensor)) in PLAIN_TENSORS:
        return False
    return hasattr(local, "__tensor_flatten__")


def inner_tensors(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    local: Any = local_of(tensor)
    return {name: getattr(local, name) for name in local.__tensor_flatten__()[0]}


def describe_subclass(tensor: torch.Tensor) -> str:
    """JSON of what the inner tensors leave unsaid. A DTensor's differs between ranks, as they do."""
    local: Any = local_of(tensor)
    context = local.__tensor_flatten__()[1]
    about = {
        "class": f"{type(local).__module__}:{type(local).__qualname__}",
        "shape": list(tensor.shape),
        "regions": [region[:2] for region in shard_of_local(tensor, local).regions],
        "settings": _settings(context),
    }
    with suppress(SchemaError):  # It may hold any object, and we never pickle.
        about["context"] = to_tree(context)
    return to_json(about).decode()


def _settings(context: Any) -> dict[str, Any]:
    """The plain values of a context, such as a block size."""
    items = enumerate(context) if isinstance(context, (list, tuple)) else ()
    plain = {}
    for name, value in context.items() if isinstance(context, dict) else items:
        if isinstance(value, (int, str)) or (isinstance(value, list) and all(type(n) is int for n in value)):
            plain[str(name)] = str(value)
    return plain


def class_name(description: str) -> str:
    return json.loads(description)["class"].rpartition(":")[2]


def difference(description: str, tensor: torch.Tensor) -> str | None:
    """Why the inner tensors that were saved with `description` would mean something else in `tensor`."""
    saved, ours = json.loads(description), json.loads(describe_subclass(tensor))
    for about in saved, ours:  # Releases move classes between modules.
        about["class"] = about["class"].rpartition(":")[2]
    name = next((name for name in _MUST_FIT if saved[name] != ours[name]), None)
    if name == "regions":
        return f"a {saved['class']} cannot be cut into other shards; load it sharded as it was saved"
    return name and f"it was saved with the {name} {saved[name]}, not {ours[name]}"


def new_subclass(description: str, inner: dict[str, torch.Tensor], like: Any) -> torch.Tensor:
    """A tensor around `inner`, sharded as `like`. Nothing is imported by a stored name."""
    about = json.loads(description)
    module, _, name = about["class"].partition(":")
    cls: Any = vars(sys.modules.get(module, sys)).get(name)
    if not (isinstance(cls, type) and issubclass(cls, torch.Tensor) and "context" in about):
        raise SchemaError(
            f"a {name} was saved, which this optimizer has not made; use the kind that saved it, and if it "
            "is that, let it take a step first"
        )
    layout = local_of(like)
    unflatten = cls.__tensor_unflatten__  # type: ignore[attr-defined]
    local = unflatten(inner, from_tree(about["context"]), layout.shape, layout.stride())
    if not is_dtensor(like) or local.shape != layout.shape:
        return local
    return type(like).from_local(
        local, like.device_mesh, like.placements, run_check=False, shape=like.shape, stride=like.stride()
    )
