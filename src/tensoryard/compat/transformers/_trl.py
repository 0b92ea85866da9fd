"""TRL's trainers, whose constructors want a `datasets.Dataset`, and tokenise, pack and truncate it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensoryard.loader import Loader

_TESTED = {"SFTTrainer", "DPOTrainer"}
_PAIR = ("prompt_ids", "chosen_ids", "rejected_ids")
_MASKS = ("completion_mask", "assistant_masks")


class TakesLoadersForTrl:
    """A base of our Trainer, so it comes before TRL's in `class Mine(Trainer, SFTTrainer)`."""

    args: Any
    train_dataset: Any
    eval_dataset: Any

    def __init__(self, *args: Any, **options: Any) -> None:
        self._trl = {base.__name__ for base in type(self).__mro__ if base.__module__.startswith("trl.")}
        self._stand_ins: dict[int, Loader] = {}  # By the id of the dataset that stands for each.
        if self._trl:
            args = tuple(map(self._stand_in, args))
            options = {name: self._stand_in(value) for name, value in options.items()}
        super().__init__(*args, **options)
        self.train_dataset = self._stand_ins.get(id(self.train_dataset), self.train_dataset)
        self.eval_dataset = self._stand_ins.get(id(self.eval_dataset), self.eval_dataset)
        self._stand_ins.clear()

    def _stand_in(self, value: Any) -> Any:
        if not isinstance(value, Loader):
            return value
        if not self._trl & _TESTED:
            raise TypeError("of TRL's trainers, only SFTTrainer and DPOTrainer take a ty.Loader")
        from datasets import Dataset

        dataset = Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]})
        self._stand_ins[id(dataset)] = value
        return dataset

    def _prepare_dataset(self, dataset: Any, *args: Any, **options: Any) -> Any:
        if isinstance(dataset, Loader) or id(dataset) in self._stand_ins:
            return dataset
        return super()._prepare_dataset(dataset, *args, **options)  # type: ignore[misc]

    def _precompute_ref_logps(self, dataset: Any, *args: Any, **options: Any) -> Any:
        if isinstance(dataset, Loader) or id(dataset) in self._stand_ins:
            raise ValueError("precompute_ref_log_probs cannot add columns to a ty.Loader; turn it off")
        return super()._precompute_ref_logps(dataset, *args, **options)  # type: ignore[misc]

    def _check_for_trl(self, batch: Mapping[str, Any]) -> None:
        """Refuse a batch that lacks what TRL would have done to a dataset."""
        if "DPOTrainer" in self._trl and "completion_mask" not in batch and not batch.keys() >= set(_PAIR):
            raise ValueError(
                f"DPOTrainer does not tokenise a ty.Loader, so it needs {_PAIR}, and the batch has "
                f"{list(batch)}; tokenise while packing, with ty.pack(map=)"
            )
        if "SFTTrainer" not in self._trl:
            return
        if "input_ids" not in batch or getattr(self, "_formatting_func", None):
            raise ValueError(
                f"SFTTrainer does not format or tokenise a ty.Loader, so it needs 'input_ids' and no "
                f"formatting_func, and the batch has {list(batch)}; tokenise while packing, by ty.pack(map=)"
            )
        if "labels" not in batch and (self.args.completion_only_loss or batch.keys() & set(_MASKS)):
            raise ValueError(
                "SFTTrainer makes no labels from a ty.Loader's masks, and would train on the prompts; store "
                "'labels' with -100 on them, or load ty.sequences(documents, length, mask=...)"
            )
        if "position_ids" in batch:  # The sequences have their own length.
            return
        if self.args.packing:
            raise ValueError("packing=True does not pack a ty.Loader; load ty.sequences(documents, length)")
        longest = max(map(len, batch["input_ids"]))
        if self.args.max_length is not None and longest > self.args.max_length:
            raise ValueError(
                f"a sample has {longest} tokens, and max_length={self.args.max_length} does not truncate a "
                "ty.Loader; pass max_length=None, or load ty.sequences(documents, length, too_long=...)"
            )
