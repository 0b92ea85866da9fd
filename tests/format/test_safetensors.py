import json

import pytest
import safetensors.torch
import torch

import tensoryard as ty
from tensoryard.format import read_header
from tensoryard.storage import file_in, open_storage


def header_of(data):
    storage = open_storage(None)
    storage.create("file", data)
    return read_header(file_in(storage, "file"))


def file_of(*tensors, data_bytes=8):
    text = "{" + ",".join(tensors) + "}"
    return len(text).to_bytes(8, "little") + text.encode() + bytes(data_bytes)


def about(name="a", start=0, stop=4, shape=(1,), dtype="F32"):
    return f'"{name}":' + json.dumps({"dtype": dtype, "shape": shape, "data_offsets": [start, stop]})


def test_the_header_places_what_safetensors_wrote():
    tensors = {"scalar": torch.tensor(3), "empty": torch.ones(0, 2), "x": torch.randn(2, 3).bfloat16()}
    data = safetensors.torch.save(tensors, {"format": "pt"})
    header = header_of(data)
    assert (header.metadata, header.file_size) == ({"format": "pt"}, len(data))
    assert {name: t.shape for name, t in header.tensors.items()} == {n: t.shape for n, t in tensors.items()}
    x = header.tensors["x"]
    assert data[header.size :][x.start : x.stop] == bytes(tensors["x"].view(torch.uint8).flatten().tolist())


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not a safetensors file"),
        (b"<html>a page</html>", "not a safetensors file"),
        (file_of('"a":[1]'), "malformed"),
        (file_of(about(), data_bytes=3), "is cut"),
        (file_of(about(shape=[2])), r"'a' has bytes 0 to 4 for the shape \(2,\)"),
        (file_of(about("a", -4, 0)), "bytes -4 to 0"),
        (file_of(about(shape=[1.0])), "shape"),
        (file_of(about(), about("a", 4, 8)), "'a' twice"),
        (file_of(about(), about("b", 2, 6)), "'a' and 'b' the same bytes"),
    ],
)
def test_a_bad_header_is_refused_with_its_cause(data, cause):
    with pytest.raises(ty.CorruptError, match=cause):
        header_of(data)
