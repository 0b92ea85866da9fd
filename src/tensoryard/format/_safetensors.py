"""The header of a safetensors file, ours or anyone's: an 8-byte length, and JSON that places each tensor."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, NamedTuple

from tensoryard.errors import CorruptError, SchemaError
from tensoryard.format._dtypes import DType, dtype_of_code
from tensoryard.storage import File

MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit.
_LENGTH_BYTES, _DATA_ALIGNMENT = 8, 64


class StoredTensor(NamedTuple):
    code: str  # The dtype, as safetensors names it.
    shape: tuple[int, ...]
    start: int  # Counted from the end of the header, as are blocks.
    stop: int


class Header(NamedTuple):
    tensors: dict[str, StoredTensor]
    metadata: dict[str, str]
    size: int  # Where the data starts in the file.

    @property
    def file_size(self) -> int:
        return self.size + max((tensor.stop for tensor in self.tensors.values()), default=0)


def safetensors_header(
    tensors: Iterable[tuple[str, DType, tuple[int, ...]]], metadata: dict[str, str] | None = None
) -> bytes:
    """The length and JSON that start a safetensors file which holds these tensors in this order."""
    described: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    start = 0
    for name, dtype, shape in tensors:
        if name in described:
            raise SchemaError(f"two tensors are named {name!r}")
        stop = start + math.prod(shape) * dtype.itemsize
        described[name] = {
            "dtype": dtype.code,
            "shape": dtype.stored_shape(shape),
            "data_offsets": (start, stop),
        }
        start = stop
    text = json.dumps(described, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % _DATA_ALIGNMENT)
    if len(text) > MAX_HEADER_BYTES:
        raise SchemaError(
            f"{len(described)} tensors need a header over the limit of {MAX_HEADER_BYTES} bytes"
        )
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def read_header(file: File) -> Header:
    """The header of a file that is long enough for its tensors. A CorruptError does not name the file."""
    length = int.from_bytes(file.read(0, min(_LENGTH_BYTES, file.size)).data, "little")
    if not 0 < length <= min(MAX_HEADER_BYTES, file.size - _LENGTH_BYTES):
        raise CorruptError("this is not a safetensors file, or it is cut within its header")
    header = parse_header(file.read(0, _LENGTH_BYTES + length).tobytes())
    if header.file_size > file.size:
        raise CorruptError(
            f"the file is cut: it has {file.size} bytes, but its header calls for {header.file_size}"
        )
    filled = sorted((t.start, t.stop, name) for name, t in header.tensors.items() if t.stop > t.start)
    for (_, stop, name), (start, _, other) in pairwise(filled):
        if start < stop:
            raise CorruptError(f"its safetensors header gives {name!r} and {other!r} the same bytes")
    return header


def parse_header(data: bytes) -> Header:
    """`data` is the length and the JSON."""
    try:
        described = json.loads(data[_LENGTH_BYTES:], object_pairs_hook=_without_repeats)
        metadata = described.pop("__metadata__", None) or {}
        return Header({name: _tensor(name, about) for name, about in described.items()}, metadata, len(data))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise CorruptError(f"its safetensors header is malformed ({error!r})") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        raise ValueError(f"it has {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} twice")
    return mapping


def _tensor(name: str, about: dict[str, Any]) -> StoredTensor:
    tensor = StoredTensor(about["dtype"], tuple(about["shape"]), *about["data_offsets"])
    size, dtype = tensor.stop - tensor.start, dtype_of_code(tensor.code)
    is_whole = all(type(number) is int and number >= 0 for number in (tensor.start, size, *tensor.shape))
    if not is_whole or (dtype and size != math.prod(tensor.shape) * dtype.itemsize):
        raise ValueError(f"{name!r} has bytes {tensor.start} to {tensor.stop} for the shape {tensor.shape}")
    return tensor
