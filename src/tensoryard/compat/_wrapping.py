"""What the adapters of training frameworks share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from tensoryard.loader import Loader, is_mixture, samples_taken


class WrappedLoader:
    """Stands for a loader, and has its public attributes and methods."""

    _loader: Loader

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            object.__setattr__(self, name, value)
        else:
            setattr(self._loader, name, value)


def samples_per_step(loader: Loader) -> int:
    """Over all ranks. Where batches differ in size, it is the mean."""
    if loader.has_one_batch_size:
        return (loader.batch_size or 0) * loader.world_size
    return round(loader.num_samples / max(len(loader), 1))


def steps_left(loader: Loader) -> int:
    """Of the epoch that the next iterator serves."""
    with closing(iter(loader)) as batches:
        return batches.steps_left


def begin_epoch(loader: Loader, epoch: int) -> None:
    """Make the next iterator serve a whole epoch: that one of a table, or a mixture's next."""
    state = loader.state_dict()
    if is_mixture(state):
        loader.set_epoch(state["epoch"] + bool(samples_taken(state)))
    else:
        loader.set_epoch(epoch + 1)  # Or the next line would keep a position within the epoch.
        loader.set_epoch(epoch)


@contextmanager
def evaluation(loader: Loader, epoch: int) -> Iterator[None]:
    """A mixture is rewound afterwards, so that all evaluations have the same samples and can be compared."""
    state = loader.state_dict()
    if not is_mixture(state):
        begin_epoch(loader, epoch)
    try:
        yield
    finally:
        if is_mixture(state):
            loader.load_state_dict(state)
