"""The configuration files beside a Hugging Face folder's weights."""

from __future__ import annotations

import json
from typing import Any

from tensoryard.errors import CorruptError
from tensoryard.storage import Storage

CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG = "config.json", "generation_config.json", "adapter_config.json"
EXPLICIT_WEIGHTS = "transformers_weights"  # A key of config.json that names the weights' file or index.


def generation_files(model: Any) -> dict[str, Any]:
    if not model.can_generate():
        return {}
    return {
        GENERATION_CONFIG: json.loads(model.generation_config.to_json_string(keys_to_pop=["compile_config"]))
    }


def describe_folder(folder: Storage, weights: str) -> dict[str, Any]:
    """The folder's configurations, in the form that `describe_models` gives; nothing if it has none."""
    is_adapter = weights.startswith("adapter_model.")
    names = [ADAPTER_CONFIG] if is_adapter else [CONFIG, GENERATION_CONFIG]
    files = {name: json_in(folder, name) for name in set(folder.names()).intersection(names)}
    return {"": {"files": files}} if files else {}


def json_in(folder: Storage, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(folder.read(name)))
    except (ValueError, TypeError, RecursionError) as error:
        raise CorruptError(f"{folder.where(name)} is no JSON object ({error}); copy it again") from None
