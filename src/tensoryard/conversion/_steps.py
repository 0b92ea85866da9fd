"""Two steps that only converted pipelines have."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from tensoryard import transforms as T
from tensoryard.conversion._images import Images, images_like
from tensoryard.conversion._python import AsWritten


@dataclass(frozen=True)
class OnTensors(T.ColumnTransform):
    """A function of (..., H, W) tensors, which gets a stacked column whole."""

    function: Callable[[torch.Tensor], torch.Tensor]
    stands_for: str
    changes_dtype: bool = False

    @property
    def name(self) -> str:
        return self.stands_for

    @property
    def makes_floats(self) -> bool:
        return self.changes_dtype

    def apply(self, draft: T.Draft, context: T.Context) -> None:
        column = draft.decoded(context.output)
        draft.values = list(map(self.function, column)) if isinstance(column, list) else self.function(column)


def with_channel(images: torch.Tensor) -> torch.Tensor:
    return images.unsqueeze(-3)


def first_channel(images: torch.Tensor) -> torch.Tensor:
    return images[..., :1, :, :].clone(memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class ByResult(T.PerSample):
    """Runs the user's code, and then the steps that `rest` converts to for whatever that code gave."""

    function: AsWritten
    rest: Sequence[Any]
    convert: Callable[[Sequence[Any], Images | None, bool], list[T.Step]] = field(repr=False)
    keeps_places: bool
    _converted: dict[Images | None, list[T.ColumnTransform]] = field(default_factory=dict, repr=False)

    @property
    def moves(self) -> T.Moves:
        return T.Moves.NEVER if self.keeps_places else T.Moves.UNKNOWN

    def apply(self, draft: T.Draft, context: T.Context) -> None:
        super().apply(draft, context)
        results, rows_of = draft.decoded(context.output), defaultdict(list)
        kinds = [images_like(result) if self.rest else None for result in results]
        for row, kind in enumerate(kinds):
            rows_of[kind].append(row)
        draft.values = [
            result if self.rest and kind is None else self.function.as_tensor(result)
            for result, kind in zip(results, kinds)
        ]
        for kind, rows in rows_of.items() if self.rest else ():
            T.apply_to_rows(self._steps_for(kind), np.array(rows), draft, context.of("rest"))

    def _steps_for(self, images: Images | None) -> list[T.ColumnTransform]:
        if images not in self._converted:
            steps = self.convert(self.rest, images, self.function.is_pil)
            self._converted[images] = T.column_steps(steps, "the pipeline")
        return self._converted[images]
