"""peft's adapters, whose folder holds only their own tensors, under names without the adapter's."""

from __future__ import annotations

import copy
import json
import os
import tempfile
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from tensoryard.checkpoint._twins import own_class, twin_of
from tensoryard.checkpoint.huggingface._folder import ADAPTER_CONFIG, CONFIG, generation_files
from tensoryard.checkpoint.huggingface._models import base_of, is_peft_model
from tensoryard.errors import MismatchError

_SCALING = ("peft_type", "lora_alpha", "alpha_pattern", "use_rslora")  # No shape shows these.
_cards: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()  # Each takes a while to render.


def _twin(model: Any) -> Any:
    """With configurations of its own, which never make peft ask the hub about the base model."""
    from huggingface_hub import try_to_load_from_cache

    if any(config.is_prompt_learning for config in model.peft_config.values()):
        raise MismatchError(
            "peft computes a prompt-learning adapter's file itself; load the base before get_peft_model, and "
            "use the model's own load_adapter and save_pretrained"
        )
    twin: Any = twin_of(model)
    twin.peft_config = copy.deepcopy(model.peft_config)
    for config in twin.peft_config.values():
        base = config.base_model_name_or_path
        if base and not os.path.exists(os.path.join(base, CONFIG)):
            try:
                cached = try_to_load_from_cache(base, CONFIG)
            except ValueError:  # No name of the hub's.
                cached = None
            config.base_model_name_or_path = os.path.dirname(cached) if isinstance(cached, str) else None
    return twin


def saved_names(twin: Any, adapter: str, **options: Any) -> dict[str, str]:
    """From each name in an adapter's file to the model's."""
    from peft import get_peft_model_state_dict

    state = twin.state_dict()
    names = {id(tensor): name for name, tensor in state.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They tell of what `save_pretrained` is about to write.
        saved = get_peft_model_state_dict(twin, state, adapter, **options)
    if not all(id(tensor) in names for tensor in saved.values()):
        raise MismatchError("peft computes this kind of adapter's file; use its own save and load functions")
    prefix = "" if is_peft_model(twin) else "base_model.model."
    return {prefix + name: names[id(tensor)] for name, tensor in saved.items()}


def describe_adapters(model: Any) -> dict[str, Any]:
    """For each adapter's sub-folder, its names and files."""
    if not is_peft_model(model) and len(model.active_adapters()) > 1:
        raise MismatchError("several adapters are active, and a folder holds one")
    twin, adapters = _twin(model), {}
    for adapter in model.peft_config if is_peft_model(model) else model.active_adapters():
        files: dict[str, Any] = {ADAPTER_CONFIG: _config(model, adapter)}
        folder = adapter if is_peft_model(model) and adapter != "default" else ""
        adapters[folder] = {"names": saved_names(twin, adapter), "files": files}
    if is_peft_model(model):
        adapters.setdefault("", {"names": {}, "files": {}})["files"]["README.md"] = _card(model)
    else:
        adapters[""]["files"] |= generation_files(model)
    return {"adapters": adapters}


def _config(model: Any, adapter: str) -> dict[str, Any]:
    config, base = copy.deepcopy(model.peft_config[adapter]), base_of(model)[1]
    # In one order, or each process would write another file.
    vars(config).update({name: sorted(value) for name, value in vars(config).items() if type(value) is set})
    auto_mapping = None
    if is_peft_model(model):
        config.inference_mode = True
        config.base_model_name_or_path = (
            config.base_model_name_or_path or vars(base).get("name_or_path") or None
        )
        if config.task_type is None:
            cls = own_class(base)
            auto_mapping = {"base_model_class": cls.__name__, "parent_library": cls.__module__}
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder, auto_mapping_dict=auto_mapping)
        return json.loads(Path(folder, ADAPTER_CONFIG).read_bytes())


def _card(model: Any) -> str:
    if model not in _cards:
        with tempfile.TemporaryDirectory() as folder:
            model.create_or_update_model_card(folder)
            _cards[model] = Path(folder, "README.md").read_text("utf-8")
    return _cards[model]


def active_adapter(model: Any) -> str:
    return model.active_adapter if is_peft_model(model) else model.active_adapters()[0]


def adapter_tensors(model: Any, stored: dict[str, Any], saved_config: dict[str, Any]) -> dict[str, Any]:
    """What peft would load into the model from the tensors of an adapter's file."""
    from peft import set_peft_model_state_dict

    twin, adapter, loaded = _twin(model), active_adapter(model), {}
    for name in _SCALING:
        ours = getattr(twin.peft_config[adapter], name, None)
        if saved_config.get(name, ours) != ours:
            raise MismatchError(
                f"the adapter was saved with {name}={saved_config[name]!r}, and this model's has {ours!r}; "
                "make it from PeftConfig.from_pretrained of that folder"
            )

    def note(state: dict[str, torch.Tensor], **_: Any) -> Any:
        loaded.update(state)
        return SimpleNamespace(missing_keys=[], unexpected_keys=[])

    twin.load_state_dict = note
    set_peft_model_state_dict(twin, stored, adapter)
    return loaded


def base_names(model: Any) -> dict[str, list[str]]:
    """From each name that the base model had before it got adapters to the names of that tensor now."""
    prefix, base = base_of(twin_of(model))
    own = {name for adapter in model.peft_config for name in own_names(model, adapter)}
    names: dict[str, list[str]] = {}
    for name in base.state_dict():
        original = name.replace(".base_layer.", ".").replace(".original_module.", ".")
        while ".base_layer." in original:
            original = original.replace(".base_layer.", ".")
        for adapter in model.peft_config:  # A module that is trained whole starts as a copy.
            original = original.replace(f".modules_to_save.{adapter}.", ".")
        if original != name or prefix + name not in own:
            names.setdefault(original, []).append(prefix + name)
    return names


def own_names(model: Any, adapter: str) -> list[str]:
    """The model's names of an adapter's tensors."""
    return list(saved_names(_twin(model), adapter, save_embedding_layers=False).values())
