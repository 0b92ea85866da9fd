import io
import pickle
import tarfile

import numpy as np
import pytest

import tensoryard as ty
from tensoryard.packing.sources import source_of
from tests.samples import encoded, picture

JPEGS = [encoded(picture(16, 16, seed)) for seed in range(6)]


def pack(source, schema=None, **options):
    return ty.pack(source, None, schema, **{"workers": 0, **options})


def columns(table):
    """Everything in plain lists, with images as their files."""
    taken = table.take(range(len(table)), decode=False)
    plain = lambda value: value.tolist() if hasattr(value, "tolist") else value  # noqa: E731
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
