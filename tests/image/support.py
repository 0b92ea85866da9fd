"""One job at a time through the image kernels, and the same job through Pillow."""

import io
import math
import shutil
import subprocess
from dataclasses import dataclass, replace

import numpy as np
import PIL.Image

from tensoryard._native import images
from tensoryard.image import Canvas, Encoding, ImageBatch, Interpolation, scan_jpeg
from tensoryard.image._steps import SOURCE, STEP, Step, StepKind
from tests.samples import encoded, picture
from tests.support import require

TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
TURNS |= {6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}
GUARD = 64  # Bytes on each side of an output, which must stay as they were.


class Refused(Exception):
    pass


@dataclass(frozen=True)
class Source:
    data: bytes
    image: PIL.Image.Image  # As Pillow decodes it.
    encoding: Encoding = Encoding.RAW
    index: bytes = b""

    @classmethod
    def raw(cls, pixels):
        return cls(pixels.tobytes(), PIL.Image.fromarray(pixels))

    @classmethod
    def jpeg(cls, data):
        return cls(data, PIL.Image.open(io.BytesIO(data)).convert("RGB"), Encoding.JPEG, scan_jpeg(data))

    def without_index(self):
        return replace(self, index=b"")


@dataclass(frozen=True)
class Crop:
    box: tuple
    resized: tuple
    window: tuple
    orientation: int = 1
    flip: bool = False
    interpolation: Interpolation = Interpolation.BILINEAR

    @classmethod
    def whole(cls, size, resized=None):
        return cls((0, 0, *size), resized or size, (0, 0, *(resized or size)))

    @classmethod
    def random(cls, rng, size, *, scaled):
        orientation = int(rng.integers(1, 9))
        box = random_rect(rng, size[::-1] if orientation > 4 else size)
        resized = tuple(rng.integers(1, 150, 2).tolist()) if scaled else box[2:]
        window = random_rect(rng, resized) if rng.random() < 0.5 else (0, 0, *resized)
        return cls(box, resized, window, orientation, rng.random() < 0.5)


def random_rect(rng, size):
    width, height = (int(rng.integers(1, side + 1)) for side in size)
    return int(rng.integers(size[0] - width + 1)), int(rng.integers(size[1] - height + 1)), width, height


def corners(rect):
    left, top, width, height = rect
    return left, top, left + width, top + height


def by_pillow(source, crop):
    image = source.image
    if crop.orientation != 1:
        image = image.transpose(PIL.Image.Transpose[TURNS[crop.orientation]])
    image = image.crop(corners(crop.box)).resize(crop.resized, PIL.Image.Resampling[crop.interpolation.name])
    return np.asarray(image.crop(corners(crop.window)))[:, :: -1 if crop.flip else 1]


def step(kind, rect=(0, 0, 0, 0), mode=0, values=(0,), fill=0):
    return np.array([(kind, mode, rect[:2], rect[2:], (*values, *[0] * 7)[:8], fill)], STEP)


def steps_for(crop):
    resize = step(StepKind.RESIZE, (0, 0, *crop.resized), crop.interpolation)
    flip = step(StepKind.MIRROR if crop.flip else StepKind.SKIP)
    return [step(StepKind.CROP, crop.box), resize, step(StepKind.CROP, crop.window), flip]


def record_of(source, orientation=1, stored=None, encoding=None, **fields):
    record = np.zeros(1, SOURCE)
    for name, data in [("data", source.data), ("index", source.index)]:
        record[name], record[f"{name}_size"] = np.frombuffer(data, np.uint8).ctypes.data, len(data)
    record["info"] = (*(stored or source.image.size)[::-1], orientation, encoding or source.encoding)
    for name, value in fields.items():
        record[name] = value
    return record


def render(records, steps, outs, table=None):
    """Runs the steps into the (H, W, 3) arrays `outs`, and returns the failures."""
    lookup = None if table is None else (table, 0, b"", False)
    column = [Step(StepKind.SKIP, rows) for rows in steps], 0, [out[None] for out in outs], lookup
    return images.render(records, [column], 1, [])


def by_kernels(source, crop, *, then=(), canvas=None, lookup=None, **fields):
    """The (H, W, 3) output of the crop and `then` more steps, which end at the size `canvas`.

    `lookup` is a (3, 256) array of any dtype, and `fields` override the source's.
    """
    width, height = canvas or crop.window[2:]
    dtype = np.dtype(np.uint8) if lookup is None else lookup.dtype
    guarded = np.full(height * width * 3 * dtype.itemsize + 2 * GUARD, 0xA5, np.uint8)
    out = guarded[GUARD:-GUARD].view(dtype).reshape(height, width, 3)
    record = record_of(source, **{"orientation": crop.orientation, **fields})
    table = None if lookup is None else lookup.view(np.uint8).reshape(3, 256, -1)
    failures = render(record, [*steps_for(crop), *then], [out], table)
    assert (guarded[:GUARD] == 0xA5).all() and (guarded[-GUARD:] == 0xA5).all()
    if failures:
        raise Refused(failures[0][1])
    return out


def batch_of(*sources):
    records = np.concatenate([record_of(source) for source in sources])
    index = records["index"], records["index_size"]
    return ImageBatch(records["data"], records["data_size"], records["info"], sources, index)


def canvas_of(*sources, views=1):
    """Of `Source`s, or of (H, W, 3) arrays."""
    sources = [each if isinstance(each, Source) else Source.raw(each) for each in sources]
    return Canvas(batch_of(*sources), None, np.arange(len(sources)), views)


def after(source, method, *arguments, **options):
    """The (H, W, 3) result of one step of a canvas."""
    canvas = canvas_of(source)
    getattr(canvas, method)(*arguments, **options)
    return canvas.finish()[0].permute(1, 2, 0).numpy()


def largest_difference(ours, theirs):
    return abs(np.asarray(ours, float) - np.asarray(theirs)).max()


def random_matrix(rng, size):
    """Turns, shears, scales and shifts about the centre; or only some of these."""
    angle, shear, shift = rng.uniform(-1, 1, 3) * (np.pi, 0.5, 0.3) * rng.integers(2, size=3)
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    linear = rng.choice([1, rng.uniform(0.5, 2)]) * turn @ [[1, shear], [0, 1]]
    centre = np.array(size) / 2
    return np.c_[linear, centre - linear @ centre + shift * centre].ravel()


def psnr(ours, reference):
    return 10 * math.log10(255**2 / max(np.mean((ours - reference.astype(float)) ** 2), 1e-6))


def noise(rng, height, width):
    return rng.integers(0, 256, (height, width, 3), np.uint8)


def padded(jpeg, size=60_000):
    """With a comment, which makes room for an index however small the image is."""
    return jpeg[:2] + b"\xff\xfe" + (size + 2).to_bytes(2, "big") + bytes(size) + jpeg[2:]


def random_jpeg(rng, sampling):
    """A baseline file of any size, content, quality, Huffman codes and restart interval."""
    width, height = (int(rng.integers(5, rng.choice([40, 400]))), int(rng.integers(1, 120)))
    pixels = [
        picture(height, width, seed=int(rng.integers(1000))),
        noise(rng, height, width),
        noise(rng, height, width) // 128 * 255,  # The largest coefficients and the longest symbols.
        np.full((height, width, 3), noise(rng, 1, 1)),
    ][rng.choice(4, p=[0.5, 0.2, 0.2, 0.1])]
    return encoded(
        pixels[..., 0] if sampling == "grey" else pixels,
        quality=int(rng.choice([rng.integers(10, 100), 100], p=[0.8, 0.2])),
        subsampling="4:4:4" if sampling == "grey" else sampling,
        optimize=bool(rng.random() < 0.5),
        restart_marker_blocks=int(rng.choice([0, 0, 0, 1, 2, 7, 30])),
    )


def cjpeg(pixels, *options):
    require(shutil.which("cjpeg"), "apt-get install libjpeg-turbo-progs")
    command = ["cjpeg", *options]
    return subprocess.run(command, input=encoded(pixels, "PPM"), capture_output=True, check=True).stdout
