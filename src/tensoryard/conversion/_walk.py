"""Walks a pipeline, knowing at each step what its images would be, and collects our steps for it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np
import torch

from tensoryard import transforms as T
from tensoryard.conversion._by_type import by_type
from tensoryard.conversion._images import Images
from tensoryard.conversion._known import COLOUR, Inputs, native_step
from tensoryard.conversion._names import (
    TO_DTYPE,
    TO_FLOAT_TENSOR,
    TO_TENSOR,
    WITHOUT_EFFECT,
    flat,
    keeps_places,
    keeps_type,
    known_name,
    name_of,
)
from tensoryard.conversion._python import AsWritten, GivingTensors
from tensoryard.conversion._steps import ByResult, OnTensors, first_channel, with_channel
from tensoryard.format import dtype_of


class ToFloats(T.Normalize):
    """A conversion from uint8, which must not be used for a column of another dtype."""


def takes_pil(steps: Sequence[Any], otherwise: bool) -> bool:
    """Whether a pipeline was written for PIL images, going by the first step that shows it."""
    names = [known_name(step) or "" for step in steps]
    for name in names:
        if name in TO_TENSOR | TO_FLOAT_TENSOR or name == "ToPILImage":
            return name != "ToPILImage"
    if TO_DTYPE.intersection(names):
        return False
    return otherwise or any(name.startswith("timm.") and name != "timm.RandomErasing" for name in names)


@dataclass
class Walk:
    """Our images stay uint8 RGB for as long as they can, since the kernels are fastest on that.

    So two changes are put off: that to floats, and that to one grey channel.
    """

    images: Images | None  # What the original pipeline has here; None after code whose result is unknown.
    is_pil: bool = False  # Where `images` is None: whether the pipeline has yet to make a tensor.
    to_floats: T.Normalize | None = None
    to_grey: bool = False
    steps: list[T.Step] = dataclasses.field(default_factory=list)
    in_python: list[str] = dataclasses.field(default_factory=list)  # The names of those that stay there.
    assumes_rgb: bool = False  # A Normalize for one channel has met the column's own three.

    def through(self, given: Sequence[Any], is_pil: bool) -> None:
        """Take the steps of one pipeline. With `is_pil`, it starts with PIL images, if they can be such."""
        self.is_pil = is_pil
        if self.images is not None:
            self._begin(self.images, given, is_pil)
        at = 0
        while at < len(given):
            if isinstance(given[at], T.Transform):
                self.ours(given[at])
            elif not self._known(given[at]):
                rest = list(takewhile(lambda step: not isinstance(step, T.Transform), given[at:]))
                self._own_code(rest)
                at += len(rest) - 1
            at += 1
        self.catch_up()

    def ours(self, step: T.Step) -> None:
        """Take a step of ours, or a function that was given to the loader by itself."""
        self.catch_up()
        if isinstance(step, ToFloats) and self.images is not None and self.images.dtype != torch.uint8:
            raise ValueError(
                "these steps were taken out of what convert gave, and so are for uint8 images only; give the "
                "loader convert's result whole, or the pipeline itself"
            )
        self.steps.append(step)
        if self.images is not None and isinstance(step, T.Normalize):
            self.images = Images(
                dtype_of(step.dtype).in_torch, self.images.channels, is_flat=self.images.is_flat
            )
        elif not _keeps_images(step):
            self.is_pil = self._has_pil
            self.images = None

    def catch_up(self) -> None:
        """Make the changes that were put off."""
        if self.to_floats is not None:
            self.steps.append(self.to_floats)
        if self.to_grey:
            self.steps.append(OnTensors(first_channel, "Grayscale"))
        self.to_floats, self.to_grey = None, False

    @property
    def _has_pil(self) -> bool:
        return self.is_pil if self.images is None else self.images.is_pil

    def _begin(self, images: Images, given: Sequence[Any], is_pil: bool) -> None:
        if images.is_flat and (takes_pil(given, False) or "ToPILImage" in map(known_name, given)):
            self.steps.append(OnTensors(with_channel, "ToTensor"))
            images = replace(images, is_flat=False)
        self.images = replace(images, is_pil=is_pil and images.dtype in (torch.uint8, None))

    def _known(self, step: Any) -> bool:
        """Take a step whose result's type we know, natively if we can."""
        if self.images is None:
            return False
        name = known_name(step)
        if name in WITHOUT_EFFECT:
            return True
        if name in TO_TENSOR | TO_FLOAT_TENSOR:
            self._to_tensor(step, self.images)
        elif name in TO_DTYPE:
            self._to_dtype(step, self.images)
        elif name == "Normalize":
            self._normalize(step, self.images)
        elif name in ("Grayscale", "RGB"):
            self._to_channels(step, self.images, getattr(step, "num_output_channels", 3))
        elif name == "ToPILImage":
            return self._to_pil(step, self.images)
        elif not (self._policy(step) or self._native(step, self.images)):
            if not keeps_type(step):
                return False
            self._as_written(step, self.images)
        return True

    # Changes of type.

    def _to_tensor(self, step: Any, images: Images) -> None:
        self.images = images = replace(images, is_pil=False)
        if known_name(step) in TO_TENSOR or images.is_float:
            return
        dtype, scale = getattr(step, "dtype", torch.float32), known_name(step) != "timm.ToTensor"
        # torchvision's ToTensor leaves other integers as they are.
        if not scale or images.dtype in (torch.uint8, None):
            self._cast(images, dtype, scale)

    def _to_dtype(self, step: Any, images: Images) -> None:
        dtype = by_type(step.dtype, is_pil=False) if isinstance(step.dtype, dict) else step.dtype
        if dtype is not None and dtype != images.dtype and not images.is_pil:  # It passes PIL images by.
            self._cast(images, dtype, getattr(step, "scale", True))

    def _cast(self, images: Images, dtype: torch.dtype, scale: bool) -> None:
        last = self.steps[-1] if self.steps else None
        if dtype.is_floating_point and images.dtype == torch.uint8:
            self.to_floats = ToFloats(0, 1 if scale else 1 / 255, dtype)
        elif dtype.is_floating_point and self.to_floats is not None:
            self.to_floats = replace(self.to_floats, dtype=dtype)
        elif dtype.is_floating_point and scale and images.is_stored:
            self.steps.append(T.Normalize(0, 1, dtype))
        elif dtype.is_floating_point and isinstance(last, T.Normalize):
            self.steps[-1] = replace(last, dtype=dtype)
        else:
            from torchvision.transforms.v2.functional import to_dtype  # timm needs torchvision too.

            self.catch_up()
            self.steps.append(
                OnTensors(functools.partial(to_dtype, dtype=dtype, scale=scale), "ToDtype", True)
            )
        self.images = Images(dtype, images.channels, is_flat=images.is_flat)

    def _normalize(self, step: Any, images: Images) -> None:
        if images.dtype is None:
            return self._as_written(step, images)
        if not images.is_float:
            raise ValueError(
                f"torchvision's Normalize takes floats, and here it would get {images.dtype}; put "
                "v2.ToDtype(torch.float32, scale=True) before it"
            )
        mean, std = (np.ravel(each).astype(np.float64) for each in (step.mean, step.std))
        if self.to_grey and mean.size * std.size > 1:
            return self._as_written(step, images)
        self.assumes_rgb |= mean.size == std.size == 1 and images.channels == 3
        scaling = self.to_floats
        if scaling is None and self.steps and self.steps[-1] == T.Normalize(0, 1, images.dtype):
            scaling = self.steps.pop()  # type: ignore[assignment]
        unit, kind = (1, T.Normalize) if scaling is None else (scaling.std, type(scaling))
        self.steps.append(kind(tuple((mean * unit).tolist()), tuple((std * unit).tolist()), images.dtype))
        self.to_floats = None

    def _to_channels(self, step: Any, images: Images, channels: int) -> None:
        if known_name(step) == "RGB" and images.channels == 3:
            return
        if not self._has_rgb(images):
            self._as_written(step, images)
        else:
            self.steps += [T.RandomGrayscale(1)] if images.channels == 3 else []
            self.to_grey = channels == 1
        self.images = replace(images, channels=channels)

    def _to_pil(self, step: Any, images: Images) -> bool:
        has_levels = images.dtype == torch.uint8 or (self.to_floats is not None and self.to_floats.std == 1)
        if not has_levels or (step.mode, images.channels) not in ((None, 1), (None, 3), ("L", 1), ("RGB", 3)):
            return False
        self.images, self.to_floats = Images(torch.uint8, images.channels, is_pil=True), None
        return True

    # Steps that keep the type.

    def _has_rgb(self, images: Images) -> bool:
        """Whether our images are still uint8 RGB, which the original's may not be."""
        is_uint8 = images.dtype == torch.uint8 or self.to_floats is not None
        return is_uint8 and (images.channels == 3 or self.to_grey)

    def _native(self, step: Any, images: Images) -> bool:
        name = known_name(step)
        # How many of our levels make one of the pipeline's units.
        unit = 1 if self.to_floats is None else round(255 * self.to_floats.std)  # type: ignore[operator, arg-type]
        is_unscaled = self.to_floats is not None and unit == 1  # Their colour steps would take 1 for white.
        if name in COLOUR and (is_unscaled or not self._has_rgb(images)):
            return False
        native = native_step(step, Inputs(images.is_pil, unit))
        if native is None and self.to_floats is not None and name in ("RandomErasing", "timm.RandomErasing"):
            self.catch_up()  # Noise needs floats.
            return self._native(step, images)
        if native is not None:
            self.steps.append(native)
        return native is not None

    def _policy(self, step: Any) -> bool:
        name = known_name(step)
        if name not in ("RandomApply", "RandomChoice"):
            return False
        branches, in_python = [], list[str]()
        for branch in [step.transforms] if name == "RandomApply" else step.transforms:
            inner = replace(self, steps=[], in_python=in_python)
            for each in flat(branch):
                if isinstance(each, T.Transform) and _keeps_images(each) and self.to_floats is None:
                    inner.steps.append(each)
                elif not inner._known(each):
                    return False
            if (inner.images, inner.to_floats, inner.to_grey) != (self.images, self.to_floats, self.to_grey):
                return False  # The branches would end in different types.
            branches.append(T.Compose(inner.steps))
            self.assumes_rgb |= inner.assumes_rgb
        self.in_python += in_python
        if name == "RandomChoice" and any(branch.transforms for branch in branches):
            self.steps.append(T.RandomChoice(branches, step.p))
        elif branches[0].transforms:
            self.steps.append(T.RandomApply(branches[0].transforms, step.p))
        return True

    def _as_written(self, step: Any, images: Images) -> None:
        self.catch_up()
        self.in_python.append(name_of(step))
        function = GivingTensors((step,), images.is_pil)
        self.steps.append(T.PixelsOnly(function) if keeps_places(step) else function)

    # The user's own code.

    def _own_code(self, given: Sequence[Any]) -> None:
        """The user's code may give anything, so the steps after it are converted when we see what it gave."""
        self.catch_up()
        is_pil = self._has_pil
        count = 0 if self.images is None else 1  # With known images, the first step is what we cannot follow.
        self.steps.append(_by_result(given[:count], given[count:], is_pil))
        self.in_python += [name_of(step) for step in given if _is_own_code(step)]
        self.images, self.is_pil = None, is_pil and not takes_pil(given, False)


def _is_own_code(step: Any) -> bool:
    """Whether we cannot tell what a step makes of an RGB image."""
    walks = Walk(Images(torch.uint8, 3, is_pil=True)), Walk(Images(torch.float32, 3))
    return known_name(step) != "Normalize" and not any(walk._known(step) for walk in walks)


def _by_result(first: Sequence[Any], later: Sequence[Any], is_pil: bool) -> ByResult:
    """The steps `first` run in Python, and so does any own code that `later` begins with."""
    own_code = list(takewhile(_is_own_code, later))
    in_python, rest = AsWritten((*first, *own_code), is_pil), later[len(own_code) :]
    return ByResult(in_python, rest, _steps_for, all(map(keeps_places, [*first, *later])))


def _steps_for(given: Sequence[Any], images: Images | None, is_pil: bool) -> list[T.Step]:
    if images is None:
        return [_by_result(given[:1], given[1:], is_pil)]
    walk = Walk(images)
    walk.through(given, images.is_pil)
    return walk.steps


def _keeps_images(step: T.Step) -> bool:
    """Whether a step of ours gives the dtype and channels that it got."""
    if isinstance(step, T.RandomApply | T.RandomChoice):
        return all(map(_keeps_images, flat(step.transforms)))
    return isinstance(step, T.ColumnTransform) and not (step.runs_python or step.makes_floats)
