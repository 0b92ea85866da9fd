"""What a release stored opens in every later one."""

from pathlib import Path

import numpy as np
import torch

import tensoryard as ty
from tests.fields.make_fixture import SCHEMA, SOUNDS, values


def plain(value):
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.tolist()
    return list(map(plain, value)) if isinstance(value, list) else value


def test_nulls_lists_native_pixels_and_annotations_open_for_ever():
    table = ty.open(Path(__file__).parent / "fields-v1")
    table.verify()
    assert table.schema == SCHEMA and len(table) == 4
    columns = table.take(range(4))
    assert [image.dtype for image in columns["image"]] == [
        torch.uint16,
        torch.int16,
        torch.float32,
        torch.uint8,
    ]
    for number, record in enumerate(table):
        for name, expected in values(number).items():
            assert plain(record[name]) == plain(columns[name][number]) == plain(expected), (number, name)


def test_sounds_open_for_ever():
    table = ty.open(Path(__file__).parent / "audio-v1")
    table.verify()
    assert table.schema == {"audio": ty.Audio(8000)} and table.lengths("audio").tolist() == [400] * 3
    assert [record["audio"].tolist() for record in table] == [samples.tolist() for samples in SOUNDS]
