"""Walks a pipeline, keeping track of what its images would be at each step: PIL, uint8, or scaled floats."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image
import torch

from tensoryard import transforms as T
from tensoryard.conversion._known import COLOUR, Inputs, known_name, native_step

_TO_UINT8 = {"PILToTensor", "ToImage", "timm.MaybePILToTensor", "timm.ToNumpy"}
_TO_DTYPE = {"ToDtype", "ConvertImageDtype"}
_TO_FLOAT = {"ToTensor", "timm.MaybeToTensor", "timm.ToTensor"}
_WITHOUT_EFFECT = {"Identity", "RGB", "ToPureTensor"}


def convert(pipeline: Any) -> T.Compose:
    """Native steps for a torchvision (v1 or v2) or timm pipeline, one step of one, or a list of steps.

    They draw from the same distributions, and give the same dtype and scale; where the pipeline would give a
    PIL image, they give a uint8 tensor. The draws come from the loader's seed, not from a global generator.

    A step that is not known stays a Python step, and one warning names all such. It gets what it would have
    got: a PIL image until the pipeline makes a tensor. If it is the last to set the size, its results are
    stacked, as a DataLoader would stack them.

    Example:
        steps = convert(timm.data.create_transform(224, is_training=True, auto_augment="rand-m9-mstd0.5"))
        loader = ty.Loader("imagenet/train", 128, order="random", transforms={"image": steps})
    """
    given = list(_flat(pipeline))
    names = {known_name(step) for step in given}
    takes_tensors = bool(names & _TO_DTYPE) and not names & (_TO_UINT8 | _TO_FLOAT)
    walk = _Walk(is_pil=not takes_tensors, unknown=[])
    steps = walk.through(given)
    if walk.unknown:
        warnings.warn(
            f"convert leaves these as Python steps, which run for each sample and are slower: "
            f"{', '.join(dict.fromkeys(walk.unknown))}",
            stacklevel=2,
        )
    return T.Compose([*steps, T.Stack()] if _python_sets_the_size(steps) else steps)


def _flat(pipeline: Any) -> Iterator[Any]:
    if known_name(pipeline) == "Compose":
        pipeline = pipeline.transforms
    elif known_name(pipeline) == "ImageClassification" and pipeline.antialias:  # A model's own preset.
        resize = T.Resize(pipeline.resize_size, interpolation=pipeline.interpolation)
        pipeline = [resize, T.CenterCrop(pipeline.crop_size), T.Normalize(pipeline.mean, pipeline.std)]
    if isinstance(pipeline, list | tuple | T.Compose) or type(pipeline) in (
        torch.nn.Sequential,
        torch.nn.ModuleList,
    ):
        for step in pipeline:
            yield from _flat(step)
    elif isinstance(pipeline, type) or not (callable(pipeline) or isinstance(pipeline, T.Transform)):
        raise TypeError(f"convert takes a transform, or a Compose or list of them; got {pipeline!r}")
    else:
        yield pipeline


def _python_sets_the_size(steps: Sequence[T.Step]) -> bool:
    """Whether a Python step comes after the last step that resizes, and that one left the size open."""
    after_python = False
    for step in reversed(steps):
        if isinstance(step, T.RandomResizedCrop | T.RandomCrop | T.CenterCrop):
            return False
        if isinstance(step, T.Resize | T.RandomResize | T.RandomShortestSize | T.ScaleJitter):
            return after_python and np.size(getattr(step, "size", 1)) != 2
        after_python |= isinstance(step, PythonSteps)
    return after_python


@dataclass(frozen=True)
class PythonSteps:
    """Neighbouring steps that stay in Python. They pass each other whatever they like."""

    steps: tuple[Any, ...]
    wants_pil: bool

    @property
    def __name__(self) -> str:
        return ", ".join(map(_name_of, self.steps))

    def __call__(self, image: Any) -> Any:
        if isinstance(image, torch.Tensor):
            as_pil = self.wants_pil and image.dtype == torch.uint8 and image.ndim == 3
            image = (
                PIL.Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy())
                if as_pil
                else image.contiguous()
            )
        for step in self.steps:
            image = step(image)
        if isinstance(image, PIL.Image.Image | np.ndarray) and (
            self.wants_pil or isinstance(image, PIL.Image.Image)
        ):
            return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)
        return image


def _name_of(step: Any) -> str:
    return getattr(step, "__name__", type(step).__name__)


@dataclass
class _Walk:
    """The images stay uint8 for as long as they can, even where the pipeline has made them floats."""

    is_pil: bool
    unknown: list[str]
    put_off: T.Normalize | None = None  # A conversion to floats that is still to come.
    is_float: bool = False  # Ours really are floats.
    is_grey: bool = False  # They have one channel, which the colour kernels do not take.
    steps: list[T.Step] = dataclasses.field(default_factory=list)

    def through(self, given: Sequence[Any]) -> list[T.Step]:
        for step in given:
            if isinstance(step, T.Transform):
                self._convert_now()
                self.steps.append(step)
                if isinstance(step, T.Normalize):
                    self.is_pil, self.is_float = False, True
            elif not (self._conversion(step) or self._policy(step) or self._native(step)):
                self._python(step)
        self._convert_now()
        return self.steps

    def _convert_now(self) -> None:
        if self.put_off is not None:
            self.steps.append(self.put_off)
            self.put_off, self.is_float = None, True

    def _conversion(self, step: Any) -> bool:
        name = known_name(step)
        if name in _TO_FLOAT and not (self.put_off or self.is_float):
            self._to_float(getattr(step, "dtype", torch.float32), scale=name != "timm.ToTensor")
        elif name in _TO_DTYPE and isinstance(step.dtype, torch.dtype):
            return self._to_dtype(step.dtype, scale=getattr(step, "scale", True))
        elif name == "Normalize":
            self._normalize(np.ravel(step.mean), np.ravel(step.std))
        elif name == "ToPILImage" and step.mode in (None, "RGB") and not self.is_float:
            if self.put_off is not None and self.put_off.std != 1:
                return False
            self.is_pil, self.put_off = True, None
        elif name in _TO_UINT8 | _TO_FLOAT:
            self.is_pil = False
        else:
            return name in _WITHOUT_EFFECT and not (name == "RGB" and self.is_grey)
        return True

    def _to_float(self, dtype: torch.dtype, scale: bool) -> None:
        self.is_pil, self.put_off = False, T.Normalize(0, 1 if scale else 1 / 255, dtype)

    def _to_dtype(self, dtype: torch.dtype, scale: bool) -> bool:
        if self.is_pil:
            return False
        if not dtype.is_floating_point:
            return dtype == torch.uint8 and not (self.put_off or self.is_float)
        if self.put_off is not None:
            self.put_off = dataclasses.replace(self.put_off, dtype=dtype)
        elif not self.is_float:
            self._to_float(dtype, scale)
        elif self.steps and isinstance(last := self.steps[-1], T.Normalize):
            self.steps[-1] = dataclasses.replace(last, dtype=dtype)
        else:
            return False
        return True

    def _normalize(self, mean: np.ndarray, std: np.ndarray) -> None:
        put_off = self.put_off or T.Normalize(0, 1)
        scaled = [tuple((each.astype(np.float64) * put_off.std).tolist()) for each in (mean, std)]  # type: ignore[operator]
        self.steps.append(T.Normalize(scaled[0], scaled[1], put_off.dtype))
        self.is_pil, self.put_off, self.is_float = False, None, True

    def _native(self, step: Any) -> bool:
        if (self.is_float or self.is_grey) and known_name(step) in COLOUR:
            return False
        # How many of our levels make one of the pipeline's units.
        unit = 1 if self.put_off is None else round(255 * self.put_off.std)  # type: ignore[operator, arg-type]
        native = native_step(step, Inputs(self.is_pil, unit))
        if (
            native is None
            and self.put_off is not None
            and known_name(step) in ("RandomErasing", "timm.RandomErasing")
        ):
            self._convert_now()  # Noise needs floats.
            return self._native(step)
        if native is not None:
            self.steps.append(native)
        return native is not None

    def _policy(self, step: Any) -> bool:
        name = known_name(step)
        if name not in ("RandomApply", "RandomChoice"):
            return False
        branches, unknown = [], list[str]()
        for branch in [step.transforms] if name == "RandomApply" else step.transforms:
            inner = _Walk(self.is_pil, unknown, self.put_off, self.is_float, self.is_grey)
            for each in _flat(branch):
                if known_name(each) not in _WITHOUT_EFFECT and not (
                    inner._policy(each) or inner._native(each)
                ):
                    inner._python(each)
                if known_name(each) in _TO_UINT8 | _TO_FLOAT | _TO_DTYPE or inner.put_off is not self.put_off:
                    return False  # The branches would end in different types.
            branches.append(T.Compose(inner.steps))
        if any(branch.transforms for branch in branches):
            is_apply = name == "RandomApply"
            self.steps.append(
                T.RandomApply(branches[0].transforms, step.p)
                if is_apply
                else T.RandomChoice(branches, step.p)
            )
        self.unknown += unknown
        return True

    def _python(self, step: Any) -> None:
        self._convert_now()
        self.unknown.append(_name_of(step))
        if self.steps and isinstance(last := self.steps[-1], PythonSteps) and last.wants_pil == self.is_pil:
            self.steps[-1] = PythonSteps((*last.steps, step), self.is_pil)
        else:
            self.steps.append(PythonSteps((step,), self.is_pil))
        # A conversion that had to stay in Python.
        if known_name(step) in _TO_DTYPE and not self.is_pil:
            self.is_float = step.dtype != torch.uint8
        elif known_name(step) == "ToPILImage":
            self.is_pil, self.is_float = True, False
        elif known_name(step) == "Grayscale":
            self.is_grey = step.num_output_channels == 1
