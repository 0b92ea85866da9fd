"""A ty.Loader under Hugging Face's Trainer. See docs/guides/frameworks.md."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import transformers
from accelerate import Accelerator
from accelerate.utils import find_batch_size

from tensoryard.compat.accelerate import PreparedLoader
from tensoryard.errors import MismatchError
from tensoryard.loader import Loader

__all__ = ["Trainer"]

_LABEL_COLUMNS = {"label": "labels", "label_ids": "labels"}  # As the default collator renames them.


@dataclass
class _Inputs:
    """A loader's batches as a model's arguments. The Trainer counts the epochs and steps."""

    accelerator: Accelerator
    loader: Loader
    unused: set[str]
    epoch: int = 0
    skipped: int = 0  # The steps of this epoch that were taken before the checkpoint.
    saved: Mapping[str, Any] = field(default_factory=dict)  # The loader's state in that checkpoint.

    def __len__(self) -> int:
        return len(self.loader) - self.skipped

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if self.skipped:
            self.loader.load_state_dict(self.saved)
        else:
            self.loader.set_epoch(self.epoch + 1)  # Or the next line would keep a position within the epoch.
            self.loader.set_epoch(self.epoch)
        for batch in PreparedLoader(self.accelerator, self.loader):
            renames = {} if "labels" in batch else _LABEL_COLUMNS
            yield {
                renames.get(name, name): column for name, column in batch.items() if name not in self.unused
            }


class LoaderPosition(transformers.TrainerCallback):
    """Keeps the training loader's state in trainer_state.json. Its keys there are a stored format."""

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if isinstance(inputs := others["train_dataloader"], _Inputs):
            saved = {"loader": inputs.loader.state_dict(), **_step_sizes(inputs.loader, args)}
            state.stateful_callbacks["LoaderPosition"] = saved

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        inputs = others["train_dataloader"]
        if not isinstance(inputs, _Inputs) or not state.global_step or args.ignore_data_skip:
            return
        way_out = "To start an epoch afresh, which may repeat samples, pass ignore_data_skip=True"
        if (saved := state.stateful_callbacks.get("LoaderPosition")) is None:
            raise MismatchError(f"the checkpoint was not trained with a ty.Loader. {way_out}")
        try:
            inputs.loader.load_state_dict(saved["loader"])
        except MismatchError as error:
            raise MismatchError(f"{error}. {way_out}") from None
        for name, size in _step_sizes(inputs.loader, args).items():
            if saved[name] != size:
                raise MismatchError(
                    f"the checkpoint has {name}={saved[name]} and this run {size}, but the Trainer finds its "
                    "place by counting steps; keep batch_size * ranks * gradient_accumulation_steps, "
                    f"drop_last, and a mixture's size. {way_out}"
                )
        inputs.saved = saved["loader"]


def _step_sizes(loader: Loader, args: transformers.TrainingArguments) -> dict[str, int]:
    """By these the Trainer turns its count of optimizer steps into a place in an epoch."""
    return {
        "samples_per_step": loader.batch_size * loader.world_size * args.gradient_accumulation_steps,
        "steps_per_epoch": -(-len(loader) // args.gradient_accumulation_steps),
    }


class Trainer(transformers.Trainer):
    """Hugging Face's Trainer, which also takes a `ty.Loader` wherever it takes a dataset.

    The batches are those of a plain loop over the loader, also after `resume_from_checkpoint`, and evaluation
    counts each sample once. The loader decides the batch size, order and collation, so the `per_device_*`
    batch sizes, the `dataloader_*` arguments and `data_collator` do not apply to it. Make it after the
    TrainingArguments, which start the process group. Checkpoints hold its state, and a resume with other
    records, another seed or another number of samples in an optimizer step raises MismatchError.

        args = TrainingArguments("out", num_train_epochs=3)
        loader = ty.Loader(ty.sequences(documents, 1024), 8, order="random")
        Trainer(model, args, train_dataset=loader).train()
    """

    def get_train_dataloader(self) -> Any:
        if isinstance(self.train_dataset, Loader):
            self.pop_callback(LoaderPosition)
            self.add_callback(LoaderPosition)
            return self._inputs_of(self.train_dataset)
        return super().get_train_dataloader()

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(eval_dataset, str) and self.eval_dataset is not None:
            chosen = self.eval_dataset[eval_dataset]
        return (
            self._inputs_of(chosen)
            if isinstance(chosen, Loader)
            else super().get_eval_dataloader(eval_dataset)
        )

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Loader):
            return self._inputs_of(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, _Inputs):
            return replace(dataloader, skipped=num_batches)
        return super().get_resumed_dataloader(dataloader, num_batches)

    def num_examples(self, dataloader: Any) -> int:
        if not isinstance(dataloader, _Inputs):
            return super().num_examples(dataloader)
        loader = dataloader.loader
        return min(loader.num_samples, len(loader) * loader.batch_size * loader.world_size)

    def get_total_train_batch_size(self, args: transformers.TrainingArguments) -> int:
        if not isinstance(loader := self.train_dataset, Loader):
            return super().get_total_train_batch_size(args)
        return _step_sizes(loader, args)["samples_per_step"]

    def evaluation_loop(self, dataloader: Any, *args: Any, **options: Any) -> Any:
        if not isinstance(dataloader, _Inputs):
            return super().evaluation_loop(dataloader, *args, **options)
        self.gather_function = partial(  # Seq2SeqTrainer has just chosen one that keeps the padding.
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )
        given = self.args.per_device_eval_batch_size  # The loop weighs each batch's loss by this.
        self.args.per_device_eval_batch_size = dataloader.loader.batch_size
        try:
            return super().evaluation_loop(dataloader, *args, **options)
        finally:
            self.args.per_device_eval_batch_size = given

    def prediction_step(
        self, model: torch.nn.Module, inputs: dict[str, Any], *args: Any, **options: Any
    ) -> Any:
        columns = dict(inputs)  # The step may take the labels out.
        loss, *outputs = super().prediction_step(model, inputs, *args, **options)
        source, state = self.callback_handler.eval_dataloader, self.accelerator.gradient_state
        is_short = isinstance(source, _Inputs) and state.end_of_dataloader and state.remainder > 0
        if loss is not None and is_short and source.loader.world_size > 1:
            loss = self._loss_without_padding(model, columns, source.loader, state.remainder)
        return loss, *outputs

    def _loss_without_padding(
        self, model: torch.nn.Module, inputs: dict[str, Any], loader: Loader, samples: int
    ) -> torch.Tensor:
        """The mean loss of the `samples` that the ranks share in a short last step."""
        rows = -(-samples // loader.world_size)
        real = min(max(samples - loader.rank * rows, 0), rows)
        if find_batch_size(inputs) == rows:  # Not so where a batch is flattened into one row.
            inputs = {name: _first_rows(column, max(real, 1)) for name, column in inputs.items()}
        with torch.no_grad(), self.compute_loss_context_manager():  # On all ranks, as a sharded model needs.
            loss = self.compute_loss(model, self._prepare_inputs(inputs)).mean()
        share = loss * (real / samples) if real else torch.zeros_like(loss)
        return self.accelerator.reduce(share, "mean") * loader.world_size

    def _inputs_of(self, loader: Loader) -> _Inputs:
        collator = self.data_collator
        if collator is not transformers.default_data_collator and not isinstance(
            collator, transformers.DataCollatorWithPadding
        ):
            warnings.warn(
                "data_collator is not called for a ty.Loader, whose batches are collated already; use the "
                "loader's transforms, map or batch_transforms",
                stacklevel=2,
            )
        if not self.args.remove_unused_columns:
            return _Inputs(self.accelerator, loader, set())
        # Columns that transforms add stay, as those of a collator do.
        self._set_signature_columns_if_needed()
        stored = {*loader.table.schema, "ids", "valid", "source"}
        return _Inputs(self.accelerator, loader, stored - set(self._signature_columns))


def _first_rows(column: Any, count: int) -> Any:
    has_rows = isinstance(column, list) or (isinstance(column, torch.Tensor) and column.ndim > 0)
    return column[:count] if has_rows else column
