"""FFCV and DALI, set up as their own documentation advises. They are imported only when used."""

import contextlib
import io

import numpy as np
import PIL.Image

from benchmarks.harness import Figure, median_seconds

WORKERS = 2


def drain(loader):
    """A callable that runs one epoch of `loader`."""
    return lambda: sum(1 for _ in loader)


def compared(recipe, loaders, targets, rounds=3):
    """Yields each loader's rate and our ratio to each peer, and returns the rates. Batches must be full."""
    # Ours goes last, since a peer's fork would make our recycled buffers copy-on-write for an epoch.
    seconds = median_seconds({name: drain(loader) for name, loader in reversed(loaders.items())}, rounds)
    rates = {name: len(loader) * loader.batch_size / seconds[name] for name, loader in loaders.items()}
    yield from (Figure(f"{recipe}: {name}", rate, "samples/s") for name, rate in rates.items())
    for peer in list(rates)[1:]:
        yield Figure(
            f"{recipe}: to {peer}", rates["tensoryard"] / rates[peer], "x", at_least=targets.get(peer)
        )
    return rates


class DecodedFolder:
    def __init__(self, root):
        self.paths = sorted(root.glob("*/*"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return np.asarray(PIL.Image.open(self.paths[index]).convert("RGB")), index


def write_beton(path, fields, dataset):
    from ffcv.writer import DatasetWriter

    with contextlib.redirect_stderr(io.StringIO()):  # Its progress bar.
        DatasetWriter(str(path), fields, page_size=1 << 24, num_workers=WORKERS).from_indexed_dataset(
            dataset, chunksize=8
        )
    return path


def write_image_beton(path, root, mode):
    from ffcv.fields import IntField, RGBImageField

    return write_beton(
        path, {"image": RGBImageField(write_mode=mode), "label": IntField()}, DecodedFolder(root)
    )


def ffcv_loader(path, batch_size, pipelines):
    from ffcv.loader import Loader, OrderOption

    return Loader(
        str(path), batch_size, WORKERS, order=OrderOption.RANDOM, pipelines=pipelines, drop_last=False
    )


def ffcv_images(path, batch_size, validation=False, normalize=None):
    from ffcv.fields.decoders import CenterCropRGBImageDecoder, RandomResizedCropRGBImageDecoder
    from ffcv.transforms import NormalizeImage, RandomHorizontalFlip, ToTensor, ToTorchImage

    if validation:
        steps = [CenterCropRGBImageDecoder((224, 224), 224 / 256)]
    else:
        steps = [RandomResizedCropRGBImageDecoder((224, 224)), RandomHorizontalFlip()]
    if normalize:
        steps.append(NormalizeImage(*(255 * np.array(values) for values in normalize), np.float32))
    return ffcv_loader(path, batch_size, {"image": [*steps, ToTensor(), ToTorchImage()]})


def dali_epoch(root, batch_size):
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=batch_size, num_threads=WORKERS, device_id=None)
    def training():
        files, labels = fn.readers.file(file_root=str(root), random_shuffle=True, name="files")
        crops = fn.decoders.image_random_crop(files, output_type=types.RGB, random_area=[0.08, 1.0])
        return fn.resize_crop_mirror(
            crops, size=(224, 224), crop=(224, 224), mirror=fn.random.coin_flip()
        ), labels

    return _dali_epoch(training(), batch_size)


def dali_simclr_epoch(root, batch_size, statistics):
    """Its colour twist is one matrix for all four kinds of jitter, which is less work than torchvision's."""
    from nvidia.dali import fn, pipeline_def, types

    def view(image):
        image = fn.random_resized_crop(image, size=(224, 224))
        if fn.random.coin_flip(probability=0.8, dtype=types.BOOL):
            factors = {
                name: fn.random.uniform(range=(0.2, 1.8)) for name in ("brightness", "contrast", "saturation")
            }
            image = fn.color_twist(image, hue=fn.random.uniform(range=(-72, 72)), **factors)
        if fn.random.coin_flip(probability=0.2, dtype=types.BOOL):
            image = fn.saturation(image, saturation=0.0)
        if fn.random.coin_flip(dtype=types.BOOL):
            image = fn.gaussian_blur(image, window_size=23, sigma=fn.random.uniform(range=(0.1, 2)))
        mean, std = ([255 * value for value in values] for values in statistics)
        return fn.crop_mirror_normalize(image, mean=mean, std=std, mirror=fn.random.coin_flip())

    @pipeline_def(batch_size=batch_size, num_threads=WORKERS, device_id=None, enable_conditionals=True)
    def training():
        files, labels = fn.readers.file(file_root=str(root), random_shuffle=True, name="files")
        image = fn.decoders.image(files, output_type=types.RGB)
        return view(image), view(image), labels

    return _dali_epoch(training(), batch_size)


def _dali_epoch(pipeline, batch_size):
    pipeline.build()
    steps = pipeline.epoch_size("files") // batch_size

    def epoch():
        for _ in range(steps):
            pipeline.run()

    return epoch
