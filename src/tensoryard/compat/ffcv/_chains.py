"""From the `pipelines` argument to one flat chain of operations for each output."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tensoryard.compat.ffcv.fields.decoders import _Decoder
from tensoryard.compat.ffcv.pipeline import PipelineSpec
from tensoryard.compat.ffcv.pipeline.operation import Operation, is_custom
from tensoryard.compat.ffcv.reader import Reader
from tensoryard.compat.ffcv.transforms import ModuleWrapper, NormalizeImage, ToTensor


class Step(NamedTuple):
    operation: Operation
    owner: str  # The output whose pipeline lists it.


class Chain(NamedTuple):
    """A branch repeats the steps that it starts from, with the random draws of their owner."""

    field: str
    steps: list[Step]  # The first is a decoder.


class _Listed(NamedTuple):
    source: str | Operation
    names_decoder: bool
    steps: list[Step]


def chains_of(pipelines: Mapping[str, Any], reader: Reader) -> dict[str, Chain]:
    """The table's fields in their order, then the extra outputs."""
    given = {**dict.fromkeys(reader.field_names, ()), **pipelines}
    listed = {name: _listed(name, spec) for name, spec in given.items() if spec is not None}
    return {name: _chain(name, listed, reader, ()) for name in listed}


def _listed(name: str, given: Any) -> _Listed:
    if not isinstance(given, PipelineSpec | list | tuple):
        raise ValueError(f"pipelines[{name!r}] must be a list, a PipelineSpec or None; got {given!r}")
    spec = given if isinstance(given, PipelineSpec) else PipelineSpec(name, None, given)
    operations = [*([] if spec.decoder is None else [spec.decoder]), *(spec.transforms or [])]
    if not operations and isinstance(spec.source, str):
        operations = [ToTensor()]
    return _Listed(
        spec.source, spec.decoder is not None, [Step(_operation(name, each), name) for each in operations]
    )


def _operation(name: str, operation: Any) -> Operation:
    if isinstance(operation, torch.nn.Module):
        return ModuleWrapper(operation)
    if isinstance(operation, type):
        raise TypeError(f"pipelines[{name!r}] holds the class {operation.__name__}; call it")
    if not isinstance(operation, Operation):
        kind = type(operation)
        raise TypeError(
            f"pipelines[{name!r}] holds a {kind.__module__}.{kind.__name__}, which is neither a torch module "
            "nor derived from tensoryard.compat.ffcv.pipeline.operation.Operation"
        )
    is_built_in = any(
        issubclass(base, Operation) and base is not Operation and base.__module__.startswith("tensoryard.")
        for base in type(operation).__mro__
    )
    if not (is_built_in or is_custom(type(operation))):
        raise TypeError(f"pipelines[{name!r}]: {type(operation).__name__} must define generate_code")
    return operation


def _chain(name: str, listed: dict[str, _Listed], reader: Reader, waiting: Sequence[str]) -> Chain:
    source, names_decoder, steps = listed[name]
    if isinstance(source, str):
        if source not in reader.handlers:
            raise ValueError(f"pipelines names the field {source!r}, but the fields are {reader.field_names}")
        field, default = source, _default_decoder(reader, source)
        has_decoder = names_decoder or isinstance(steps[0].operation, (_Decoder, default))
        before = [] if has_decoder else [Step(default(), name)]
    else:
        found = [step for each in listed.values() for step in each.steps if step.operation is source]
        if len(found) != 1 or name in waiting:
            raise ValueError(
                f"the source of pipelines[{name!r}], {source}, must be in exactly one other pipeline"
            )
        field, trunk = _chain(found[0].owner, listed, reader, [*waiting, name])
        before = trunk[: trunk.index(found[0]) + 1]
    chain = Chain(field, before + steps)
    _check(name, chain, reader)
    return chain


def _default_decoder(reader: Reader, field: str) -> type[Operation]:
    decoder = reader.handlers[field].get_decoder_class()
    if is_custom(decoder) or _reads(decoder, reader, field):
        return decoder
    return _Decoder  # It hands on the lists of a field that FFCV has no type for.


def _reads(decoder: type[Operation], reader: Reader, field: str) -> bool:
    return issubclass(decoder, _Decoder) and isinstance(reader._table.schema[field], decoder._reads)


def _check(name: str, chain: Chain, reader: Reader) -> None:
    decoder, *rest = (step.operation for step in chain.steps)
    if not is_custom(type(decoder)) and not _reads(type(decoder), reader, chain.field):
        field = reader._table.schema[chain.field]
        raise TypeError(f"pipelines[{name!r}]: {type(decoder).__name__} cannot read {field}")
    is_tensor = False
    for operation in rest:
        kind = type(operation).__name__
        if isinstance(operation, _Decoder):
            raise ValueError(f"pipelines[{name!r}]: a decoder such as {kind} can only come first")
        takes_tensors = (
            operation._gives_tensor or is_custom(type(operation)) or isinstance(operation, NormalizeImage)
        )
        if is_tensor and not takes_tensors:
            raise ValueError(f"pipelines[{name!r}]: {kind} must come before ToTensor()")
        is_tensor |= operation._gives_tensor
