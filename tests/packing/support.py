import io
import pickle
import tarfile
import warnings

import numpy as np
import PIL.Image
import pytest

import tensoryard as ty
from tensoryard.packing.sources import source_of
from tests.samples import encoded, picture

JPEGS = [encoded(picture(16, 16, seed)) for seed in range(6)]


def pack(source, schema=None, **options):
    return ty.pack(source, None, schema, **{"workers": 0, **options})


def quietly(source, schema=None, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return pack(source, schema, **options)


def refused(match, source, schema=None, **options):
    """Whether or not bad inputs are skipped."""
    for on_error in "raise", "skip":
        with pytest.raises(ValueError, match=match):
            pack(source, schema, on_error=on_error, **options)


def write(root, files):
    """`files` maps names to text or bytes. A list of names gives JPEGs."""
    files = files if isinstance(files, dict) else {name: JPEGS[n % 6] for n, name in enumerate(files)}
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def mask_file(numbers, mode="P"):
    image = PIL.Image.fromarray(np.asarray(numbers, np.uint16 if mode == "I;16" else np.uint8))
    if mode == "P":
        image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, 0, 0, 128])
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def columns(table):
    """Everything in plain lists, with images as their files."""
    taken = table.take(range(len(table)), decode=False)

    def plain(value):
        if isinstance(value, list):
            return list(map(plain, value))
        return value.tolist() if hasattr(value, "tolist") else value

    return {name: [plain(value) for value in column] for name, column in taken.items()}


def skipping(source, schema=None):
    """What is packed in spite of bad inputs, and the list of those."""
    with pytest.warns(UserWarning, match="left out"):
        table = pack(source, schema, on_error="skip")
    return columns(table), table.metadata["skipped"]


def pieces(path):
    """As another process would find them."""
    source = pickle.loads(pickle.dumps(source_of(path)))
    return list(source.pieces(source.infer_schema()))


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def tar(path, members, mode="w"):
    """`members` maps names to bytes, or to a type in a list, such as [tarfile.DIRTYPE]."""
    with tarfile.open(path, mode) as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            header = tarfile.TarInfo(name)
            if isinstance(content, list):
                (header.type,), content = content, b""
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return path


def samples(numbers):
    pairs = (((f"{n:04d}.jpg", JPEGS[n % 6]), (f"{n:04d}.cls", b"%d" % n)) for n in numbers)
    return dict(member for pair in pairs for member in pair)
