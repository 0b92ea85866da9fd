"""The batches of an ImageFolder, from a `ty.Loader` over its files."""

from __future__ import annotations

import re
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate
from torch.utils.data._utils.pin_memory import pin_memory

from tensoryard import transforms as T
from tensoryard.compat.torch._epochs import Step, samplers_of
from tensoryard.compat.torch._files import table_of_files
from tensoryard.conversion import for_tensors
from tensoryard.errors import DecodeError
from tensoryard.image import Canvas
from tensoryard.loader import Loader

_SAMPLES_AT_A_TIME = 1 << 16  # A sampler may never end.
# The samplers of these do not look at what the training loop does.
_PASSIVE = ("accelerate", "builtins", "lightning", "numpy", "pytorch_lightning", "timm", "torch")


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
    if loader.worker_init_fn is not None and loader.num_workers:
        raise NotNative("worker_init_fn needs torch's workers; if it only sets seeds, leave it out")
    try:
        native = for_tensors(folder.transform)
    except ValueError as reason:
        raise NotNative(reason) from None
    is_passive = all(type(each).__module__.partition(".")[0] in _PASSIVE for each in samplers_of(loader)[1:])
    # Another sampler may follow the training, and so is read about as far ahead as torch would read it.
    count = _SAMPLES_AT_A_TIME // size if is_passive else loader.num_workers
    runs = _runs(loader, folder, native, max(count, 1), seed, steps)
    return _in_turn(loader, folder, runs, looks_ahead=count > 0)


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


def _runs(
    loader: DataLoader[Any], folder: _Folder, native: T.Compose, count: int, seed: int, steps: Iterator[Step]
) -> Iterator[Iterator[Any]]:
    """A started loader for each run of up to `count` steps of one size."""
    for first in steps:
        block = [first, *islice(steps, count - 1 - first.number % count)]
        for _, run in groupby(block, lambda step: len(step.indices)):
            own = list(run)
            yield _started(loader, folder, native, own, key=(seed, own[0].number // count), count=count)


def _started(
    loader: DataLoader[Any], folder: _Folder, native: T.Compose, steps: list[Step], key: Any, count: int
) -> Iterator[Any]:
    size, skipped = len(steps[0].indices), steps[0].number % count
    samples = [folder.sample_at(index) for step in steps for index in step.indices]
    # Draws go by a sample's place, so a run that a resume has shortened is filled up and skipped.
    paths, labels = zip(*samples[:1] * (skipped * size), *samples)
    is_plain = loader.collate_fn is default_collate and folder.target_transform is None
    ours = Loader(
        table_of_files(paths),
        size,
        seed=T.key_of(*key) >> 1,
        transforms={"image": [_Planar(), native, T.Stack()] if is_plain else [_Planar(), native]},
        batch_transforms=[]
        if is_plain
        else [partial(_collated, loader.collate_fn, folder.target_transform, labels)],
        workers=loader.num_workers or None,
        rank=0,
        world_size=1,
    )
    ours.skip(skipped)

    def finished(batch: Any) -> Any:
        if not is_plain:
            return batch["all"]
        return [batch["image"].contiguous(), default_collate([labels[row] for row in batch.ids.tolist()])]

    return map(finished, _naming_files(iter(ours), paths))


def _in_turn(
    loader: DataLoader[Any], folder: _Folder, runs: Iterator[Iterator[Any]], looks_ahead: bool
) -> Iterator[Any]:
    pins = loader.pin_memory and torch.cuda.is_available()
    if looks_ahead:  # The next run is under way while this one is handed out.
        runs = (run for run, _ in pairwise(chain(runs, [iter(())])))
    for batch in chain.from_iterable(runs):
        if not loader.num_workers and _folder_of(loader.dataset)[1:] != folder[1:]:
            raise RuntimeError("the dataset's transform was replaced in mid-epoch; do that between epochs")
        yield pin_memory(batch) if pins else batch


def _naming_files(batches: Iterator[Any], paths: Sequence[Any]) -> Iterator[Any]:
    try:
        yield from batches
    except DecodeError as error:
        named = re.sub(r"^record (\d+), field 'image'", lambda found: str(paths[int(found[1])]), str(error))
        raise DecodeError(named) from None


@dataclass(frozen=True)
class _Planar(T.ImageTransform):
    """Has the images written contiguously. Ours are usually channels last, on which `view` fails."""

    def draw(self, canvas: Canvas, draws: T.Draws) -> None:
        canvas.planar = True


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
