"""The batches of an ImageFolder, from a `ty.Loader` over its files."""

from __future__ import annotations

import re
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate
from torch.utils.data._utils.pin_memory import pin_memory

from tensoryard import transforms as T
from tensoryard.compat.torch._epochs import Step
from tensoryard.compat.torch._files import table_of_files
from tensoryard.conversion import for_tensors
from tensoryard.errors import DecodeError
from tensoryard.loader import Loader

_SAMPLES_AT_A_TIME = 1 << 16  # A sampler may never end.


class NotNative(Exception):
    """Says why."""


class _Folder(NamedTuple):
    sample_at: Callable[[int], tuple[Any, Any]]  # A path and its label.
    transform: Any
    target_transform: Any


def native_batches(loader: DataLoader[Any], seed: int, steps: Iterator[Step]) -> Iterator[Any]:
    """Raises `NotNative` before it takes a step."""
    folder, size = _folder_of(loader.dataset), getattr(loader.batch_sampler, "batch_size", None)
    if not isinstance(size, int):
        raise NotNative("its batch_sampler has no batch_size")
    try:
        native = for_tensors(folder.transform)
    except ValueError as reason:
        raise NotNative(reason) from None
    return _batches(loader, folder, native, max(_SAMPLES_AT_A_TIME // size, 1), seed, steps)


def _folder_of(dataset: Any) -> _Folder:
    if type(dataset) is Subset:
        inner = _folder_of(dataset.dataset)
        return inner._replace(sample_at=lambda index: inner.sample_at(dataset.indices[index]))
    if type(dataset) is ConcatDataset:
        return _joined(list(map(_folder_of, dataset.datasets)), [0, *dataset.cumulative_sizes])
    name = type(dataset).__module__, type(dataset).__name__
    if name == ("torchvision.datasets.folder", "ImageFolder"):
        module = sys.modules[name[0]]
        if dataset.loader not in (module.default_loader, module.pil_loader):
            raise NotNative("the ImageFolder has a loader of its own")
        return _Folder(dataset.samples.__getitem__, dataset.transform, dataset.target_transform)
    if name == ("timm.data.dataset", "ImageDataset") and type(dataset.reader).__name__ == "ReaderImageFolder":
        if (
            dataset.load_bytes
            or dataset.input_img_mode != "RGB"
            or getattr(dataset, "additional_features", 0)
        ):
            raise NotNative("the ImageDataset gives more or other than RGB images and labels")
        return _Folder(dataset.reader.samples.__getitem__, dataset.transform, dataset.target_transform)
    raise NotNative(f"a {name[1]} is not an ImageFolder of torchvision or timm")


def _joined(folders: list[_Folder], starts: list[int]) -> _Folder:
    if any(folder[1:] != folders[0][1:] for folder in folders):
        raise NotNative("the folders of the ConcatDataset do not share one transform object")

    def sample_at(index: int) -> tuple[Any, Any]:
        number = bisect_right(starts, index % starts[-1]) - 1
        return folders[number].sample_at(index % starts[-1] - starts[number])

    return folders[0]._replace(sample_at=sample_at)


def _batches(
    loader: DataLoader[Any], folder: _Folder, native: T.Compose, count: int, seed: int, steps: Iterator[Step]
) -> Iterator[Any]:
    """A loader for each run of up to `count` steps of one size. Draws go by the step, wherever it resumed."""
    pins = loader.pin_memory and torch.cuda.is_available()
    for (block, size), run in groupby(steps, lambda step: (step.number // count, len(step.indices))):
        own = list(run)
        samples = [folder.sample_at(index) for step in own for index in step.indices]
        skipped = own[0].number % count
        samples = samples[:1] * (skipped * size) + samples
        paths, labels = zip(*samples)
        is_plain = loader.collate_fn is default_collate and folder.target_transform is None
        collate = partial(_collated, loader.collate_fn, folder.target_transform)
        batches = Loader(
            table_of_files(paths),
            size,
            seed=T.key_of(seed, block) >> 1,
            transforms={"image": [native, *[T.Stack()] * is_plain]},
            batch_transforms=[_Contiguous()] if is_plain else [partial(collate, labels)],
            workers=loader.num_workers or None,
            rank=0,
            world_size=1,
        )
        batches.skip(skipped)
        for first, batch in zip(range(skipped * size, len(paths), size), _naming_files(batches, paths)):
            made = (
                [batch["image"], default_collate([*labels[first : first + size]])]
                if is_plain
                else batch["all"]
            )
            yield pin_memory(made) if pins else made


def _naming_files(batches: Loader, paths: Sequence[Any]) -> Iterator[Any]:
    try:
        yield from batches
    except DecodeError as error:
        named = re.sub(r"^record (\d+), field 'image'", lambda found: str(paths[int(found[1])]), str(error))
        raise DecodeError(named) from None


@dataclass(frozen=True)
class _Contiguous(T.BatchTransform):
    """Ours are channels last, on which `view` fails."""

    def apply(self, batch: Any, context: T.Context) -> Mapping[str, Any]:
        return {"image": batch["image"].contiguous()}


def _collated(
    collate: Callable[..., Any],
    target_transform: Any,
    labels: Sequence[Any],
    batch: Any,
    _: np.random.Generator,
) -> dict[str, Any]:
    targets = [labels[row] for row in batch.ids.tolist()]
    targets = targets if target_transform is None else list(map(target_transform, targets))
    return {"all": collate([(image.contiguous(), target) for image, target in zip(batch["image"], targets)])}
