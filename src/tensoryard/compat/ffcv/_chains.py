"""From the `pipelines` argument to one flat chain of operations for each output."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tensoryard.compat.ffcv.fields.decoders import _Decoder, default_decoder
from tensoryard.compat.ffcv.pipeline import PipelineSpec
from tensoryard.compat.ffcv.pipeline.operation import Operation
from tensoryard.compat.ffcv.transforms import ModuleWrapper, NormalizeImage, ToTensor
from tensoryard.fields import Schema


class Step(NamedTuple):
    operation: Operation
    owner: str  # The output whose pipeline lists it.


class Chain(NamedTuple):
    """A branch repeats the steps that it starts from, with the random draws of their owner."""

    field: str
    steps: list[Step]  # The first is a decoder.


class _Listed(NamedTuple):
    source: str | Operation
    steps: list[Step]


def chains_of(pipelines: Mapping[str, Any], schema: Schema) -> dict[str, Chain]:
    """The table's fields in their order, then the extra outputs."""
    given = {**dict.fromkeys(schema, ()), **pipelines}
    listed = {name: _listed(name, spec) for name, spec in given.items() if spec is not None}
    return {name: _chain(name, listed, schema, ()) for name in listed}


def _listed(name: str, given: Any) -> _Listed:
    if not isinstance(given, PipelineSpec | list | tuple):
        raise ValueError(f"pipelines[{name!r}] must be a list, a PipelineSpec or None; got {given!r}")
    spec = given if isinstance(given, PipelineSpec) else PipelineSpec(name, None, given)
    operations = [*([] if spec.decoder is None else [spec.decoder]), *(spec.transforms or [])]
    if not operations and isinstance(spec.source, str):
        operations = [ToTensor()]
    return _Listed(spec.source, [Step(_built_in(name, each), name) for each in operations])


def _built_in(name: str, operation: Any) -> Operation:
    if isinstance(operation, torch.nn.Module):
        return ModuleWrapper(operation)
    if isinstance(operation, type):
        raise TypeError(f"pipelines[{name!r}] holds the class {operation.__name__}; call it")
    kind = type(operation)
    if not isinstance(operation, Operation) or hasattr(kind, "generate_code"):
        raise NotImplementedError(
            f"pipelines[{name!r}] holds a {kind.__module__}.{kind.__name__}, and only torch modules and the "
            "operations of tensoryard.compat.ffcv are supported, not custom Numba ones; put a "
            "torch.nn.Module after ToTensor(), or use ty.Loader, whose transforms and map take any function"
        )
    return operation


def _chain(name: str, listed: dict[str, _Listed], schema: Schema, waiting: Sequence[str]) -> Chain:
    source, steps = listed[name]
    if isinstance(source, str):
        if source not in schema:
            raise ValueError(f"pipelines names the field {source!r}, but the fields are {list(schema)}")
        field, has_decoder = source, isinstance(steps[0].operation, _Decoder)
        before = [] if has_decoder else [Step(default_decoder(schema[field]), name)]
    else:
        found = [step for each in listed.values() for step in each.steps if step.operation is source]
        if len(found) != 1 or name in waiting:
            raise ValueError(
                f"the source of pipelines[{name!r}], {source}, must be in exactly one other pipeline"
            )
        field, trunk = _chain(found[0].owner, listed, schema, [*waiting, name])
        before = trunk[: trunk.index(found[0]) + 1]
        if any(isinstance(step.operation, ModuleWrapper) for step in before):
            raise NotImplementedError(f"pipelines[{name!r}] branches after a module; branch before it")
    chain = Chain(field, before + steps)
    _check(name, chain, schema)
    return chain


def _check(name: str, chain: Chain, schema: Schema) -> None:
    decoder, *rest = (step.operation for step in chain.steps)
    assert isinstance(decoder, _Decoder)
    if not isinstance(field := schema[chain.field], decoder._reads):
        raise TypeError(f"pipelines[{name!r}]: {type(decoder).__name__} cannot read {field}")
    is_tensor = False
    for operation in rest:
        kind = type(operation).__name__
        if isinstance(operation, _Decoder):
            raise ValueError(f"pipelines[{name!r}]: a decoder such as {kind} can only come first")
        if is_tensor and not operation._gives_tensor and not isinstance(operation, NormalizeImage):
            raise ValueError(f"pipelines[{name!r}]: {kind} must come before ToTensor()")
        is_tensor |= operation._gives_tensor
