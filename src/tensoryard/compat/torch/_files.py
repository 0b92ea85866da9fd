"""Image files as a table, which reads each when a batch needs it."""

from __future__ import annotations

import io
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from tensoryard.errors import DecodeError, SchemaError
from tensoryard.fields import Image, Strip
from tensoryard.format import Blocks, Spans, address_of
from tensoryard.image import Encoding, identify
from tensoryard.table import Locations, Records, Stored, Summary, Table

_FIELD = Image(exif=False, pixels="rgb8")  # As Pillow's convert("RGB") sees a file.


def table_of_files(paths: Sequence[Any]) -> Table:
    return Table(_ImageFiles(paths), {"image": _FIELD}, {})


class _ImageFiles(Records):
    """Nothing of them is stored, so there is nothing to read ahead, and each worker reads its own."""

    def __init__(self, paths: Sequence[Any]) -> None:
        self._paths, self.strips = paths, _FIELD.strips("image")

    def __len__(self) -> int:
        return len(self._paths)

    def find(self, strips: Sequence[Strip], ids: np.ndarray, blocks: Blocks | None = None) -> list[Spans]:
        files, info = [], np.empty((len(ids), 4), np.int32)
        for row, number in enumerate(ids.tolist()):
            with open(self._paths[number], "rb", buffering=0) as file:
                data = file.read()
            try:
                image = identify(io.BytesIO(data))
            except (DecodeError, SchemaError) as error:
                raise DecodeError(f"{self._paths[number]}: {error}") from None
            info[row] = image.height, image.width, 1, Encoding.OTHER
            files.append(np.frombuffer(data, np.uint8))
        addresses = np.array(list(map(address_of, files)), np.int64)
        cells = [
            Spans(addresses, np.array(list(map(len, files)), np.int64), files),
            Spans(address_of(info) + info.strides[0] * np.arange(len(ids)), info.strides[0], [info]),
            Spans(addresses, np.zeros(len(ids), np.int64), files),  # No seek index.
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
