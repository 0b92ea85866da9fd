"""The hooks of the callback, for either of Lightning's two packages."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tensoryard.errors import MismatchError


class Hooks:
    """Gives loaders their data-parallel ranks, and keeps their positions through any checkpoint.

    Lightning stores a loader's state, but loads it only in mid-epoch, and only if it has no iterator yet.
    """

    def __init__(self) -> None:
        # The latest state of each stateful training loader, by its place among them. It outlives the loader,
        # so it also reaches one that replaces it.
        self.states: dict[int, Mapping[str, Any]] = {}
        self._resumes = False

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        # Only the strategy sees a loader before Lightning asks for its length and its iterator.
        strategy = trainer.strategy
        if getattr(strategy.process_dataloader, "func", None) is not _process:
            strategy.process_dataloader = partial(_process, strategy.process_dataloader, self, trainer)

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        loop = checkpoint.get("loops", {}).get("fit_loop", {})
        states = loop.get("state_dict", {}).get("combined_loader", [])
        self.states = {place: state for place, state in enumerate(states) if _is_ours(state)}
        self._resumes = bool(self.states)
        if self.states:
            _settle_epoch(loop["epoch_progress"], loop["epoch_loop.batch_progress"])

    def on_train_start(self, trainer: Any, module: Any) -> None:
        resumes, self._resumes = self._resumes, False
        if not resumes:
            return
        if trainer.num_training_batches == float("inf"):
            raise MismatchError(
                "beside an iterable without a length, Lightning takes a batch ahead, which a resume would "
                "lose; give that iterable a __len__"
            )
        from tensoryard.compat.lightning._loader import resume_epoch

        resume_epoch(trainer, self.states)


def _process(process: Callable[[Any], Any], hooks: Hooks, trainer: Any, loader: Any) -> Any:
    loaders = sys.modules.get("tensoryard.loader")
    if loaders is not None and isinstance(loader, loaders.Loader):
        from tensoryard.compat.lightning._loader import LightningLoader

        loader = LightningLoader(trainer, loader, hooks)
    return process(loader)


def _is_ours(state: Any) -> bool:
    """Whether it is of a ty.Loader, or of our DataLoader."""
    keys = state.keys() if isinstance(state, Mapping) else set()
    return {"version", "epoch", "segments"} <= keys or keys == {"version", "epoch", "samples"}


def _settle_epoch(epochs: dict[str, Any], batches: dict[str, Any]) -> None:
    """Mend the counts of a checkpoint from `on_train_epoch_end` or later, whose epoch is closed.

    If `max_steps` or `max_time` had ended that early, Lightning would pass over its other batches. If it was
    whole, Lightning 2.6 would under `max_steps` end the next one after one batch.
    """
    if epochs["current"]["processed"] != epochs["current"]["started"] or not batches["current"]["ready"]:
        return
    is_whole = batches["is_last_batch"]
    for counts in epochs["current"], epochs["total"]:
        counts["processed"] = counts["completed"] = counts["started"] if is_whole else counts["started"] - 1
    if is_whole:
        batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
