"""What Lightning iterates over in place of a loader."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from tensoryard.compat._wrapping import WrappedLoader, begin_epoch, evaluation, samples_per_step, steps_left
from tensoryard.compat.lightning._hooks import Hooks
from tensoryard.errors import MismatchError
from tensoryard.loader import Batch, Loader, assign_ranks, is_mixture, samples_taken


class LightningLoader(WrappedLoader):
    """It finds its position at an epoch's first batch, since Lightning may make the iterator far earlier."""

    sampler = batch_sampler = None  # Or Lightning would set the epoch too.
    _trainer: Any
    _hooks: Hooks
    _step: tuple[int, Mapping[str, Any]] | None  # The newest step's number, and the state before it.

    def __init__(self, trainer: Any, loader: Loader, hooks: Hooks) -> None:
        self._trainer, self._loader, self._hooks, self._step = trainer, loader, hooks, None
        if ranks := trainer.distributed_sampler_kwargs:
            assign_ranks(loader, ranks["rank"], ranks["num_replicas"])
        strategy, is_uneven = trainer.strategy, not (loader.pad and loader.has_one_batch_size)
        if loader.world_size > 1 and is_uneven and not isinstance(strategy.reduce, _ExactReduce):
            strategy.reduce = _ExactReduce(strategy.reduce)

    def __iter__(self) -> Iterator[Batch]:
        loader, place = self._loader, self._place()
        epoch = self._trainer.fit_loop.epoch_progress.current.processed
        if place is None:
            with evaluation(loader, epoch):
                yield from loader
            return
        self._find_position(epoch, self._hooks.states.get(place))
        self._hooks.states[place] = loader.state_dict()
        for batch in loader:
            if not self._is_within_step():
                self._step = self._batches().total.processed, self._hooks.states[place]
            self._hooks.states[place] = loader.state_dict()
            yield batch

    def state_dict(self) -> Mapping[str, Any]:
        """A step that has not ended, as in a checkpoint on an exception, is taken again after a resume."""
        if self._step is not None and self._is_within_step():
            return self._step[1]
        place = self._place()
        return self._hooks.states[place] if place in self._hooks.states else self._loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if (place := self._place()) is None:
            self._loader.load_state_dict(state)
        else:
            self._hooks.states[place] = state

    def _find_position(self, epoch: int, state: Mapping[str, Any] | None) -> None:
        loader = self._loader
        if self._batches().current.ready:  # A resume, or a shorter loader that goes round again.
            if state is None:
                raise MismatchError(
                    "the checkpoint is from the middle of an epoch that was not trained with a ty.Loader, so "
                    "samples would be lost and repeated; resume from an epoch's end"
                )
            loader.load_state_dict(state)
        elif not is_mixture(loader.state_dict()):
            loader.set_epoch(epoch)
        elif state is not None and is_mixture(state):
            loader.load_state_dict(state)
            begin_epoch(loader, epoch)

    def _place(self) -> int | None:
        """Among the stateful training loaders. None for an evaluation's."""
        stateful = [each for each in _training_loaders(self._trainer) if _is_stateful(each)]
        return next((place for place, each in enumerate(stateful) if each is self), None)

    def _batches(self) -> Any:
        return self._trainer.fit_loop.epoch_loop.batch_progress

    def _is_within_step(self) -> bool:
        return self._step is not None and self._step[0] == self._batches().total.processed


class _ExactReduce:
    """`self.log` divides by the ranks' mean number of samples, which Lightning would round down.

    It is no `partial`, since Lightning would merge that into one of its own, and then deep-copy the strategy.
    """

    def __init__(self, reduce: Callable[..., Any]) -> None:
        self._reduce = reduce

    def __call__(self, value: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if reduce_op in ("mean", "avg") and isinstance(value, torch.Tensor) and value.dtype == torch.int64:
            value = value.float()
        return self._reduce(value, group, reduce_op)


def resume_epoch(trainer: Any, states: Mapping[int, Mapping[str, Any]]) -> None:
    """Before the first batch after a checkpoint from the middle of an epoch."""
    batches, loaders = trainer.fit_loop.epoch_loop.batch_progress, _training_loaders(trainer)
    if batches.is_last_batch or not batches.current.ready:
        return
    for place, loader in enumerate(filter(_is_stateful, loaders)):
        if place not in states:
            continue
        if isinstance(loader, LightningLoader):
            loader._loader.load_state_dict(states[place])
            _recount(batches.current, loader._loader, states[place], is_alone=len(loaders) == 1)
        else:  # Our DataLoader, whose iterator has not begun yet.
            loader.load_state_dict(states[place])


def _recount(counts: Any, loader: Loader, state: Mapping[str, Any], is_alone: bool) -> None:
    """Lightning ends a resumed epoch by its count of batches, which another global batch size makes wrong."""
    shift = len(loader) - steps_left(loader) - counts.processed
    if not samples_taken(state) or not shift:
        return
    if not is_alone:
        if loader.has_one_batch_size and state["segments"][-1][0] == samples_per_step(loader):
            return  # A shorter loader that has gone round again.
        raise MismatchError(
            "the checkpoint has other global batches than this run, but Lightning counts the batches of "
            "several loaders as one; keep batch_size * ranks, or resume between epochs"
        )
    for name in "ready", "started", "processed", "completed":
        setattr(counts, name, getattr(counts, name) + shift)


def _training_loaders(trainer: Any) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def _is_stateful(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
