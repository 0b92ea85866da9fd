"""The records of fields-v1 and audio-v1, and how they were written. Never write those folders again."""

import io

import numpy as np
import PIL.Image

import tensoryard as ty
from tests.sounds import audio_file

SCHEMA = {
    "image": ty.Image(pixels="native"),
    "boxes": ty.Boxes("xywh", labels="names", image="image"),
    "names": ty.ListOf(ty.Text()),
    "points": ty.Keypoints([(0, 1)], image="image"),
    "masks": ty.InstanceMasks(image="image"),
    "classes": ty.Optional(ty.Mask(image="image")),
    "score": ty.Optional(ty.Array("float32")),
    "pages": ty.Optional(ty.ListOf(ty.Optional(ty.Image(pixels="rgb8")))),
}
# As a FLAC file, as 16-bit PCM and as floats.
SOUNDS = [np.arange(-200, 200, dtype=np.float32) / scale for scale in (256, 512, 777)]


def values(number):
    """A record as it comes out."""
    ramp = np.arange(3 * 12 * 16).reshape(3, 12, 16)
    image = [ramp[:1].astype("u2") * 50, ramp[:2].astype("i2") - 99, ramp.astype("f4") / 4, ramp.astype("u1")]
    page = ramp.astype("u1")
    return {
        "image": image[number],
        "boxes": np.tile([1, 2, 3.5, 4], (number, 1)),
        "names": ["жук", "", "cat"][:number],
        "points": np.tile([[1, 2, 2], [3.5, 4, 0]], (number, 1, 1)),
        "masks": ramp[:number] % 7 < 3,
        "classes": ramp[0] % 5 if number % 2 else None,
        "score": number / 2 if number else None,
        "pages": [None, [], [page], [page[::-1], None, page]][number],
    }


def _png(pixels):
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write(path):
    with ty.TableWriter(path, SCHEMA) as writer:
        for number in range(4):
            record = values(number)
            record["image"] = record["image"].transpose(1, 2, 0) if number else _png(record["image"][0])
            if record["pages"]:
                record["pages"] = [p if p is None else _png(p.transpose(1, 2, 0)) for p in record["pages"]]
            writer.put(record)


def write_sounds(path):
    with ty.TableWriter(path, {"audio": ty.Audio(8000)}) as writer:
        writer.put_batch({"audio": [audio_file(SOUNDS[0], "flac", 8000), *SOUNDS[1:]]})
