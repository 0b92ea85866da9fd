"""The one typed encoding of nested values, without pickle. Its format is in docs/reference/store.md.

A value becomes a tree that JSON can hold, in which every array is `[tag, ...]`. `to_tree` and `from_tree`
keep the bytes of tensors in the tree; `encode` and `decode` keep them raw, behind it.
"""

from __future__ import annotations

import json
import math
import re
from base64 import b64decode, b64encode
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from pathlib import PosixPath, PurePosixPath
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64, xxh3_64_digest

from tensoryard.errors import CorruptError, SchemaError
from tensoryard.format._dtypes import bytes_of, dtype_of, host_array
from tensoryard.storage import Buffer

MAX_DEPTH = 100

KeyPath = tuple[Any, ...]  # The dict keys and list positions that lead to a value.
Tree = Any

_MAGIC = b"tyv1"
_CHECKSUM_END, _HEADER_BYTES = 12, 20
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "Size": torch.Size}
_SETS: dict[str, Any] = {"set": set, "frozenset": frozenset}
_CONTAINERS = _SEQUENCES | _SETS
_TAGS = {kind: tag for tag, kind in (_MAPPINGS | _CONTAINERS).items()}
_EXACT_IN_JSON = 2**53
_SURROGATE = re.compile("[\ud800-\udfff]")
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RuntimeError, OverflowError)


def path_text(path: Iterable[Any]) -> str:
    return "/".join(map(str, path))


def _refusal(path: KeyPath, cause: str) -> SchemaError:
    return SchemaError(f"cannot store the value{f' at {path_text(path)!r}' if path else ''}: {cause}")


def _float(value: float) -> Tree:
    return value if math.isfinite(value) else ["float", repr(value)]


def _str(value: str) -> Tree:
    # JSON would join two lone surrogates that happen to be neighbours.
    if value.isascii() or not _SURROGATE.search(value):
        return value
    return ["str", value.encode(errors="surrogatepass").hex()]


_SCALARS: dict[type, Callable[[Any], Tree]] = {
    type(None): lambda value: value,
    bool: lambda value: value,
    int: lambda value: value if abs(value) <= _EXACT_IN_JSON else ["int", hex(value)],
    float: _float,
    str: _str,
    complex: lambda value: ["complex", _float(value.real), _float(value.imag)],
    torch.dtype: lambda value: ["dtype", str(value).removeprefix("torch.")],
    torch.device: lambda value: ["device", str(value)],
    PosixPath: lambda value: ["Path", _str(str(value))],
    PurePosixPath: lambda value: ["PurePath", _str(str(value))],
}


def _is_portable(dtype: np.dtype) -> bool:
    return dtype.kind in "biufcSUMm" and dtype.char not in "gG"  # A long double differs between CPUs.


def _split(value: Any) -> tuple[list[Any], Buffer]:
    """The start of the node of a value that is mostly raw bytes, and those bytes."""
    kind = type(value)
    if kind in (bytes, bytearray):
        return [kind.__name__], value
    if kind in (torch.Tensor, torch.nn.Parameter):
        data = bytes_of(host_array(value))
        return ["tensor", dtype_of(value.dtype).name, list(value.shape)], data
    if kind in (np.ndarray, np.memmap) or isinstance(value, np.generic):
        array = np.asarray(value)
        if not _is_portable(array.dtype):
            raise SchemaError(f"NumPy's dtype {array.dtype} is not supported; use numbers, text or dates")
        tag = "ndarray" if isinstance(value, np.ndarray) else "numpy"
        return [tag, array.dtype.str, list(array.shape)], bytes_of(array)
    raise SchemaError(
        f"its type is {kind.__module__}.{kind.__qualname__}; "
        "convert it to dicts, lists, tuples, numbers, text, bytes, arrays or tensors"
    )


def _join(tag: str, about: list[Any], data: Buffer) -> Any:
    if tag in ("bytes", "bytearray"):
        return bytes(data) if tag == "bytes" else bytearray(data)
    name, shape = about
    if tag == "tensor":
        dtype = dtype_of(name)
        return dtype.tensor(np.frombuffer(data, dtype.carrier).reshape(shape).copy())
    if tag not in ("ndarray", "numpy") or not _is_portable(np.dtype(name)):
        raise ValueError(f"unknown node {tag!r} of {name!r}")
    array = np.frombuffer(data, name).reshape(shape).copy()
    return array if tag == "ndarray" else array[()]


class _Encoder:
    def __init__(
        self,
        attachments: list[Buffer] | None = None,
        sort_dicts: bool = False,
        max_bytes: float = math.inf,
    ) -> None:
        self.attachments, self.sort_dicts = attachments, sort_dicts
        self.ancestors: set[int] = set()
        self.size, self.max_bytes = 0, max_bytes

    def count(self, size: int) -> None:
        self.size += size
        if self.size > self.max_bytes:
            raise _refusal((), f"it takes {self.size:,} bytes or more; split it below {self.max_bytes:,}")

    def node(self, value: Any, path: KeyPath, is_key: bool = False) -> Tree:
        if scalar := _SCALARS.get(type(value)):
            return scalar(value)
        tag = _TAGS.get(type(value))
        if tag is None:
            return self._leaf(value, path, is_key)
        if id(value) in self.ancestors:
            raise _refusal(path, "it contains itself")
        if len(self.ancestors) == MAX_DEPTH:
            raise _refusal(path, f"it is nested deeper than the limit of {MAX_DEPTH} levels")
        self.ancestors.add(id(value))
        node = [tag]
        if tag in _MAPPINGS:
            items = [(self.node(key, path, True), key, item) for key, item in value.items()]
            if self.sort_dicts and tag != "OrderedDict":
                items.sort(key=lambda entry: json.dumps(entry[0]))
            for key_node, key, item in items:
                node += key_node, self.node(item, (*path, key))
        elif tag in _SETS:
            node += sorted((self.node(item, path, True) for item in value), key=json.dumps)
        else:
            node += [self.node(item, (*path, index), is_key) for index, item in enumerate(value)]
        self.ancestors.remove(id(value))
        return node

    def _leaf(self, value: Any, path: KeyPath, is_key: bool) -> Tree:
        if is_key and isinstance(value, torch.Tensor):
            raise _refusal(path, "it has a tensor as a key or member; use a name or a number")
        if not is_key and isinstance(value, bytes | bytearray):
            self.count(len(value))
        elif not is_key and isinstance(value, torch.Tensor | np.ndarray):  # Before it is copied.
            self.count(value.itemsize * (value.size if isinstance(value, np.ndarray) else value.numel()))
        try:
            node, data = _split(value)
        except SchemaError as error:
            raise _refusal(path, f"in a key or member, {error}" if is_key else str(error)) from None
        if is_key or self.attachments is None:
            return [*node, b64encode(data).decode()]
        self.attachments.append(data)
        return [*node, len(data)]


class _Decoder:
    def __init__(self, attached: Buffer = b"") -> None:
        self.attached = memoryview(attached)

    def value(self, node: Tree) -> Any:
        if type(node) is not list:
            return node
        tag, *rest = node
        try:
            if tag not in _MAPPINGS and tag not in _CONTAINERS:
                return self._plain(tag, rest)
        except _MALFORMED as error:
            raise CorruptError(f"a stored value is malformed ({error!r})") from None
        items = [self.value(item) for item in rest]
        if tag in _CONTAINERS:
            return _CONTAINERS[tag](items)
        mapping = dict(zip(items[::2], items[1::2], strict=True))
        return mapping if tag == "dict" else _MAPPINGS[tag](mapping)

    def _plain(self, tag: str, rest: list[Any]) -> Any:
        match tag, rest:
            case "int", [digits]:
                return int(digits, 16)
            case "float", [name]:
                return float(name)
            case "str", [digits]:
                return bytes.fromhex(digits).decode(errors="surrogatepass")
            case "complex", [real, imaginary]:
                return complex(self.value(real), self.value(imaginary))
            case "dtype", [name] if isinstance(vars(torch).get(name), torch.dtype):
                return getattr(torch, name)
            case "device", [name]:
                return torch.device(name)
            case "Path" | "PurePath", [text]:
                return (PosixPath if tag == "Path" else PurePosixPath)(self.value(text))
            case _, [*about, str(text)] if tag != "dtype":
                return _join(tag, about, b64decode(text))
            case _, [*about, int(size)] if 0 <= size <= len(self.attached):
                data, self.attached = self.attached[:size], self.attached[size:]
                return _join(tag, about, data)
        raise ValueError(f"unknown node {tag!r}")


def to_tree(value: Any, path: KeyPath = ()) -> Tree:
    """`value`, which sits at `path`, as a tree for JSON; SchemaError names the path of what does not fit."""
    return _Encoder().node(value, path)


def from_tree(tree: Tree) -> Any:
    return _Decoder().value(tree)


def encode(value: Any, *, sort_dicts: bool = False, max_bytes: float = math.inf) -> bytes:
    """`value` as checksummed bytes, the same in every process."""
    attachments: list[Buffer] = []
    encoder = _Encoder(attachments, sort_dicts, max_bytes)
    text = _to_json(encoder.node(value, ())).encode()
    encoder.count(len(text))
    pieces = [len(text).to_bytes(8, "little"), text, *attachments]
    checksum = xxh3_64()
    for piece in pieces:
        checksum.update(piece)
    return b"".join([_MAGIC, checksum.digest(), *pieces])


def decode(data: Buffer, where: str = "a value") -> Any:
    """The inverse of `encode`. The result shares no memory with `data`; tensors come back on the CPU."""
    view = memoryview(data)
    if view[: len(_MAGIC)] != _MAGIC:
        raise CorruptError(f"{where} is damaged, or was not written by this release of tensoryard")
    if view[len(_MAGIC) : _CHECKSUM_END] != xxh3_64_digest(view[_CHECKSUM_END:]):
        raise CorruptError(f"{where} is damaged: it fails its checksum")
    text_end = _HEADER_BYTES + int.from_bytes(view[_CHECKSUM_END:_HEADER_BYTES], "little")
    try:
        return _Decoder(view[text_end:]).value(json.loads(str(view[_HEADER_BYTES:text_end], "ascii")))
    except (CorruptError, *_MALFORMED) as error:
        raise CorruptError(f"{where} is malformed ({error!r})") from None


def same_value(first: bytes, second: bytes) -> bool:
    """Whether two encodings hold the same types and bits, whatever the order of their plain dicts."""
    if first == second or len(first) != len(second):
        return first == second
    return encode(decode(first), sort_dicts=True) == encode(decode(second), sort_dicts=True)
