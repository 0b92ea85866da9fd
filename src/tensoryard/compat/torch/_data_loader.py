"""The DataLoader: its position, and the choice of who makes an epoch's batches."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch.utils.data

from tensoryard.compat.torch._epochs import Epoch, Step, epoch_of, set_epoch_of, stands_later
from tensoryard.compat.torch._folders import NotNative, native_batches
from tensoryard.compat.torch._workers import Workers, arguments_of
from tensoryard.errors import MismatchError
from tensoryard.loader import load_adapters
from tensoryard.runtime import warn_caller

_VERSION = 1


class DataLoader(torch.utils.data.DataLoader[Any]):
    """Takes the arguments of torch's DataLoader and any map-style dataset, and gives the same kind of batch.

    An `ImageFolder` of torchvision or timm, whose pipeline converts, is decoded and augmented natively. Any
    other dataset runs as under torch, with the random generators seeded for each sample. It shards only when
    given a `DistributedSampler`.

        loader = DataLoader(ImageFolder("train", pipeline), 256, shuffle=True, num_workers=8)
        loader.load_state_dict(saved)    # The next epoch goes on where `state_dict` was called.
        for images, labels in loader:
            ...
    """

    def __init__(self, dataset: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(dataset, *arguments, **options)
        if isinstance(dataset, torch.utils.data.IterableDataset):
            raise TypeError(
                "an IterableDataset has no position to resume from; use torch's DataLoader for it"
            )
        if self.batch_sampler is None:
            raise ValueError("batch_size=None is not supported; pass a sampler of lists as batch_sampler=")
        if not getattr(self, "in_order", True):
            raise ValueError("with in_order=False no resume could be exact; leave it out")
        self._epoch: Epoch | None = None  # The one that last handed out a batch.
        self._loaded: Mapping[str, Any] | None = None  # It stays until more than a peek has used it.
        self._workers: Workers | None = None
        self._has_said_why = False
        load_adapters()

    def __iter__(self) -> Any:
        return _Iterator(self._batches(), self)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_workers": None, "_epoch": None, "_loaded": self.state_dict()["epoch"]}

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches handed out so far.

        With a `DistributedSampler` it is equal on all ranks, and loads on any number of them.
        """
        epoch = self._loaded if self._epoch is None else self._epoch.state()
        return {"version": _VERSION, "samples": len(self.dataset), "epoch": epoch}  # type: ignore[arg-type]

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iterator go on from `state`, or start the next epoch if that one had ended."""
        if not isinstance(state, Mapping) or state.get("version") != _VERSION or "samples" not in state:
            raise MismatchError("this is not the state of a tensoryard.compat.torch.DataLoader")
        if state["samples"] != len(self.dataset):  # type: ignore[arg-type]
            raise MismatchError(
                f"the state is of a dataset of {state['samples']} samples, and this has {len(self.dataset)}"  # type: ignore[arg-type]
            )
        self._epoch, self._loaded = None, state["epoch"]
        if self._loaded is not None:
            set_epoch_of(self, self._loaded)

    def _batches(self) -> Iterator[Any]:
        if self._loaded is not None and stands_later(self, self._loaded):
            self._loaded = None
        epoch = epoch_of(self, self._loaded, self._epoch)
        under_way: deque[Step] = deque()

        def steps() -> Iterator[Step]:
            for step in epoch.steps:
                under_way.append(step)
                yield step

        for count, batch in enumerate(self._made(epoch.seed, steps())):
            epoch.handed_out, self._epoch = under_way.popleft(), epoch
            self._loaded = None if count else self._loaded
            yield batch
        epoch.end()
        self._epoch, self._loaded = epoch, None

    def _made(self, seed: int, steps: Iterator[Step]) -> Iterator[Any]:
        try:
            return native_batches(self, seed, steps)
        except NotNative as reason:
            if not self._has_said_why:
                warn_caller(f"this DataLoader runs at torch's speed, and not natively, since {reason}")
            self._has_said_why = True
        if self._workers is None or self._workers.in_use:
            self._workers = Workers(self)
        return self._workers.batches(seed, steps)


class _Iterator:
    """Has a length, like torch's. It does nothing before the first batch is asked for."""

    def __init__(self, batches: Iterator[Any], loader: DataLoader) -> None:
        self._batches, self._loader = batches, loader

    def __iter__(self) -> _Iterator:
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._loader)


def like(loader: torch.utils.data.DataLoader[Any]) -> DataLoader:
    """Ours, with the arguments of one of torch's. Accelerate builds those from whatever it is given."""
    return DataLoader(**arguments_of(loader), batch_sampler=loader.batch_sampler, generator=loader.generator)
