"""From record ids to finished columns: read, transform, then map."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tensoryard.fields import Array, Image, checked_size, chosen_fields
from tensoryard.format import Output
from tensoryard.image import Canvas, Column, UnreadableSample
from tensoryard.runtime import while_wanted
from tensoryard.table import Table
from tensoryard.transforms._images import (
    ColorJitter,
    Cutout,
    ImageTransform,
    Normalize,
    RandomHorizontalFlip,
    RandomResizedCrop,
)
from tensoryard.transforms._pad import Pad
from tensoryard.transforms._random import Draws

Transform = ImageTransform | Normalize | Pad | Callable[[Any], Any]
RecordMap = Callable[[dict[str, Any], np.random.Generator], Mapping[str, Any]]


class Pipeline:
    def __init__(
        self,
        table: Table,
        fields: Iterable[str] | None,
        transforms: Mapping[str, Sequence[Transform]] | None,
        record_map: RecordMap | None,
    ) -> None:
        self.schema = chosen_fields(table.schema, fields)
        if not isinstance(transforms, Mapping | None):
            raise TypeError("transforms must map field names to lists, like {'image': [ty.Resize(256)]}")
        if record_map is not None and not callable(record_map):
            raise TypeError(f"map must be a function of (record, rng); got {record_map!r}")
        self._map = record_map
        self._chains: dict[str, list[Transform]] = {name: [] for name in self.schema}
        columns = set(self.schema)
        for name, chain in (transforms or {}).items():
            if name not in self.schema:
                raise ValueError(f"transforms names {name!r}, but the loaded fields are {list(self.schema)}")
            self._chains[name] = list(chain) if isinstance(chain, list | tuple) else [chain]  # type: ignore[list-item]
            _check_chain(name, self._chains[name], columns)

    def sample_bytes(self, stored_bytes: int) -> int | None:
        """About what a finished sample takes, or None if steps must be made one at a time."""
        total = stored_bytes
        for name, chain in self._chains.items():
            field = self.schema[name]
            if self._map or not all(isinstance(step, ImageTransform | Normalize) for step in chain):
                return None  # Pad works on one batch, and the user's code may be slow or return anything.
            if isinstance(field, Image) or chain:
                sizes = [checked_size(step.size) for step in chain if hasattr(step, "size")]
                if isinstance(field, Image) and field.size is None:
                    return None
                total += 3 * 4 * max(map(math.prod, [getattr(field, "size", (0,)), *sizes]))
        return total

    def columns(self, table: Table, ids: np.ndarray, draws: Draws, output: Output) -> dict[str, Column]:
        columns: dict[str, Column] = {}
        reports: dict[str, Column] = {}
        for name in self.schema:
            try:
                columns[name] = self._column(table, name, ids, draws, output, reports)
            except UnreadableSample as error:
                raise error.of_record(name, ids) from None
        columns.update(reports)
        return columns if self._map is None else self._mapped(self._map, columns, ids, draws)

    def _column(
        self,
        table: Table,
        name: str,
        ids: np.ndarray,
        draws: Draws,
        output: Output,
        reports: dict[str, Column],
    ) -> Column:
        field = self.schema[name]
        value: Canvas | Column
        if isinstance(field, Image):
            value = Canvas(field._batch(table._locate(name, ids)), field.size, ids)
        else:
            value = table._column(name, ids, output)
        stacked = _is_stacked(value)
        for position, step in enumerate(while_wanted(self._chains[name])):
            if isinstance(step, ImageTransform):
                value = value if isinstance(value, Canvas) else Canvas(value, None, ids)
                reports.update(step._apply(value, draws.of(name, position)) or {})
            elif isinstance(step, Normalize):
                value = step._finish(value, output)
            elif isinstance(step, Pad):
                shape = field.shape if isinstance(field, Array) else ()
                value = step._stack(
                    _finished(value, output), shape.index(None) if None in shape else 0, ids, output
                )
            else:
                value = [step(sample) for sample in while_wanted(_finished(value, output))]
            stacked = stacked or _is_stacked(value)
        column = _finished(value, output)
        return self._collated(name, column, ids) if stacked and isinstance(column, list) else column

    def _mapped(
        self, function: RecordMap, columns: dict[str, Column], ids: np.ndarray, draws: Draws
    ) -> dict[str, Column]:
        records: list[Mapping[str, Any]] = []
        for row, rng in enumerate(while_wanted(draws.of("map").generators())):
            record = function({name: column[row] for name, column in columns.items()}, rng)
            if not isinstance(record, Mapping):
                raise TypeError(f"map must return the record, a dict; got {type(record).__name__}")
            if records and record.keys() != records[0].keys():
                raise ValueError(
                    f"map gave record {ids[0]} the keys {list(records[0])}, "
                    f"and record {ids[row]} the keys {list(record)}"
                )
            records.append(record)
        mapped: dict[str, Column] = {}
        for name in records[0]:
            values = [record[name] for record in records]
            mapped[name] = (
                values if isinstance(columns.get(name), list) else self._collated(name, values, ids)
            )
        return mapped

    def _collated(self, name: str, values: list[Any], ids: np.ndarray) -> Column:
        """Stack what the user's code made of a stacked column, if that is numbers."""
        if not isinstance(values[0], torch.Tensor | np.ndarray | np.number | np.bool_ | int | float):
            return values
        tensors = [
            v if isinstance(v, torch.Tensor) else torch.from_numpy(np.array(v, order="C")) for v in values
        ]
        for row, tensor in enumerate(tensors):
            if tensor.shape != tensors[0].shape:
                raise ValueError(
                    f"column {name!r} is stacked, but record {ids[0]} became {tuple(tensors[0].shape)} and "
                    f"record {ids[row]} {tuple(tensor.shape)}; give them one shape, or wrap each in a list"
                )
        if isinstance(self.schema.get(name), Image) and tensors[0].ndim == 3:
            return (
                torch.stack([tensor.permute(1, 2, 0) for tensor in tensors]).contiguous().permute(0, 3, 1, 2)
            )
        return torch.stack(tensors)


def _is_stacked(value: Canvas | Column) -> bool:
    return value.size is not None if isinstance(value, Canvas) else isinstance(value, torch.Tensor)


def _finished(value: Canvas | Column, output: Output) -> Column:
    return value.finish(output) if isinstance(value, Canvas) else value


def _check_chain(name: str, chain: list[Transform], columns: set[str]) -> None:
    for position, step in enumerate(chain):
        if isinstance(step, type) and issubclass(step, ImageTransform | Normalize | Pad):
            raise TypeError(
                f"transforms[{name!r}] holds the class {step.__name__}; call it: {step.__name__}(...)"
            )
        if not isinstance(step, ImageTransform | Normalize | Pad) and not callable(step):
            raise TypeError(f"transforms[{name!r}] holds {step!r}, which is neither a transform nor callable")
        if isinstance(step, RandomResizedCrop) and step.report is not None:
            if step.report in columns:
                raise ValueError(f"report={step.report!r} is the name of another column; choose a new one")
            columns.add(step.report)
            if not all(isinstance(s, RandomHorizontalFlip | ColorJitter | Cutout) for s in chain[:position]):
                raise ValueError(
                    "a reported box lies in the upright image, so only flips, ColorJitter and Cutout may "
                    "come before that crop"
                )
