"""What a save keeps of a model beside its tensors, so that an export is a whole folder."""

from __future__ import annotations

import json
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from tensoryard.checkpoint._index import to_json
from tensoryard.checkpoint._twins import own_class
from tensoryard.checkpoint.huggingface._adapters import describe_adapters
from tensoryard.checkpoint.huggingface._folder import CONFIG, GENERATION_CONFIG, generation_files
from tensoryard.checkpoint.huggingface._models import base_of, has_adapters, is_transformer, models_in
from tensoryard.format import dtype_of

# Of models that were restored: the conversions of the folder that their run began with.
restored_conversions: WeakKeyDictionary[nn.Module, list[str]] = WeakKeyDictionary()


def conversion_name(conversion: Any) -> str:
    return to_json([conversion.scope_prefix, conversion.source_patterns, conversion.target_patterns]).decode()


def describe_models(module: nn.Module) -> str | None:
    """JSON about each model in a module, by the start of its names. See checkpoint-format.md."""
    described = {}
    for prefix, model in models_in(module):
        try:
            about = describe_adapters(model) if has_adapters(model) else _describe(model)
        except Exception as error:  # The weights must be saved even so. An export raises it.
            about = {"refusal": f"{type(error).__name__}: {error}"}
        described[prefix] = about
    return to_json(described).decode() if described else None


def _describe(model: Any) -> dict[str, Any]:
    if getattr(model, "hf_quantizer", None) is not None:
        return {"refusal": "it is quantized, and only its own save_pretrained knows that form"}
    cls = own_class(model)
    config = json.loads(model.config.to_json_string()) | {"architectures": [cls.__name__]}
    files = {CONFIG: config, **generation_files(model)}
    conversions = restored_conversions.get(model)
    if conversions is None and getattr(model, "_weight_conversions", None) is not None:
        conversions = [*map(conversion_name, model._weight_conversions)]
    for part in model.config.sub_configs if conversions is not None else ():
        if files[CONFIG].get(part):  # `from_pretrained` gives each a dtype.
            files[CONFIG][part].setdefault("dtype", dtype_of(model.dtype).name)
    halves = {"float16": torch.float16, "bfloat16": torch.bfloat16}
    return {
        "files": files,
        "class": cls.__name__ if cls.__module__.startswith("transformers.") else None,
        "conversions": conversions,
        "tied": sorted(model.all_tied_weights_keys),
        "unsaved": sorted(model._keys_to_ignore_on_save or ()),
        "float32": {name: sorted(model._get_dtype_plan(dtype)) for name, dtype in halves.items()},
    }


def restore_settings(module: nn.Module, description: str) -> None:
    """Give each model what `from_pretrained` would have, and what its next save must pass on."""
    described = json.loads(description)
    models = dict(models_in(module))
    if len(models) == len(described) == 1:  # Wherever `rename` has put it.
        described = dict(zip(models, described.values()))
    for prefix, model in models.items():
        about, base = described.get(prefix, {}), base_of(model)[1]
        if about.get("conversions") is not None:
            restored_conversions[model] = about["conversions"]
        saved = about.get("files", {}).get(GENERATION_CONFIG)
        if saved and is_transformer(base) and base.can_generate() and _is_default(base.generation_config):
            generation = base.generation_config = type(base.generation_config).from_dict(saved)
            generation._original_object_hash = hash(generation)  # Or saving it would count as an edit.


def _is_default(generation: Any) -> bool:
    """Whether it was made from the model's configuration, and the user has not changed it since."""
    original = getattr(generation, "_original_object_hash", None)
    return bool(generation._from_model_config) and original == hash(generation)
