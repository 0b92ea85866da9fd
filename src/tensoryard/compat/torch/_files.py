"""Image files as a table, which reads each when a batch needs it."""

from __future__ import annotations

import io
import os
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensoryard.fields import Image, Strip, naming
from tensoryard.format import Blocks, Spans, address_of
from tensoryard.image import Encoding, identify, shapes_of_files
from tensoryard.table import Locations, Records, Stored, Summary, Table

_FIELD = Image(exif=False, pixels="rgb8")  # As Pillow's convert("RGB") sees a file.
_JPEG = b"\xff\xd8"


def table_of_files(paths: Sequence[Any]) -> Table:
    return Table(_ImageFiles(paths), {"image": _FIELD}, {})


class _ImageFiles(Records):
    """Nothing of them is stored, so there is nothing to read ahead, and each worker reads its own."""

    def __init__(self, paths: Sequence[Any]) -> None:
        self._paths, self.strips = paths, _FIELD.strips("image")

    def __len__(self) -> int:
        return len(self._paths)

    def find(self, strips: Sequence[Strip], ids: np.ndarray, blocks: Blocks | None = None) -> list[Spans]:
        paths = [self._paths[number] for number in ids.tolist()]
        files = [Path(path).read_bytes() for path in paths]
        info = np.empty((len(ids), 4), np.int32)
        info[:, :2], info[:, 2:] = shapes_of_files(_spans(files)), (1, Encoding.OTHER)
        for row, file in enumerate(files):
            if not (info[row, 0] and file.startswith(_JPEG)):
                with naming(os.fspath(paths[row])):
                    files[row], info[row] = _by_pillow(file)
        cells = [
            _spans(files),
            Spans(address_of(info) + info.strides[0] * np.arange(len(ids)), info.strides[0], [info]),
            _spans([b""] * len(ids)),  # No seek index.
        ]
        return [cells[self.strips.index(strip)] for strip in strips]

    def hold(self, strips: Sequence[Strip], ranges: np.ndarray, blocks: Blocks) -> None:
        pass

    def locations(self, strip: Strip, ids: np.ndarray, blocks: Blocks | None, ahead: bool) -> Locations:
        raise NotImplementedError("these records lie in no part")

    def bytes_before(self, strip: Strip, ids: np.ndarray) -> np.ndarray:
        raise NotImplementedError("these records lie in no part")

    def summary(self) -> Summary:
        return Summary(len(self), 0, 0)

    def sources(self) -> list[Stored]:
        return []

    @property
    def kind(self) -> Hashable:
        return id(self)

    @classmethod
    def merged(cls, pieces: Sequence[Any]) -> Records:
        return cls([path for piece in pieces for path in piece._paths])


def _spans(files: list[bytes]) -> Spans:
    arrays = [np.frombuffer(file, np.uint8) for file in files]
    return Spans(np.array(list(map(address_of, arrays)), np.int64), np.array(list(map(len, files))), arrays)


def _by_pillow(file: bytes) -> tuple[bytes, tuple[int, ...]]:
    """A file's cell and its row of info. We would scale deep grey, which torchvision's datasets clip."""
    image = identify(io.BytesIO(file))
    if image.mode[0] not in "IF":
        return file, (image.height, image.width, 1, Encoding.OTHER)
    return image.convert("RGB").tobytes(), (image.height, image.width, 1, Encoding.RAW)
