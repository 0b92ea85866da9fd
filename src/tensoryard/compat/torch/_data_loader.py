"""The DataLoader: its position, and the choice of who makes an epoch's batches."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping, Sized
from typing import Any, TypeVar

import torch.utils.data

from tensoryard.compat.torch._epochs import Epoch, Step, epoch_of, set_epoch_of, stands_later
from tensoryard.compat.torch._folders import NotNative, native_batches
from tensoryard.compat.torch._workers import Workers, arguments_of
from tensoryard.errors import MismatchError
from tensoryard.loader import load_adapters
from tensoryard.runtime import warn_caller

_VERSION = 1
_Sample = TypeVar("_Sample", covariant=True)


class DataLoader(torch.utils.data.DataLoader[_Sample]):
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
            raise ValueError(
                "with batch_size=None samples cannot be seeded one by one; use torch's DataLoader"
            )
        if not getattr(self, "in_order", True):
            raise ValueError("with in_order=False no resume could be exact; leave it out")
        self._epoch: Epoch | None = None  # The one that last handed out a batch.
        self._loaded: Mapping[str, Any] | None = None  # It stays until more than one peek has used it.
        self._has_peeked = False
        self._loops: list[Epoch] = []  # Those under way that are more than a peek, the outermost first.
        self._workers: Workers | None = None
        self._has_said_why = False
        load_adapters()

    def __iter__(self) -> Any:
        return _Iterator(self._batches(), self)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_workers": None, "_epoch": None, "_loops": [], "_loaded": self._position()}

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches handed out so far.

        With a `DistributedSampler` it is equal on all ranks, and loads on any number of them.
        """
        return {"version": _VERSION, "samples": self._samples(), "epoch": self._position()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iterator go on from `state`, or start the next epoch if that one had ended."""
        if not isinstance(state, Mapping) or state.get("version") != _VERSION or "samples" not in state:
            raise MismatchError("this is not the state of a tensoryard.compat.torch.DataLoader")
        if state["samples"] != (samples := self._samples()):
            raise MismatchError(
                f"the state is of a dataset of {state['samples']} samples, and this has {samples}"
            )
        self._epoch, self._loaded, self._has_peeked, self._loops = None, state["epoch"], False, []
        if self._loaded is not None:
            set_epoch_of(self, self._loaded)

    def _samples(self) -> int | None:
        return len(self.dataset) if isinstance(self.dataset, Sized) else None

    def _position(self) -> Mapping[str, Any] | None:
        epoch = self._loops[0] if self._loops else self._epoch
        return self._loaded if epoch is None else epoch.state()

    def _batches(self) -> Iterator[Any]:
        if self._loaded is not None and stands_later(self, self._loaded):
            self._loaded = None
        epoch = epoch_of(self, self._loaded, self._epoch)
        under_way: deque[Step] = deque()

        def steps() -> Iterator[Step]:
            for step in epoch.steps:
                under_way.append(step)
                yield step

        try:
            for count, batch in enumerate(self._made(epoch.seed, steps())):
                epoch.handed_out, self._epoch = under_way.popleft(), epoch
                if count == 1:
                    self._loops.append(epoch)
                if count or self._has_peeked:
                    self._loaded = None
                self._has_peeked = True
                yield batch
            epoch.end()
            self._epoch, self._loaded = epoch, None
        finally:
            if epoch in self._loops:
                self._loops.remove(epoch)
                self._epoch = epoch

    def _made(self, seed: int, steps: Iterator[Step]) -> Iterator[Any]:
        try:
            return native_batches(self, seed, steps)
        except NotNative as reason:
            if not self._has_said_why:
                warn_caller(f"this DataLoader runs at torch's speed, and not natively, since {reason}")
            self._has_said_why = True
        if self._workers is None or self._workers.in_use:
            self._workers = Workers(self)
        return self._workers.batches(self, seed, steps)


class _Iterator:
    """Has a length, like torch's. It does nothing before the first batch is asked for."""

    def __init__(self, batches: Iterator[Any], loader: DataLoader[Any]) -> None:
        self._batches, self._loader = batches, loader

    def __iter__(self) -> _Iterator:
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._loader)


def like(loader: torch.utils.data.DataLoader[Any]) -> DataLoader[Any]:
    """Ours, with the arguments of one of torch's. Accelerate builds those from whatever it is given."""
    return DataLoader(**arguments_of(loader), batch_sampler=loader.batch_sampler, generator=loader.generator)
