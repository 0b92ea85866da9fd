"""An epoch of FFCV's pipelines, as the transforms of a ty.Loader.

Each output is made in three stages. The decoder and the image operations after it are fused in the native
kernels. What follows runs on the loader's workers, up to the copy to a device or the first module. The rest
runs on the thread that iterates, and so on its CUDA stream.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from tensoryard.compat.ffcv._chains import Chain
from tensoryard.compat.ffcv.fields.decoders import BytesDecoder, _ImageDecoder
from tensoryard.compat.ffcv.pipeline.operation import Operation, _Context, _ImageOperation
from tensoryard.compat.ffcv.transforms import ModuleWrapper, NormalizeImage, ToDevice, ToTensor, ToTorchImage
from tensoryard.image import Canvas
from tensoryard.loader import Batch
from tensoryard.transfer import resolve_device
from tensoryard.transforms import Context, Draws, ImageTransform, Transform, Views

_HOST = ""  # A column beside the outputs. No field has this name.


def _of_epoch(draws: Draws) -> Draws:
    """Without the column and step, since an operation's draws follow it into the outputs that branch off."""
    return Draws(draws.purpose[:2], draws.places)


@dataclass(frozen=True)
class _Fused(ImageTransform):
    operation: _ImageOperation
    stream: tuple[str | int, ...]

    def draw(self, canvas: Canvas, draws: Draws) -> None:
        self.operation._draw(canvas, _of_epoch(draws).of(*self.stream))

    @property
    def size(self) -> Any:
        return getattr(self.operation, "size", None)


class _Call(NamedTuple):
    operation: Operation
    stream: tuple[str | int, ...]
    channels_first: bool


def _run(calls: list[_Call], value: Any, ids: np.ndarray, draws: Draws) -> Any:
    for operation, stream, channels_first in calls:
        value = operation._run(value, _Context(ids, draws, stream, channels_first))
    return value


class Stages:
    """One output's operations, with the attributes that they have as the epoch starts."""

    def __init__(self, chain: Chain, widths: Mapping[str, int]) -> None:
        self.fused: list[_Fused] = []
        self.early: list[_Call] = []
        self.late: list[_Call] = []
        self.device: torch.device | None = None  # Where the result of the early calls is copied to.
        self.gives_tensor = any(operation._gives_tensor for operation, _ in chain.steps)
        fusing = isinstance(chain.steps[0].operation, _ImageDecoder)
        is_late = channels_first = False
        for position, (given, owner) in enumerate(chain.steps):
            operation = copy.copy(given)
            if isinstance(operation, BytesDecoder):
                operation._width = widths[chain.field]
            if fusing and isinstance(operation, _ImageOperation):
                branch = () if owner == chain.field else (owner,)
                self.fused.append(_Fused(operation, (chain.field, len(self.fused), *branch)))
                fusing = not isinstance(operation, NormalizeImage)
                if position > 0:  # A decoder also has to give the batch its layout.
                    continue
            if (
                isinstance(operation, ToDevice)
                and not is_late
                and torch.device(operation.device).type != "cpu"
            ):
                self.device = resolve_device(operation.device)
            is_late |= self.device is not None or isinstance(operation, ModuleWrapper)
            call = _Call(operation, ("batch", owner, position), channels_first)
            (self.late if is_late else self.early).append(call)
            fusing &= (
                isinstance(operation, _ImageDecoder | ToTensor | ToTorchImage | ToDevice) and not is_late
            )
            channels_first |= isinstance(operation, ToTorchImage)


@dataclass
class _OnHost:
    """The part of a batch that the loader does not copy to its device."""

    ids: np.ndarray
    draws: Draws
    outputs: dict[str, Any]


class Epoch(Transform):
    """Gives a ty.Loader its `fields`, `columns` and `device`, and is its batch transform."""

    def __init__(self, chains: Mapping[str, Chain], widths: Mapping[str, int]) -> None:
        self._stages = {name: Stages(chain, widths) for name, chain in chains.items()}
        self.fields = list(dict.fromkeys(chain.field for chain in chains.values()))
        self.columns = {name: Views(chains[name].field, each.fused) for name, each in self._stages.items()}
        self.device = next((each.device for each in self._stages.values() if each.device), None)

    def apply(self, batch: dict[str, Any], context: Context) -> dict[str, Any]:
        host = _OnHost(context.ids, _of_epoch(context.draws), {})
        to_device: dict[str, Any] = {}
        for name, stages in self._stages.items():
            is_copied = self.device is not None and stages.device == self.device
            value = _run(stages.early, batch[name], host.ids, host.draws)
            (to_device if is_copied else host.outputs)[name] = value
        return {**to_device, _HOST: host}

    def finish(self, batch: Batch) -> Iterator[Any]:
        host = batch[_HOST]
        for name, stages in self._stages.items():
            value = _run(stages.late, batch.get(name, host.outputs.get(name)), host.ids, host.draws)
            yield value.numpy() if isinstance(value, torch.Tensor) and not stages.gives_tensor else value


class EpochIterator:
    """Does the last stage, and gives tuples."""

    def __init__(self, batches: Iterator[Batch], epoch: Epoch) -> None:
        self._batches, self._epoch = batches, epoch

    def __iter__(self) -> EpochIterator:
        return self

    def __next__(self) -> tuple[Any, ...]:
        return tuple(self._epoch.finish(next(self._batches)))

    def close(self) -> None:
        """End the epoch's threads now. Dropping the iterator does the same."""
        self._batches = iter(())
