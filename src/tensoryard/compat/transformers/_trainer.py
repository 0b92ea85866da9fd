"""A ty.Loader under Hugging Face's Trainer."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers

from tensoryard.compat._wrapping import samples_per_step
from tensoryard.compat.accelerate import PreparedLoader
from tensoryard.compat.transformers._documents import check_documents_stay_apart
from tensoryard.compat.transformers._inputs import IGNORED, Inputs, is_packed, samples_of, without_padding
from tensoryard.compat.transformers._position import LoaderPosition, step_sizes
from tensoryard.compat.transformers._trl import TakesLoadersForTrl
from tensoryard.loader import Loader

_LABEL_COLUMNS = {"label": "labels", "label_ids": "labels"}  # As the default collator renames them.
_KEEP_DOCUMENTS_APART = {"position_ids", "use_cache"}


class Trainer(TakesLoadersForTrl, transformers.Trainer):
    """Hugging Face's Trainer, which also takes a `ty.Loader` wherever it takes a dataset.

    The batches are those of a plain loop over the loader, also after `resume_from_checkpoint`, and evaluation
    counts each sample once. The loader decides the batch size and order, so the `per_device_*` batch sizes
    and the `dataloader_*` arguments do not apply to it. Make it after the TrainingArguments, which start the
    process group. Checkpoints hold its state, and a resume with other records, another seed or another number
    of samples in an optimizer step raises MismatchError.

        args = TrainingArguments("out", num_train_epochs=3)
        loader = ty.Loader(ty.sequences(documents, 1024), 8, order="random")
        Trainer(model, args, train_dataset=loader).train()

    It combines with Seq2SeqTrainer, SFTTrainer and DPOTrainer: `class Mine(Trainer, SFTTrainer): ...`
    """

    gather_function: Callable[..., Any]
    prediction_step: Callable[..., Any]

    def __init__(self, *args: Any, **options: Any) -> None:
        given = [*args, *options.values()]
        if not hasattr(transformers.Trainer, "get_resumed_dataloader") and any(
            isinstance(each, Loader) for each in given
        ):
            raise ImportError(
                f"transformers {transformers.__version__} cannot resume a ty.Loader; "
                "pip install 'transformers>=5.25.1'"
            )
        super().__init__(*args, **options)
        is_given = any(each is self.data_collator for each in given)
        self._default_collator = None if is_given else self.data_collator
        self._keeps_documents_apart: set[bool] = set()  # Tried with rows that are flattened, or are not.

    def get_train_dataloader(self) -> Any:
        if isinstance(self.train_dataset, Loader):
            self.pop_callback(LoaderPosition)
            self.callback_handler.callbacks.insert(0, LoaderPosition())
            return self._inputs_of(self.train_dataset, trains=True)
        return super().get_train_dataloader()

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(eval_dataset, str) and self.eval_dataset is not None:
            chosen = self.eval_dataset[eval_dataset]
        if isinstance(chosen, Loader):
            return self._inputs_of(chosen, trains=False)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Loader):
            return self._inputs_of(test_dataset, trains=False)
        return super().get_test_dataloader(test_dataset)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, Inputs):
            return replace(dataloader, skipped=num_batches)
        return super().get_resumed_dataloader(dataloader, num_batches)

    def num_examples(self, dataloader: Any) -> int:
        if not isinstance(dataloader, Inputs):
            return super().num_examples(dataloader)
        loader = dataloader.loader
        if not loader.has_one_batch_size:
            return loader.num_samples
        return min(loader.num_samples, len(loader) * samples_per_step(loader))

    def get_total_train_batch_size(self, args: transformers.TrainingArguments) -> int:
        if not isinstance(loader := self.train_dataset, Loader):
            return super().get_total_train_batch_size(args)
        return step_sizes(loader, args)["samples_per_step"]

    def evaluation_loop(self, dataloader: Any, *args: Any, **options: Any) -> Any:
        if not isinstance(dataloader, Inputs):
            return super().evaluation_loop(dataloader, *args, **options)
        self.gather_function = partial(  # Seq2SeqTrainer has just chosen one that keeps the padding.
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )
        # The loop repeats each batch's loss a fixed number of times, and uneven batches need their own. An
        # attribute wraps the step of a subclass too.
        given, self.args.per_device_eval_batch_size = self.args.per_device_eval_batch_size, 1
        own_step = vars(self).get("prediction_step")
        self.prediction_step = partial(self._step_with_losses, self.prediction_step, dataloader)
        try:
            return super().evaluation_loop(dataloader, *args, **options)
        finally:
            self.args.per_device_eval_batch_size = given
            del self.prediction_step
            if own_step is not None:
                self.prediction_step = own_step

    def _step_with_losses(
        self,
        step: Callable[..., Any],
        source: Inputs,
        model: torch.nn.Module,
        inputs: dict[str, Any],
        *args: Any,
        **options: Any,
    ) -> Any:
        """The result of `step`, with a loss for each row of the batch."""
        batch = source.latest
        self._counts_tokens = False
        loss, *outputs = step(model, inputs, *args, **options)
        # Then each rank has its share of the mean over all ranks' tokens, times the number of ranks.
        is_shared = self._counts_tokens and self.args.average_tokens_across_devices
        if loss is None:
            return loss, *outputs
        state = self.accelerator.gradient_state
        if state.end_of_dataloader and state.remainder > 0:  # On all ranks, as a sharded model needs.
            real = source.arguments_of(without_padding(batch))
            if is_shared and not batch.valid.any():
                real["labels"] = torch.full_like(real["labels"], IGNORED)
            loss, *_ = step(model, real, prediction_loss_only=True)
        if is_shared:
            loss = self.accelerator.reduce(loss, "mean")
        return loss.mean().expand(len(batch.valid)), *outputs

    def _get_num_items_in_batch(self, *args: Any, **options: Any) -> Any:
        count = super()._get_num_items_in_batch(*args, **options)
        self._counts_tokens = count is not None
        return count

    def _inputs_of(self, loader: Loader, trains: bool) -> Inputs:
        unused = set()
        if self.args.remove_unused_columns:  # Columns that transforms add stay, as those of a collator do.
            self._set_signature_columns_if_needed()
            unused = {*loader.table.schema, "ids", "valid", "source"} - set(self._signature_columns)
        taken = self._taken_by_model(_KEEP_DOCUMENTS_APART)
        unused = unused - taken | {"use_cache"} - taken
        batches = PreparedLoader(self.accelerator, loader)
        return Inputs(loader, batches, partial(self._arguments_of, unused), trains)

    def _taken_by_model(self, names: set[str]) -> set[str]:
        model = self.accelerator.unwrap_model(self.model)
        parameters = inspect.signature(model.forward).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        return names if takes_any else names & parameters.keys()

    def _arguments_of(self, unused: set[str], batch: Mapping[str, Any]) -> dict[str, Any]:
        def used(columns: Mapping[str, Any]) -> dict[str, Any]:
            return {name: column for name, column in columns.items() if name not in unused}

        self._check_for_trl(batch)
        if self._needs_collator(batch):
            return dict(self.data_collator(samples_of(used(batch))))
        if is_packed(batch) and (flattened := "cu_seq_lens_q" in batch) not in self._keeps_documents_apart:
            check_documents_stay_apart(self, used, flattened)
            self._keeps_documents_apart.add(flattened)
        renames = {} if "labels" in batch else _LABEL_COLUMNS
        return {renames.get(name, name): column for name, column in used(batch).items()}

    def _needs_collator(self, batch: Mapping[str, Any]) -> bool:
        """The user's own collator always runs, and a trainer's default one if the loader left it work."""
        if self.data_collator is transformers.default_data_collator:
            return False
        if self.data_collator is not self._default_collator:
            if is_packed(batch):
                raise ValueError(
                    "the batches of ty.sequences are ready for the model, and a data_collator would replace "
                    "their labels or let their documents see each other; leave data_collator out"
                )
            return True
        if isinstance(batch.get("input_ids"), list):
            return True
        return bool(self._trl) and "attention_mask" not in batch and "position_ids" not in batch
