"""An epoch of FFCV's pipelines, as the transforms of a ty.Loader.

Each output is made in three stages. The decoder and the image operations after it are fused in the native
kernels. What follows runs on the loader's workers, up to the copy to a device or the first module. The rest
runs on the thread that iterates, and so on its CUDA stream.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from tensoryard.compat.ffcv._chains import Chain, Step
from tensoryard.compat.ffcv._custom_operations import Code, CustomCall
from tensoryard.compat.ffcv.fields.decoders import BytesDecoder, _Decoder, _ImageDecoder
from tensoryard.compat.ffcv.pipeline.operation import Operation, _Context, _ImageOperation, is_custom
from tensoryard.compat.ffcv.reader import Reader
from tensoryard.compat.ffcv.transforms import ModuleWrapper, NormalizeImage, ToDevice, ToTensor, ToTorchImage
from tensoryard.format import dtype_of
from tensoryard.image import Canvas
from tensoryard.loader import Batch
from tensoryard.transfer import resolve_device
from tensoryard.transforms import BatchTransform, Context, Draws, ImageTransform, Views

_HOST = ""  # A column beside the outputs. No field has this name.
_KEEP_PIXELS = (_ImageDecoder, ToTensor, ToTorchImage, ToDevice)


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
    run: Callable[[Any, _Context], Any]
    stream: tuple[str | int, ...]
    channels_first: bool


def _built_in(operation: Operation, batch: Any, context: _Context) -> Any:
    """Built-in operations work on tensors, where FFCV's pipelines hold NumPy arrays until ToTensor."""
    was_tensor = isinstance(batch, torch.Tensor) and not isinstance(operation, _Decoder)
    if isinstance(batch, np.ndarray):
        batch = torch.from_numpy(np.require(batch, requirements=["C", "W"]))
    result = operation._run(batch, context)
    if was_tensor or operation._gives_tensor or not isinstance(result, torch.Tensor):
        return result
    return result.numpy() if dtype_of(result.dtype).in_numpy else result


def _once(run: Callable[[Any, _Context], Any], batch: Any, context: _Context) -> Any:
    """The user's code may not give the same twice, so the outputs that share it get copies of one result."""
    if context.stream not in context.shared:
        context.shared[context.stream] = run(batch, context)
    result = context.shared[context.stream]
    return result.clone() if isinstance(result, torch.Tensor) else copy.deepcopy(result)


@dataclass
class _OnHost:
    """The part of a batch that the loader does not copy to its device."""

    ids: np.ndarray
    draws: Draws
    outputs: dict[str, Any]
    shared: dict[Any, Any]

    def run(self, calls: list[_Call], value: Any) -> Any:
        for run, stream, channels_first in calls:
            value = run(value, _Context(self.ids, self.draws, stream, channels_first, self.shared))
        return value


class Stages:
    """One output's operations, with the attributes that they have as the epoch starts."""

    def __init__(self, chain: Chain, reader: Reader, code: Code, shared: Container[Step]) -> None:
        self.fused: list[_Fused] = []
        self.early: list[_Call] = []
        self.late: list[_Call] = []
        self.device: torch.device | None = None  # Where the result of the early calls is copied to.
        fusing, is_late, channels_first = True, False, False
        for position, step in enumerate(chain.steps):
            run: Callable[[Any, _Context], Any]
            if is_custom(type(step.operation)):
                operation, fusing = None, False
                run = CustomCall(step.operation, reader, chain.field, code, decodes=position == 0)
            else:
                operation = _for_epoch(step.operation, reader, chain.field)
                run = partial(_built_in, operation)
            if fusing and isinstance(operation, _ImageOperation):
                branch = () if step.owner == chain.field else (step.owner,)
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
            fusing &= isinstance(operation, _KEEP_PIXELS) and not is_late
            run = partial(_once, run) if step in shared else run
            stage = self.late if is_late else self.early
            stage.append(_Call(run, ("batch", step.owner, position), channels_first))
            channels_first |= isinstance(step.operation, ToTorchImage)


def _for_epoch(operation: Operation, reader: Reader, field: str) -> Operation:
    operation = copy.copy(operation)
    if isinstance(operation, BytesDecoder):
        operation._width = int(reader._entries(field)["size"].max(initial=0))
    return operation


class Epoch(BatchTransform):
    """Gives a ty.Loader its `fields`, `columns` and `device`, and is its batch transform."""

    def __init__(self, chains: Mapping[str, Chain], reader: Reader, code: Code) -> None:
        shared = [
            step
            for name, chain in chains.items()
            for step in chain.steps
            if step.owner != name
            and (is_custom(type(step.operation)) or isinstance(step.operation, ModuleWrapper))
        ]
        self._stages = {name: Stages(chain, reader, code, shared) for name, chain in chains.items()}
        self.columns = {
            name: Views(chain.field, self._stages[name].fused)
            for name, chain in chains.items()
            if not is_custom(type(chain.steps[0].operation))  # Such a decoder reads for itself.
        }
        self.fields = list(dict.fromkeys(views.field for views in self.columns.values()))
        self.device = next((each.device for each in self._stages.values() if each.device), None)

    def apply(self, batch: dict[str, Any], context: Context) -> dict[str, Any]:
        host = _OnHost(context.ids, _of_epoch(context.draws), {}, {})
        to_device: dict[str, Any] = {}
        for name, stages in self._stages.items():
            value = host.run(stages.early, batch.get(name))
            if self.device is not None and stages.device == self.device:
                to_device[name] = torch.as_tensor(value)
            else:
                host.outputs[name] = value
        return {**to_device, _HOST: host}

    def finish(self, batch: Batch) -> tuple[Any, ...]:
        host = batch[_HOST]
        values = {**batch, **host.outputs}
        return tuple([host.run(stages.late, values[name]) for name, stages in self._stages.items()])
