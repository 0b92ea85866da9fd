"""A saved model as the names, tensors and files that `save_pretrained` would write."""

from __future__ import annotations

import json
import math
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from tensoryard.checkpoint.huggingface._folder import ADAPTER_CONFIG, CONFIG, EXPLICIT_WEIGHTS
from tensoryard.checkpoint.huggingface._settings import conversion_name
from tensoryard.checkpoint.huggingface._tracing import Tracer
from tensoryard.errors import Error, SchemaError
from tensoryard.format import DType


@dataclass
class Publication:
    """One folder's content."""

    tensors: dict[str, int]  # Numbered as the tracer's.
    files: dict[str, Any] = field(default_factory=dict)  # Each is text, or what its JSON holds.
    folder: str = ""  # Below the export's own.
    stem: str = "model"
    metadata: dict[str, int] = field(default_factory=dict)  # For the index of its shards.
    in_float32: set[int] = field(default_factory=set)  # Tensors that the model never narrows.


def publications(
    about: dict[str, Any], tensors: dict[str, int], parameters: set[int], tracer: Tracer, dtype: DType | None
) -> list[Publication]:
    """`about` is one model's of `describe_models`, and `tensors` are its own, by name."""
    if "refusal" in about:
        raise SchemaError(
            f"the model was saved without its configuration ({about['refusal']}); to get its tensors under "
            "their own names, export to a .safetensors file"
        )
    if "adapters" in about:
        return [
            Publication(
                {name: tensors[own] for name, own in each["names"].items() if own in tensors},
                each["files"],
                folder,
                "adapter_model",
            )
            for folder, each in about["adapters"].items()
        ]
    files = dict(about["files"])
    if CONFIG in files:
        floats = [t for t in tensors.values() if tracer.tensors[t].dtype.in_torch.is_floating_point]
        first = next((tracer.tensors[t].dtype for t in floats if t in parameters), None)
        files[CONFIG] = _with_dtype(files[CONFIG], dtype or (first if "tied" in about else None))
        files[CONFIG].pop(EXPLICIT_WEIGHTS, None)
    if "tied" not in about:  # It is a folder's, so it has that form already.
        stem = "adapter_model" if ADAPTER_CONFIG in files else "model"
        return [Publication(tensors, files, stem=stem)]
    sources = {tensor for name, tensor in tensors.items() if name not in about["tied"]}
    kept = {
        name: tensor
        for name, tensor in tensors.items()
        if name not in about["unsaved"] and not (name in about["tied"] and tensor in sources)
    }
    patterns = [pattern.replace("*", ".*") for pattern in about["float32"].get(dtype and dtype.name, ())]
    in_float32 = {tensor for name, tensor in kept.items() if any(re.search(each, name) for each in patterns)}
    count = sum(math.prod(tracer.tensors[tensor].shape) for tensor in parameters)
    if about["conversions"] == []:  # Then only the order changes, which needs no transformers.
        kept = {name: kept[name] for name in sorted(kept, key=_by_numbers)}
    elif about["class"] is not None:
        kept = _reverted(about, kept, tracer)
    return [Publication(kept, files, metadata={"total_parameters": count}, in_float32=in_float32)]


def _by_numbers(name: str) -> list[str]:
    return re.sub(r"[0-9]+(?=\.|$)", lambda number: number[0].zfill(9), name).split(".")


def _with_dtype(config: dict[str, Any], dtype: DType | None) -> dict[str, Any]:
    """Also in the configurations of its parts, where they have one."""

    def changed(part: Any) -> Any:
        if not (dtype and isinstance(part, dict) and "model_type" in part):
            return part
        dtypes = {key: dtype.name for key in ("dtype", "torch_dtype") if part.get(key)}
        return {key: changed(value) for key, value in part.items()} | dtypes

    is_ours = dtype and "transformers_version" in config and "torch_dtype" not in config
    return dict(changed(config)) | ({"dtype": dtype.name} if dtype and is_ours else {})


def _reverted(about: dict[str, Any], tensors: dict[str, int], tracer: Tracer) -> dict[str, int]:
    """The tensors in the form of the hub's files, by the conversions of a model that has no memory."""
    try:
        import transformers
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import revert_weight_conversion

        cls = getattr(transformers, about["class"])
    except (ImportError, AttributeError) as error:
        version = about["files"][CONFIG].get("transformers_version")
        raise Error(
            f"a {about['class']}'s folder needs the names of transformers {version} or later ({error}); "
            "install that, or export to a .safetensors file"
        ) from None
    if not (isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)):
        raise SchemaError(
            f"{about['class']!r} was saved as the model's class, but is no model of transformers"
        )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG).write_text(json.dumps(about["files"][CONFIG]))
        config = cls.config_class.from_json_file(Path(folder, CONFIG))  # type: ignore[attr-defined]
    with torch.inference_mode(False):
        with torch.device("meta"):
            model = cls(config)
        known = {conversion_name(each): each for each in get_model_conversion_mapping(model)}
        # If they are not all known, as after an upgrade, it is written as a new model would be.
        if about["conversions"] is not None and known.keys() >= set(about["conversions"]):
            model._weight_conversions = [known[name] for name in about["conversions"]]
        stand_ins = {name: tracer.stand_in(tensor) for name, tensor in tensors.items()}
        return {name: tracer.number(t) for name, t in revert_weight_conversion(model, stand_ins).items()}
