"""Finding the models in a module."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from tensoryard.checkpoint._objects import children_of, inner_module


def is_transformer(module: Any) -> bool:
    """Whether it is a model of transformers 5 or later. The files of earlier ones have the model's names."""
    if "transformers.core_model_loading" not in sys.modules:
        return False
    return isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def is_peft_model(module: Any) -> bool:
    return isinstance(module, getattr(sys.modules.get("peft.peft_model"), "PeftModel", ()))


def has_adapters(model: Any) -> bool:
    return is_peft_model(model) or getattr(model, "_hf_peft_config_loaded", False)


def models_in(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The outermost models, each with the start of its names in the module."""
    if "transformers.modeling_utils" not in sys.modules:
        return
    module = inner_module(module)
    if is_transformer(module) or is_peft_model(module):
        yield prefix, module
        return
    for name, child in children_of(module).items():
        if child is not None and children_of(child):  # Most are single layers.
            yield from models_in(child, f"{prefix}{name}.")


def base_of(model: Any) -> tuple[str, Any]:
    """The model that a PeftModel wraps and the start of its names there; or the model itself."""
    if not is_peft_model(model):
        return "", model
    prefix = "base_model." if model.active_peft_config.is_prompt_learning else "base_model.model."
    return prefix, inner_module(model.get_base_model())
