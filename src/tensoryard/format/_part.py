"""A part: one immutable safetensors file whose last tensor holds the checksums of its blocks."""

from __future__ import annotations

import math
import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64

from tensoryard._native.checksums import copy_checked, of_blocks
from tensoryard.errors import CorruptError, SchemaError
from tensoryard.format._dtypes import DType, dtype_of
from tensoryard.format._safetensors import StoredTensor, parse_header, safetensors_header
from tensoryard.storage import Buffer, Range, Repeatable, Storage

RESERVED_PREFIX = "__ty/"
CHECKSUMS = RESERVED_PREFIX + "checksums"
CHECKSUM_BYTES = 8
PART_BYTES = 64 << 20
BLOCK_BYTES = 8 << 10  # A random read checks whole blocks, so they are small.
_VERIFY_BYTES = 8 << 20
_PART_NAME = re.compile(r"([0-9a-f]{32})(?:-[0-9]+)+\.safetensors")
is_part_name = _PART_NAME.fullmatch

# A part as a manifest lists it: name, header_size, data_size, block_size, checksum, and its owner's keys.
PartEntry = dict[str, Any]


class NewTensor(NamedTuple):
    name: str
    dtype: DType
    shape: tuple[int, ...]
    chunks: Iterable[Buffer]  # Its bytes; asked for only while the part is written.


def new_writer_id() -> str:
    random = uuid.uuid4().hex
    return random[:12] + "8" + random[13:]  # A UUID of version 8, which says that the writer sets a marker.


def sets_markers(name: str) -> bool:
    """Whether the writer of a part does. The ids of releases without markers are UUIDs of version 4."""
    return name[12] == "8"


def part_name(writer: str, *numbers: int) -> str:
    return "-".join([writer, *(f"{number:06d}" for number in numbers)]) + ".safetensors"


def writer_of(name: str) -> str | None:
    """The id of the writer of a part, or None if `name` is not a part's."""
    match = _PART_NAME.fullmatch(name)
    return match[1] if match else None


def numbers_of(name: str) -> list[int]:
    """The numbers in a part's name."""
    return [int(word) for word in name.removesuffix(".safetensors").split("-")[1:]]


def writer_id(part: str) -> str:
    """`writer_of` a name that is known to be a part's."""
    return part[:32]


def block_count(entry: PartEntry) -> int:
    return -(-entry["data_size"] // entry["block_size"])


def file_size(entry: PartEntry) -> int:
    return entry["header_size"] + entry["data_size"] + CHECKSUM_BYTES * block_count(entry)


def _with_checksums(chunks: Iterable[Buffer], block_size: int, checksums: bytearray) -> Iterator[Buffer]:
    """Pass `chunks` on, adding to `checksums` those of blocks, which may straddle chunks."""
    unfinished, filled = xxh3_64(), 0
    for chunk in chunks:
        view = memoryview(chunk)
        if filled + len(view) < block_size:
            unfinished.update(view)
            filled += len(view)
            yield view
            continue
        head = min(len(view), -filled % block_size)
        unfinished.update(view[:head])
        filled += head
        if filled == block_size:
            checksums += unfinished.digest()
            unfinished, filled = xxh3_64(), 0
        tail = (len(view) - head) % block_size
        checksums += of_blocks(view[head : len(view) - tail], block_size)
        unfinished.update(view[len(view) - tail :])
        filled += tail
        yield view
    if filled:
        checksums += unfinished.digest()


def write_part(
    storage: Storage, name: str, tensors: Sequence[NewTensor], block_size: int = BLOCK_BYTES
) -> PartEntry:
    """Stream `tensors` into a durable file and return its entry for a manifest."""
    # Widest dtype first keeps every tensor aligned, since safetensors allows no padding between them.
    tensors = sorted(tensors, key=lambda tensor: -tensor.dtype.itemsize)
    sizes = [math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in tensors]
    entry: PartEntry = {"name": name, "data_size": sum(sizes), "block_size": block_size}
    last = (CHECKSUMS, dtype_of("uint8"), (block_count(entry), CHECKSUM_BYTES))
    header = safetensors_header([*(tensor[:3] for tensor in tensors), last])
    entry["header_size"] = len(header)
    checksums = bytearray()

    def data() -> Iterator[Buffer]:
        for tensor, missing in zip(tensors, sizes):
            for chunk in tensor.chunks:
                missing -= len(chunk)
                yield chunk
            if missing:
                raise SchemaError(f"tensor {tensor.name!r} changed its size while it was written")

    def content() -> Iterator[Buffer]:
        checksums.clear()
        yield header
        yield from _with_checksums(data(), block_size, checksums)
        yield checksums

    comes_once = any(isinstance(tensor.chunks, Iterator) for tensor in tensors)
    storage.write(name, content() if comes_once else Repeatable(content), file_size(entry))
    entry["checksum"] = xxh3_64(header + checksums).hexdigest()
    return entry


@contextmanager
def committed_files() -> Iterator[None]:
    """Inside, a file that is missing or too short is damage, since a manifest vouches for it."""
    try:
        yield
    except FileNotFoundError as error:
        raise CorruptError(
            f"{error.filename} is missing; restore it from a copy, or open the folder again if it was "
            "overwritten and cleaned meanwhile"
        ) from None
    except EOFError as error:
        raise CorruptError(f"{error} is cut short; restore it from a copy") from None


class Part:
    """An open part whose header and checksums are checked. Its data is not, until `check` sees it."""

    def __init__(self, storage: Storage, entry: PartEntry, header: Buffer, checksums: Buffer) -> None:
        self.storage, self.entry = storage, entry
        self.where = storage.where(entry["name"])
        self.block_size: int = entry["block_size"]
        self.mapped: memoryview | None = None  # The bytes after the header, if the file is in memory.
        self._header, self._checksums = header, checksums
        self._tensors: dict[str, StoredTensor] | None = None
        found = xxh3_64(header)
        found.update(checksums)
        if found.hexdigest() != entry["checksum"]:
            raise self.damaged("its header or checksums are not the ones that were committed")

    @property
    def tensors(self) -> dict[str, StoredTensor]:
        """Parsed on first use: a checkpoint's headers are long, and its readers go by its index."""
        if self._tensors is None:
            self._tensors = self._parse_header()
        return self._tensors

    def _parse_header(self) -> dict[str, StoredTensor]:
        try:
            tensors = parse_header(bytes(self._header)).tensors
        except CorruptError as error:
            raise self.damaged(str(error)) from None
        tensors.pop(CHECKSUMS, None)
        if any(tensor.stop > self.entry["data_size"] for tensor in tensors.values()):
            raise self.damaged("its header places a tensor outside the file")
        return tensors

    def damaged(self, cause: str) -> CorruptError:
        return CorruptError(f"{self.where} is damaged: {cause}; restore it from a copy")

    def check(self, start: int, data: memoryview) -> None:
        """Raise CorruptError unless `data` is the whole blocks that were written from `start` on."""
        found = of_blocks(data, self.block_size)
        first = start // self.block_size * CHECKSUM_BYTES
        expected = bytes(self._checksums[first : first + len(found)])
        if found != expected:
            block = next(at for at in range(len(found)) if found[at] != expected[at]) // CHECKSUM_BYTES
            raise self._bad_block(start + block * self.block_size)

    def copy_checked(
        self, start: int, data: memoryview, starts: np.ndarray, sizes: np.ndarray, targets: np.ndarray
    ) -> None:
        """`check`, and in the same pass copy spans of the good blocks to the addresses `targets`.

        `starts` ascend, and count like `start`.
        """
        first, count = start // self.block_size, -(-len(data) // self.block_size)
        expected = memoryview(self._checksums)[first * CHECKSUM_BYTES : (first + count) * CHECKSUM_BYTES]
        block = copy_checked(data, self.block_size, expected, starts - start, sizes, targets)
        if block >= 0:
            raise self._bad_block(start + block * self.block_size)

    def _bad_block(self, start: int) -> CorruptError:
        return self.damaged(f"the block at byte {self.entry['header_size'] + start} fails its checksum")

    def range(self, start: int, into: memoryview) -> Range:
        return Range(self.entry["name"], self.entry["header_size"] + start, into)


def _check_size(storage: Storage, entry: PartEntry, size: int) -> None:
    if size != file_size(entry):
        raise CorruptError(
            f"{storage.where(entry['name'])} has {size} bytes, but {file_size(entry)} were committed; "
            "restore it from a copy"
        )


def open_parts(storage: Storage, entries: Sequence[PartEntry], *, mapped: bool = True) -> list[Part]:
    """Open parts, mapping those that the storage can and reading the others' ends in one request."""
    ends: list[tuple[memoryview, memoryview, memoryview | None]] = []
    ranges, parts = [], list[Part]()

    def check() -> None:
        parts[:] = [Part(storage, entry, header, sums) for entry, (header, sums, _) in zip(entries, ends)]

    with committed_files():
        for entry in entries:
            name, data_start = entry["name"], entry["header_size"]
            data_stop = data_start + entry["data_size"]
            file = storage.map(name) if mapped else None
            if file is None:
                header = memoryview(bytearray(data_start))
                checksums = memoryview(bytearray(file_size(entry) - data_stop))
                ranges += [Range(name, 0, header), Range(name, data_stop, checksums)]
                ends.append((header, checksums, None))
            else:
                _check_size(storage, entry, len(file))
                ends.append((file.data[:data_start], file.data[data_stop:], file.data[data_start:data_stop]))
        storage.read_checked(ranges, check, {entry["name"]: file_size(entry) for entry in entries})
    for part, (_, _, data) in zip(parts, ends):
        part.mapped = data
    return parts


def verify_part(storage: Storage, entry: PartEntry) -> None:
    """Read every byte of a part afresh, in bounded memory."""
    with committed_files():
        _check_size(storage, entry, storage.size(entry["name"]))
        (part,) = open_parts(storage.origin(), [entry], mapped=False)
        _ = part.tensors  # Which checks the header's own sense.
        step = max(1, _VERIFY_BYTES // part.block_size) * part.block_size
        scratch = np.empty(min(step, entry["data_size"]), np.uint8).data
        for start in range(0, entry["data_size"], step):
            piece = scratch[: entry["data_size"] - start]
            storage.read_ranges([part.range(start, piece)])
            part.check(start, piece)
