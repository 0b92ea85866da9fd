"""Made-up images and tables."""

import io

import numpy as np
import PIL.Image
import torch

import tensoryard as ty


def picture(height=48, width=64, seed=0):
    """Smooth colours with a little grain, as uint8 (H, W, 3): something that JPEG treats like a photo."""
    rng = np.random.default_rng(seed)
    coarse = PIL.Image.fromarray(rng.integers(0, 256, (5, 5, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), PIL.Image.Resampling.BICUBIC))
    return np.clip(smooth + rng.normal(0, 4, smooth.shape), 0, 255).astype(np.uint8)


def encoded(pixels, kind="JPEG", orientation=None, **options):
    if orientation:
        options["exif"] = PIL.Image.Exif()
        options["exif"][0x0112] = orientation
    file = io.BytesIO()
    PIL.Image.fromarray(pixels).save(file, kind, **options)
    return file.getvalue()


def chw(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def psnr(ours, reference):
    error = (ours.double() - reference.double()).square().mean()
    return float(10 * torch.log10(255**2 / error.clamp_min(1e-6)))


def table_of(schema, columns, path=None):
    with ty.TableWriter(path, schema) as writer:
        writer.put_batch(columns)
    return writer.close()


def numbers(count, path=None):
    """A table whose field `x` is each record's own id."""
    return table_of({"x": ty.Array("int64")}, {"x": np.arange(count)}, path)


def images(values, path=None, **options):
    return table_of({"image": ty.Image(**options)}, {"image": values}, path)


def same(a, b):
    """Equal in type, shape and every bit, through dicts and lists."""
    if isinstance(a, torch.Tensor):
        alike = isinstance(b, torch.Tensor) and (a.dtype, a.shape) == (b.dtype, b.shape)
        return alike and (
            a.numel() == 0 or torch.equal(*(t.flatten().clone().view(torch.uint8) for t in (a, b)))
        )
    if isinstance(a, dict):
        return list(a) == list(b) and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list):
        return isinstance(b, list) and len(a) == len(b) and all(map(same, a, b))
    return type(a) is type(b) and a == b


def image_folder(root, names):
    """Make a JPEG under each relative name, whatever its ending."""
    for seed, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(encoded(picture(seed=seed)))
    return root
