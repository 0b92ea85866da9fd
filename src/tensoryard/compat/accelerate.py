"""A ty.Loader under Hugging Face's Accelerate. See docs/guides/frameworks.md.

Making a loader imports this, through an entry point, and from then on `Accelerator.prepare` knows loaders.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.utils import pad_across_processes, recursively_apply

from tensoryard.compat._wrapping import WrappedLoader, samples_per_step
from tensoryard.compat.torch import DataLoader, like
from tensoryard.errors import MismatchError
from tensoryard.loader import Batch, Loader, assign_ranks

__all__ = ["PreparedLoader", "prepare"]


def prepare(accelerator: Accelerator, loader: Loader) -> PreparedLoader:
    """What `accelerator.prepare` does with a `ty.Loader`. Iterate over the result.

    The batches are the loader's own, for this process's data-parallel rank and on the accelerator's device.
    Gathers take uneven batches, `gather_for_metrics` drops any padding, and `accumulate` ends its last round
    with the epoch. `save_state` and `load_state` keep the loader's position, also if it is rebuilt and
    prepared again for each epoch.

        loader = accelerator.prepare(ty.Loader("train", 64, order="random"))
        accelerator.load_state("checkpoint")
        for epoch in range(loader.epoch, 90):
            for batch in loader:
                ...
    """
    if isinstance(loader, PreparedLoader):
        return loader
    if not isinstance(loader, Loader):
        raise TypeError(
            f"expected a ty.Loader, got a {type(loader).__name__}; pass that to accelerator.prepare"
        )
    if accelerator.split_batches and accelerator.num_processes > 1:
        raise ValueError(
            f"split_batches=True would share a batch among {accelerator.num_processes} processes, but each "
            f"gets the loader's batch_size={loader.batch_size}; divide that yourself, and turn it off"
        )
    prepared = PreparedLoader(accelerator, loader)
    if accelerator not in _positions:
        _positions[accelerator] = _Positions()
        accelerator.register_for_checkpointing(_positions[accelerator])
    _positions[accelerator].add(loader)
    return prepared


class PreparedLoader(WrappedLoader):
    """What `prepare` returns. It has the attributes and methods of its loader."""

    _accelerator: Accelerator

    def __init__(self, accelerator: Accelerator, loader: Loader) -> None:
        self._accelerator, self._loader = accelerator, loader
        _assign_data_parallel_ranks(accelerator, loader)

    def __iter__(self) -> Iterator[Batch]:
        accelerator, loader = self._accelerator, self._loader
        if accelerator in _positions:
            _positions[accelerator].hand_over(loader)
        moves = accelerator.device_placement and loader.device is None and accelerator.device.type != "cpu"
        # `gather_for_metrics` cuts the end off what it gathers, where only one process has each batch.
        drops_padding = (
            loader.pad and loader.has_one_batch_size and loader.world_size == accelerator.num_processes
        )
        batches, epoch = iter(loader), _ActiveEpoch(accelerator)
        epoch.begin()
        left = batches.samples_left
        try:
            for batch in batches:
                samples, left = left - batches.samples_left, batches.samples_left
                epoch.end_of_dataloader = batches.steps_left == 0
                if not loader.has_one_batch_size or (samples != samples_per_step(loader) and not loader.pad):
                    _uneven.add(accelerator)
                epoch.remainder = samples if drops_padding and samples % loader.world_size else 0
                yield batch.to(accelerator.device, accelerator.non_blocking) if moves else batch
        finally:
            epoch.end()

    def __getattr__(self, name: str) -> Any:
        if name == "dataset":  # The first thing that `skip_first_batches` asks for.
            raise AttributeError(
                "a ty.Loader has a table, not a dataset. It needs no skip_first_batches: load_state restores "
                "its position, and loader.skip(steps) moves that on"
            )
        return super().__getattr__(name)


def _assign_data_parallel_ranks(accelerator: Accelerator, loader: Loader) -> None:
    """Under tensor and context parallelism, neighbouring processes must get the same batch."""
    if accelerator.distributed_type == DistributedType.MEGATRON_LM:
        raise ValueError("under Megatron-LM, give the loader its data-parallel rank, and do not prepare it")
    mesh = getattr(accelerator.state, "ds_device_mesh", None)
    if mesh is not None:
        sharing = mesh["tp"].size() if "tp" in mesh.mesh_dim_names else 1
    else:
        config = getattr(accelerator, "parallelism_config", None)
        sharing = 1 if config is None else config.tp_size * config.cp_size
    rank, world_size = accelerator.process_index // sharing, accelerator.num_processes // sharing
    assign_ranks(loader, rank, world_size)
    if sharing > 1 and loader.world_size > world_size:
        raise ValueError(
            f"the loader has world_size={loader.world_size}, but {sharing} processes share each batch, which "
            f"leaves {world_size} data-parallel ranks; leave rank and world_size out"
        )


class _ActiveEpoch(DataLoaderStateMixin):
    """Stands for the loader while it runs. `remainder` counts the real samples of a padded step."""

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
# Those whose ranks had batches of different sizes, and may gather what they made of them at any time.
_uneven: weakref.WeakSet[Accelerator] = weakref.WeakSet()


def _preparing_loaders(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def prepare_one(accelerator: Accelerator, obj: Any, *args: Any, **options: Any) -> Any:
        if isinstance(obj, Loader):
            return prepare(accelerator, obj)
        prepared = method(accelerator, obj, *args, **options)
        if isinstance(obj, DataLoader) and prepared is not obj:  # One that is prepared comes back as it is.
            _keep_our_data_loader(prepared)
        return prepared

    return prepare_one


def _keep_our_data_loader(prepared: Any) -> None:
    """Accelerate has rebuilt it as one of torch's, which has neither its speed nor its state."""
    if type(prepared.base_dataloader) is not torch.utils.data.DataLoader:
        raise ValueError(
            "use_stateful_dataloader=True would replace tensoryard's DataLoader, which has a state of its "
            "own; turn it off"
        )
    prepared.base_dataloader = like(prepared.base_dataloader)
    prepared.dl_state_dict = prepared.base_dataloader.state_dict()


def _preparing_loaders_first(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def prepare_all(accelerator: Accelerator, *objects: Any) -> Any:
        return method(
            accelerator, *(prepare(accelerator, o) if isinstance(o, Loader) else o for o in objects)
        )

    return prepare_all


def _taking_uneven_batches(gather: Callable[..., Any]) -> Callable[..., Any]:
    def gather_rows(tensor: torch.Tensor, accelerator: Accelerator) -> torch.Tensor:
        if not tensor.ndim:
            return gather(accelerator, tensor)
        counts = gather(accelerator, torch.tensor([len(tensor)], device=tensor.device)).tolist()
        padded = pad_across_processes(tensor).to(tensor.dtype)  # Padding turns booleans into integers.
        pieces = gather(accelerator, padded).tensor_split(len(counts))
        return torch.cat([piece[:count] for piece, count in zip(pieces, counts)])

    @wraps(gather)
    def gather_any(accelerator: Accelerator, tensor: Any) -> Any:
        if accelerator in _uneven and accelerator.num_processes > 1:
            return recursively_apply(gather_rows, tensor, accelerator, error_on_other_type=True)
        return gather(accelerator, tensor)

    return gather_any


# Accelerate has no hook for other loaders. These change nothing for any other object. `prepare` itself cannot
# be wrapped: in `accelerator.prepare(ty.Loader(...))` it is looked up before this module is imported.
Accelerator._prepare_one = _preparing_loaders(Accelerator._prepare_one)
Accelerator._prepare_deepspeed = _preparing_loaders_first(Accelerator._prepare_deepspeed)
Accelerator._prepare_megatron_lm = _preparing_loaders_first(Accelerator._prepare_megatron_lm)
Accelerator.gather = _taking_uneven_batches(Accelerator.gather)
