"""An epoch of FFCV's pipelines on ty.Loader.

Each output is made in three stages. The decoder and the image operations after it are fused in the native
kernels. What follows runs on the loader's threads, up to the copy to a device or the first module. The rest
runs on the thread that iterates, and so on its CUDA stream.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np
import torch

from tensoryard.compat.ffcv._chains import Chain
from tensoryard.compat.ffcv.fields._decoders import BytesDecoder, _Decoder, _ImageDecoder
from tensoryard.compat.ffcv.pipeline.operation import Operation, _Context
from tensoryard.compat.ffcv.transforms import ModuleWrapper, NormalizeImage, ToDevice, ToTensor, ToTorchImage
from tensoryard.format import Output
from tensoryard.image import Canvas, Column
from tensoryard.loader import Batch, EpochPlan, Loader, Prepared
from tensoryard.loader._loader import _Progress
from tensoryard.runtime import resolve_device
from tensoryard.table import Table
from tensoryard.transfer import upload
from tensoryard.transforms import Draws, ImageTransform, Normalize, Pipeline

_PLACES = ""  # A column beside the outputs. No field has this name.


@dataclass(frozen=True)
class _OwnDraws(ImageTransform):
    """So that two outputs of one field are augmented differently."""

    transform: Any
    owner: str

    @property
    def size(self) -> Any:
        return self.transform.size

    def _apply(self, canvas: Canvas, draws: Draws) -> None:
        self.transform._apply(canvas, draws.of(self.owner))


def _leaves_host(operation: Operation) -> bool:
    return isinstance(operation, ToDevice) and torch.device(operation.device).type != "cpu"


def _keeps_pixels(operation: Operation) -> bool:
    return isinstance(operation, ToTensor | ToTorchImage | ToDevice) and not _leaves_host(operation)


def _fusable(operations: list[Operation]) -> list[int]:
    """The positions of the operations that the kernels do along with the decode."""
    if not isinstance(operations[0], _ImageDecoder):
        return []
    fused = [0] if operations[0]._kernel() else []
    for position, operation in enumerate(operations[1:], 1):
        if operation._kernel():
            fused.append(position)
        if isinstance(operation, NormalizeImage) or not (operation._kernel() or _keeps_pixels(operation)):
            break
    return fused


class Stages:
    """One output's operations, with the attributes that they have as the epoch starts."""

    def __init__(self, table: Table, chain: Chain, widths: dict[str, int]) -> None:
        operations = [copy.copy(step.operation) for step in chain.steps]
        assert isinstance(operations[0], _Decoder)
        self._decoder, self.field = operations[0], chain.field
        if isinstance(self._decoder, BytesDecoder):
            self._decoder._width = widths[chain.field]
        fused = _fusable(operations)
        kernels: list[Any] = []
        for position in fused:
            kernel, owner = operations[position]._kernel(), chain.steps[position].owner
            kernels.append(
                kernel if owner == self.field or isinstance(kernel, Normalize) else _OwnDraws(kernel, owner)
            )
        self.pipeline = Pipeline(table, [self.field], {self.field: kernels}, None)
        rest, channels_first = [], False
        for position, (operation, (_, owner)) in enumerate(zip(operations, chain.steps)):
            if position and position not in fused and not isinstance(operation, ToTensor):
                rest.append((operation, ("batch", owner, position), channels_first))
            channels_first |= isinstance(operation, ToTorchImage)
        self._early = list(
            takewhile(lambda s: not (isinstance(s[0], ModuleWrapper) or _leaves_host(s[0])), rest)
        )
        self._late = rest[len(self._early) :]
        self.device: torch.device | None = None
        if self._late and isinstance(first := self._late[0][0], ToDevice):
            self.device, self._late = resolve_device(first.device), self._late[1:]
        self._gives_tensor = any(operation._gives_tensor for operation in operations)

    def start(self, column: Column, ids: np.ndarray, draws: Draws) -> Any:
        value = self._decoder._batch(column)
        for operation, stream, channels_first in self._early:
            value = operation._run(value, _Context(ids, draws, stream, channels_first))
        if self.device is not None:  # What the kernels made is pinned already, and stays where it is.
            return upload([value.pin_memory() if self.device.type == "cuda" else value], self.device)
        return value.numpy() if isinstance(value, torch.Tensor) and not self._gives_tensor else value

    def finish(self, value: Any, ids: np.ndarray, draws: Draws) -> Any:
        if self.device is not None:
            (value,) = value.wait()
        for operation, stream, channels_first in self._late:
            value = operation._run(value, _Context(ids, draws, stream, channels_first))
        return value


class _Outputs(Pipeline):
    """A pipeline with a column for each output, where ty.Loader's has one for each field."""

    def __init__(self, table: Table, stages: dict[str, Stages]) -> None:
        super().__init__(table, {each.field: None for each in stages.values()}, None, None)
        self.stages = stages

    def sample_bytes(self, stored_bytes: int) -> int | None:
        sizes = [each.pipeline.sample_bytes(0) for each in self.stages.values()]
        return None if None in sizes else stored_bytes + sum(filter(None, sizes))

    def columns(self, table: Table, ids: np.ndarray, draws: Draws, output: Output) -> dict[str, Column]:
        columns = {
            name: each.pipeline.columns(table, ids, draws, output)[each.field]
            for name, each in self.stages.items()
        }
        return {**columns, _PLACES: torch.from_numpy(draws.places)}


class _Plan(EpochPlan):
    pipeline: _Outputs

    def _prepare(self, steps: range) -> list[Prepared]:
        prepared = super()._prepare(steps)
        for batch, _ in prepared:
            batch[_PLACES] = samples = batch.ids.numpy(), Draws(self.purpose, batch[_PLACES].numpy())
            for name, stages in self.pipeline.stages.items():
                batch[name] = stages.start(batch[name], *samples)
        return prepared


class EpochLoader(Loader):
    """A ty.Loader whose batches have been through the first two stages."""

    def __init__(self, table: Table, stages: dict[str, Stages], output: Output, **options: Any) -> None:
        super().__init__(table, **options)
        self._pipeline, self._output = _Outputs(table, stages), output

    def _plan(self, progress: _Progress) -> EpochPlan:
        return _Plan(**vars(super()._plan(progress)))


class EpochIterator:
    """Does the last stage, and gives tuples."""

    def __init__(self, batches: Iterator[Batch], stages: dict[str, Stages]) -> None:
        self._batches, self._stages = batches, stages

    def __iter__(self) -> EpochIterator:
        return self

    def __next__(self) -> tuple[Any, ...]:
        batch = next(self._batches)
        return tuple([each.finish(batch[name], *batch[_PLACES]) for name, each in self._stages.items()])

    def close(self) -> None:
        """End the epoch's threads now. Dropping the iterator does the same."""
        self._batches = iter(())
