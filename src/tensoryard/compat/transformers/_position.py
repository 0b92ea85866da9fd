"""A loader's position in the Trainer's checkpoints."""

from __future__ import annotations

from typing import Any

import transformers

from tensoryard.compat._wrapping import samples_per_step, steps_left
from tensoryard.compat.transformers._inputs import Inputs
from tensoryard.errors import MismatchError
from tensoryard.loader import Loader

_WAY_OUT = "To start an epoch afresh, which may repeat samples, pass ignore_data_skip=True"


class LoaderPosition(transformers.TrainerCallback):
    """Keeps the training loader's state in trainer_state.json. Its keys there are a stored format.

    It must be the first callback, since that of `enable_jit_checkpoint` saves from its own `on_step_end`.
    """

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if isinstance(inputs := others["train_dataloader"], Inputs):
            saved = {"loader": inputs.loader.state_dict(), **step_sizes(inputs.loader, args)}
            state.stateful_callbacks["LoaderPosition"] = saved

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        inputs = others["train_dataloader"]
        if not isinstance(inputs, Inputs) or not state.global_step or args.ignore_data_skip:
            return
        if (saved := state.stateful_callbacks.get("LoaderPosition")) is None:
            raise MismatchError(f"the checkpoint was not trained with a ty.Loader. {_WAY_OUT}")
        try:
            inputs.loader.load_state_dict(saved["loader"])
        except MismatchError as error:
            raise MismatchError(f"{error}. {_WAY_OUT}") from None
        sizes = step_sizes(inputs.loader, args)
        for name, size in sizes.items():
            if saved[name] != size:
                raise MismatchError(
                    f"the checkpoint has {name}={saved[name]} and this run {size}, but the Trainer finds its "
                    "place by counting steps; keep batch_size * ranks * gradient_accumulation_steps, "
                    f"drop_last, and a mixture's size. {_WAY_OUT}"
                )
        counted = state.global_step % sizes["steps_per_epoch"] * args.gradient_accumulation_steps
        if (taken := len(inputs.loader) - steps_left(inputs.loader)) != counted:
            raise MismatchError(
                f"the checkpoint's loader had given {taken} batches of its epoch, and the Trainer's count of "
                f"steps makes that {counted}, as after an epoch that was cut short. {_WAY_OUT}"
            )
        inputs.saved = saved["loader"]


def step_sizes(loader: Loader, args: transformers.TrainingArguments) -> dict[str, int]:
    """By these the Trainer turns its count of optimizer steps into a place in an epoch."""
    return {
        "samples_per_step": samples_per_step(loader) * args.gradient_accumulation_steps,
        "steps_per_epoch": -(-len(loader) // args.gradient_accumulation_steps),
    }
