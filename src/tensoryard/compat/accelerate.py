"""A ty.Loader under Hugging Face's Accelerate. See docs/guides/frameworks.md."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from accelerate import Accelerator
from accelerate.data_loader import DataLoaderStateMixin

from tensoryard.errors import MismatchError
from tensoryard.loader import Batch, Loader

__all__ = ["PreparedLoader", "prepare"]


def prepare(accelerator: Accelerator, loader: Loader) -> PreparedLoader:
    """Use this for a `ty.Loader` in place of `accelerator.prepare`, and iterate over the result.

    The batches are the loader's own, on the accelerator's device. Accelerate learns which is an epoch's last,
    so `gather_for_metrics` drops the padding and `accumulate` ends its last round there. `save_state` and
    `load_state` keep the loader's position, also if it is rebuilt and prepared again for each epoch.

        loader = prepare(accelerator, ty.Loader("train", 64, order="random"))
        accelerator.load_state("checkpoint")
        for epoch in range(loader.epoch, 90):
            for batch in loader:
                ...
    """
    if not isinstance(loader, Loader):
        raise TypeError(
            f"expected a ty.Loader, got a {type(loader).__name__}; pass that to accelerator.prepare"
        )
    if accelerator.split_batches and accelerator.num_processes > 1:
        raise ValueError(
            f"split_batches=True would share a batch among {accelerator.num_processes} processes, but each "
            f"gets the loader's batch_size={loader.batch_size}; divide that yourself, and turn it off"
        )
    if accelerator not in _positions:
        _positions[accelerator] = _Positions()
        accelerator.register_for_checkpointing(_positions[accelerator])
    _positions[accelerator].add(loader)
    return PreparedLoader(accelerator, loader)


class PreparedLoader:
    """What `prepare` returns. It has the attributes and methods of its loader."""

    _accelerator: Accelerator
    _loader: Loader

    def __init__(self, accelerator: Accelerator, loader: Loader) -> None:
        vars(self).update(_accelerator=accelerator, _loader=loader)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Batch]:
        accelerator, loader = self._accelerator, self._loader
        if accelerator in _positions:
            _positions[accelerator].hand_over(loader)
        moves = accelerator.device_placement and loader.device is None and accelerator.device.type != "cpu"
        batches, epoch = iter(loader), _ActiveEpoch(accelerator)
        epoch.begin()
        epoch.remainder = batches.samples_left % (loader.batch_size * loader.world_size)
        try:
            for batch in batches:
                epoch.end_of_dataloader = batches.steps_left == 0
                yield batch.to(accelerator.device, accelerator.non_blocking) if moves else batch
        finally:
            epoch.end()

    def __getattr__(self, name: str) -> Any:
        if name == "dataset":  # The first thing that `skip_first_batches` asks for.
            raise AttributeError(
                "a ty.Loader has a table, not a dataset. It needs no skip_first_batches: load_state restores "
                "its position, and loader.skip(steps) moves that on"
            )
        return getattr(object.__getattribute__(self, "_loader"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._loader, name, value)


class _ActiveEpoch(DataLoaderStateMixin):
    """Stands for the loader while it runs. `remainder` counts the real samples of a short last step."""

    def __init__(self, accelerator: Accelerator) -> None:
        self.gradient_state = accelerator.gradient_state


class _Positions:
    """One entry in Accelerate's checkpoints for all loaders, since it counts whatever was once registered."""

    def __init__(self) -> None:
        self._loaders: list[weakref.ref[Loader]] = []
        self._unused: dict[int, tuple[weakref.ref[Loader], Mapping[str, Any]]] = {}  # Loaded, by place.

    def add(self, loader: Loader) -> None:
        if loader not in (loaders := self._in_use()):
            self._loaders = [weakref.ref(each) for each in (*loaders, loader)]

    def state_dict(self) -> dict[str, Any]:
        return {"loaders": [loader.state_dict() for loader in self._in_use()]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        loaders, states = self._in_use(), state["loaders"]
        if len(states) != len(loaders):
            raise MismatchError(
                f"the checkpoint has positions of {len(states)} loaders, and {len(loaders)} are prepared; "
                "prepare the same ones before load_state, and keep no reference to a replaced one"
            )
        for place, (loader, position) in enumerate(zip(loaders, states)):
            loader.load_state_dict(position)
            self._unused[place] = weakref.ref(loader), position

    def hand_over(self, loader: Loader) -> None:
        """Give a loader the position that was loaded into the one that it replaces, if that never ran."""
        if loader in (loaders := self._in_use()) and (
            unused := self._unused.pop(loaders.index(loader), None)
        ):
            loaded_into, position = unused
            if loaded_into() is not loader and position["epoch"] == loader.epoch:
                loader.load_state_dict(position)

    def _in_use(self) -> list[Loader]:
        """The loaders in the order of their preparing, where newer ones take the places of dropped ones."""
        loaders = [reference() for reference in self._loaders]
        count = sum(loader is not None for loader in loaders)
        newer = (loader for loader in loaders[count:] if loader is not None)
        return [next(newer) if loader is None else loader for loader in loaders[:count]]


_positions: weakref.WeakKeyDictionary[Accelerator, _Positions] = weakref.WeakKeyDictionary()
