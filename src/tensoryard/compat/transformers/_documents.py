"""Trying whether a model keeps the documents of a packed row apart."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

_TOKENS = 8  # In each of the two documents.
# As shares of the largest logit. Where tokens are routed or scaled together, rounding depends on them all.
_ROUNDING, _ROUNDING_IN_LOW_PRECISION = 1e-5, 2e-2
_WAY_OUT = (
    "give each document a row of its own, with T.Pad. If documents may see each other, as in much "
    "pretraining, say so by rows.drop(['position_ids'])"
)


def check_documents_stay_apart(
    trainer: Any, arguments_of: Callable[[Mapping[str, Any]], dict[str, Any]], flattened: bool
) -> None:
    """The logits of a row's second document must not depend on its first. All ranks call this together."""
    if trainer.get_cp_size() > 1:
        raise ValueError(f"under context parallelism the documents of a sequence see each other; {_WAY_OUT}")
    config: Any = getattr(trainer.accelerator.unwrap_model(trainer.model), "config", None)
    if not hasattr(config, "get_text_config"):  # The user's own model, whose outputs may be anything.
        return
    generator = torch.Generator().manual_seed(0)
    one, other, second = torch.randint(
        config.get_text_config().vocab_size // 2, (3, _TOKENS), generator=generator
    )
    model = trainer.model_wrapped
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            rows = [_row(first, second, flattened) for first in (one, other)]
            outputs = [model(**trainer._prepare_inputs(arguments_of(row)), return_dict=True) for row in rows]
    finally:
        for module, training in modes.items():
            module.training = training
    if outputs[0].get("logits") is None or outputs[0].logits.ndim != 3:
        return
    after_one, after_other = (each.logits[0, _TOKENS:].float() for each in outputs)
    rounding = _ROUNDING_IN_LOW_PRECISION if _has_low_precision(trainer) else _ROUNDING
    if (after_one - after_other).abs().max() > rounding * after_one.abs().max():
        hint = "" if flattened else "try batch_transforms=[T.Flatten()], whose offsets some models take, or "
        raise ValueError(
            f"in this {config.model_type} model the documents of a sequence see each other: the second's "
            f"logits changed with the first; {hint}{_WAY_OUT}"
        )


def _row(first: torch.Tensor, second: torch.Tensor, flattened: bool) -> dict[str, Any]:
    row: dict[str, Any] = {
        "input_ids": torch.cat([first, second])[None],
        "position_ids": torch.arange(_TOKENS).repeat(1, 2),
        "use_cache": False,
    }
    if flattened:
        row["cu_seq_lens_q"] = row["cu_seq_lens_k"] = torch.arange(3, dtype=torch.int32) * _TOKENS
        row["max_length_q"] = row["max_length_k"] = _TOKENS
        row["seq_idx"] = torch.arange(2, dtype=torch.int32).repeat_interleave(_TOKENS)[None]
    return row


def _has_low_precision(trainer: Any) -> bool:
    has_small_weights = any(weight.element_size() < 4 for weight in trainer.model.parameters())
    return has_small_weights or trainer.accelerator.mixed_precision != "no" or bool(trainer.args.tf32)
