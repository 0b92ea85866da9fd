"""One program that runs on FFCV and on the adapter: only the name of the package differs.

`python -m tests.compat.ffcv_program`, where FFCV is installed, records what FFCV gives in ffcv-1.0.2.npz.
The tests compare the adapter with that, and `python -m benchmarks ffcv_adapter` with a live FFCV.
"""

import importlib
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import PIL.Image
import torch

from tests.compat import ffcv_custom

ADAPTER = "tensoryard.compat.ffcv"
RECORDING = Path(__file__).with_name("ffcv-1.0.2.npz")
COUNT, BATCH = 7, 3
MEAN, STD = np.array([125.3, 123.0, 113.9]), np.array([51.6, 50.8, 51.3])
IMPORTS = {
    "": "DatasetWriter",
    ".writer": "DatasetWriter",
    ".loader": "Loader OrderOption",
    ".loader.loader": "ORDER_MAP ORDER_TYPE Loader OrderOption",
    ".loader.epoch_iterator": "EpochIterator",
    ".reader": "Reader",
    ".memory_managers": "OSCacheManager ProcessCacheManager",
    ".memory_managers.os_cache": "OSCacheManager",
    ".memory_managers.process_cache": "ProcessCacheManager",
    ".fields": "Field BytesField FloatField IntField JSONField NDArrayField RGBImageField TorchTensorField",
    ".fields.base": "ARG_TYPE Field",
    ".fields.basics": "FloatDecoder FloatField IntDecoder IntField",
    ".fields.bytes": "BytesDecoder BytesField",
    ".fields.json": "JSONField",
    ".fields.ndarray": "NDArrayDecoder NDArrayField TorchTensorField",
    ".fields.rgb_image": "CenterCropRGBImageDecoder RandomResizedCropRGBImageDecoder RGBImageField "
    "ResizedCropRGBImageDecoder SimpleRGBImageDecoder",
    ".fields.decoders": "BytesDecoder FloatDecoder IntDecoder NDArrayDecoder SimpleRGBImageDecoder "
    "CenterCropRGBImageDecoder RandomResizedCropRGBImageDecoder",
    ".pipeline": "Compiler PipelineSpec",
    ".pipeline.allocation_query": "AllocationQuery",
    ".pipeline.compiler": "Compiler",
    ".pipeline.operation": "AllocationQuery Operation State",
    ".pipeline.pipeline_spec": "PipelineSpec",
    ".pipeline.state": "State",
    ".transforms": "Convert Cutout ImageMixup LabelMixup MixupToOneHot ModuleWrapper NormalizeImage Poison "
    "RandomBrightness RandomContrast RandomHorizontalFlip RandomResizedCrop RandomSaturation RandomTranslate "
    "ReplaceLabel Squeeze ToDevice ToTensor ToTorchImage View",
    ".transforms.common": "Squeeze",
    ".transforms.ops": "Convert ToDevice ToTensor ToTorchImage View",
    ".transforms.module": "ModuleWrapper",
    ".transforms.normalize": "NormalizeImage",
    ".traversal_order": "QuasiRandom Random Sequential",
    ".traversal_order.base": "TraversalOrder",
    ".traversal_order.quasi_random": "QuasiRandom",
    ".traversal_order.random": "Random",
    ".traversal_order.sequential": "Sequential",
}


def imported(package):
    modules = [(importlib.import_module(package + module), names) for module, names in IMPORTS.items()]
    return SimpleNamespace(**{n: getattr(module, n) for module, names in modules for n in names.split()})


def pixels(number, height=16, width=16):
    """Smooth and different for each number, with no symmetry."""
    y, x = np.mgrid[:height, :width]
    return np.stack([20 + 3 * x + y + 9 * number, 240 - 4 * y - 5 * number, 60 + x + 2 * y], 2).astype(
        np.uint8
    )


class Standardize(torch.nn.Module):
    def forward(self, images):
        return (images - 128) / 64


def write(f, folder):
    datasets = {
        "small": (
            {"image": f.RGBImageField(), "label": f.IntField()},
            [(PIL.Image.fromarray(pixels(n)), n) for n in range(COUNT)],
        ),
        "photos": (
            {"image": f.RGBImageField("smart", 36, 3000, 95), "label": f.IntField()},
            [(pixels(n, 24 + 3 * n, 41 - n), n) for n in range(COUNT)],
        ),
        "shrunk": (
            {"image": f.RGBImageField("jpg", max_resolution=20)},
            [(pixels(n, 29, 41),) for n in range(COUNT)],
        ),
        "others": (
            {
                "float": f.FloatField(),
                "array": f.NDArrayField(np.dtype("float32"), (2, 3)),
                "tensor": f.TorchTensorField(torch.int16, (4,)),
                "bytes": f.BytesField(),
                "json": f.JSONField(),
            },
            [
                (
                    n / 3,
                    np.arange(6, dtype=np.float32).reshape(2, 3) * n,
                    torch.arange(4, dtype=torch.int16) - n,
                    np.arange(n + 1, dtype=np.uint8),
                    {"name": "é" * n, 3: [n, None]},
                )
                for n in range(COUNT)
            ],
        ),
        **ffcv_custom.datasets(f, pixels, COUNT),
    }
    for name, (fields, samples) in datasets.items():
        f.DatasetWriter(str(folder / f"{name}.beton"), fields, num_workers=1).from_indexed_dataset(samples)
    subset = f.DatasetWriter(str(folder / "subset.beton"), datasets["small"][0], num_workers=1)
    subset.from_indexed_dataset(datasets["small"][1], indices=[5, 1, 5, 2])


def cases(f, folder, with_sparse=True):
    """(name, loader). A name ends with what must agree: "exact" values, "close" ones, or only the "shape"."""

    def loader(name, image=(), label=(), more=None, **options):
        pipelines = {key: list(steps) for key, steps in {"image": image, "label": label}.items() if steps}
        options = {"drop_last": False, "pipelines": pipelines | (more or {})} | options
        return f.Loader(str(folder / f"{name}.beton"), BATCH, num_workers=1, **options)

    def labels():
        return [f.IntDecoder(), f.ToTensor(), f.ToDevice(torch.device("cpu")), f.Squeeze()]

    def small(*steps, **options):
        return loader("small", [f.SimpleRGBImageDecoder(), *steps], **options)

    yield "defaults, exact", f.Loader(str(folder / "small.beton"), BATCH)
    yield "written subset, exact", loader("subset")
    yield "indices and a dropped field, exact", loader("small", more={"image": None}, indices=[6, 0, 0, 3])
    yield "filter, exact", loader("small").filter("label", lambda label: label % 2 == 1)
    yield "other fields, exact", loader("others", more={"bytes": None, "json": None})
    yield "bytes and JSON, shape", loader("others", more={"float": None, "array": None, "tensor": None})
    yield "NumPy without ToTensor, exact", small(f.RandomHorizontalFlip(1.0), label=[f.IntDecoder()])
    yield (
        "implied decoder, exact",
        loader("small", [f.ToTensor(), f.ToTorchImage(channels_last=False)], labels()),
    )
    yield "shrunk JPEG, close", loader("shrunk")
    for kind in (np.float32, np.float16):
        steps = [f.NormalizeImage(MEAN, STD, kind), f.ToTensor(), f.ToTorchImage()]
        yield f"normalized {kind.__name__}, exact", small(*steps)
    yield "view, exact", small(f.NormalizeImage(MEAN, STD, np.float16), f.ToTensor(), f.View(torch.float16))
    yield "whole cutout, exact", small(f.Cutout(16, (1, 2, 3)), f.ToTensor())
    poison = f.Poison(pixels(9), np.tril(np.full((16, 16), 0.25)), [4, 1], clamp=(0, 200))
    yield "by id, exact", small(poison, f.ToTensor(), label=[f.IntDecoder(), f.ReplaceLabel([4, 1], 9)])
    flip = f.RandomHorizontalFlip(1.0)
    branches = {
        "copy": f.PipelineSpec("image", f.SimpleRGBImageDecoder(), [f.ToTensor()]),
        "branch": f.PipelineSpec(flip, transforms=[f.RandomHorizontalFlip(1.0), f.ToTensor()]),
    }
    yield "branches, exact", small(flip, f.ToTensor(), more=branches)
    yield "central pixels, exact", loader("small", [f.CenterCropRGBImageDecoder((9, 9), 0.6), f.ToTensor()])
    yield (
        "central crop, close",
        loader("photos", [f.CenterCropRGBImageDecoder((12, 14), 0.875), f.ToTensor()]),
    )
    yield "whole random crop, close", small(f.RandomResizedCrop((1.0, 1.0), (1.0, 1.0), 8), f.ToTensor())
    colours = [kind(0.5) for kind in (f.RandomBrightness, f.RandomContrast, f.RandomSaturation)]
    yield "colours, shape", small(*colours, f.ToTensor())
    mixed = [f.IntDecoder(), f.LabelMixup(0.4, False), f.ToTensor()]
    yield "mixup, shape", small(f.ImageMixup(0.4, False), f.ToTensor(), label=mixed)
    one_hot = [f.IntDecoder(), f.LabelMixup(0.4, True), f.ToTensor(), f.MixupToOneHot(10)]
    yield "one-hot mixup, shape", loader("small", label=one_hot)

    def cifar_ending():
        return [
            f.ToTensor(),
            f.ToDevice(torch.device("cpu")),
            f.ToTorchImage(),
            f.Convert(torch.float16),
            Standardize(),
        ]

    yield "CIFAR test, exact", small(*cifar_ending(), label=labels())
    augment = [f.RandomHorizontalFlip(), f.RandomTranslate(2, (125, 122, 113)), f.Cutout(4, (125, 122, 113))]
    yield (
        "CIFAR training, shape",
        small(*augment, *cifar_ending(), label=labels(), order=f.OrderOption.RANDOM, drop_last=True),
    )
    decoder = f.RandomResizedCropRGBImageDecoder((8, 8))
    steps = [
        decoder,
        f.RandomHorizontalFlip(),
        f.NormalizeImage(MEAN, STD, np.float16),
        f.ToTensor(),
        f.ToTorchImage(),
    ]
    imagenet = loader(
        "photos", steps, labels(), order=f.OrderOption.QUASI_RANDOM, os_cache=False, drop_last=True
    )
    yield "ImageNet training, shape", imagenet
    decoder.output_size = (12, 12)
    yield "ImageNet training at a larger size, shape", imagenet
    yield from ffcv_custom.cases(f, loader, with_sparse)


def what_readers_tell(f, folder):
    for name in ("small", "photos", "others"):
        reader = f.Reader(str(folder / f"{name}.beton"))
        handlers = {
            field: (
                type(each).__name__,
                [int(n) for n in getattr(each, "shape", ())],
                getattr(each, "dtype", None),
            )
            for field, each in reader.handlers.items()
        }
        counts = [int(n) for n in (reader.num_samples, reader.num_fields, len(reader.alloc_table))]
        yield (
            f"{name}/reader",
            np.array(repr([handlers, counts, reader.metadata.dtype, reader.alloc_table.dtype])),
        )
        for number, field in enumerate(reader.field_names):
            entries = reader.metadata[f"f{number}"]
            for key in {"mode", "width", "height", "size"} & set(entries.dtype.names or ()):
                yield f"{name}/{field}/{key}", entries[key]
            if field in ("label", "float"):
                yield f"{name}/{field}", entries
    manager = f.OSCacheManager(reader)
    read, context = manager.compile_reader(), manager.schedule_epoch(np.arange(COUNT))
    with context:
        data = [
            (int(sample), read(address, context.state).tobytes()) for sample, address, _ in reader.alloc_table
        ]
    yield "others/allocations", np.array(repr(sorted(data)))


def observe(package, folder, written=False):
    """{"case/batch/output": values}, and under "case/form" everything else that a caller can tell.

    With `written`, the folder has FFCV's files, of which the adapter cannot read the field from scratch.
    """
    f, seen = imported(package), {}
    if not written:
        write(f, folder)
    for name, loader in cases(f, folder, with_sparse=not written):
        form = [len(loader)]
        for number, batch in enumerate(loader):
            for output, value in enumerate(batch):
                array = np.asarray(value)
                form.append(
                    (type(batch), type(value), str(value.dtype), array.shape, array.flags.c_contiguous)
                )
                if not name.endswith("shape"):
                    seen[f"{name}/{number}/{output}"] = array.copy()
            if name.startswith("bytes"):  # FFCV leaves what follows each value uncleared.
                sizes = range(number * BATCH + 1, COUNT + 1)
                form += [
                    [row[:size].tolist() for row, size in zip(batch[0], sizes)],
                    f.JSONField.unpack(batch[1]),
                ]
        seen[f"{name}/form"] = np.array(repr(form))
    return seen | dict(what_readers_tell(f, folder))


def differences(ours, theirs):
    """What does not agree, in words."""
    for key in sorted({*ours, *theirs}):
        if key not in ours or key not in theirs:
            yield f"{key}: only one has it"
        elif key.split("/")[0].endswith("close") and ours[key].shape == theirs[key].shape != ():
            if (error := np.abs(ours[key].astype(float) - theirs[key]).mean()) > 1.5:
                yield f"{key}: values differ by {error:.1f} on average"
        elif not np.array_equal(ours[key], theirs[key]):
            yield f"{key}: {ours[key]!s:.600} against {theirs[key]!s:.600}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        np.savez_compressed(RECORDING, **observe("ffcv", Path(scratch)))
