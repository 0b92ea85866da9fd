"""What every source of records offers, and the ways to cut inputs into pieces."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from tensoryard.fields import Schema
from tensoryard.format import PART_BYTES
from tensoryard.packing.sources._sink import Sink
from tensoryard.storage import File

# Enough pieces to keep workers busy, unless that would make them tiny.
WANTED_PIECES = 32
FEWEST_IN_A_PIECE = 16
PIECE_BYTES = PART_BYTES * 15 // 16  # The rest of the part is for offsets, labels and seek indexes.
BATCH_BYTES = 4 << 20
_SMALLEST_PIECE_BYTES = 4 << 20


class Source(ABC):
    """Inputs, cut into pieces that workers pack on their own.

    The cut depends on the source alone, so that the table does not depend on the workers. Workers get the
    source by a fork or pickled, and pieces pickled.
    """

    files: Sequence[File] = ()  # What it reads, if it reads files.
    inputs: int | None = None  # How many, if that is known.
    all_fields = False  # Whether the schema was inferred, so that leaving a field out would be a loss.

    can_resume = True
    seed: int | None = None  # Of its random numbers, if it draws any. A resumed pack sets the first run's.
    has_exact_fingerprint = True  # If not, a resume reads a few inputs again and compares them.
    is_one_shot = False  # Whether `pieces` uses the source up.

    @abstractmethod
    def infer_schema(self) -> Schema: ...

    @abstractmethod
    def pieces(self, schema: Schema) -> Iterable[Any]: ...

    @abstractmethod
    def read(self, piece: Any, sink: Sink) -> None: ...

    def first_pieces(self, schema: Schema) -> Iterable[Any]:
        """Pieces with the first inputs, for a look that does not use the source up."""
        return self.pieces(schema)

    def fingerprint(self) -> Any:
        """A few JSON values that change when the inputs do, as far as that is cheap to know."""
        return fingerprint_of(self.files)

    def metadata(self) -> dict[str, Any]:
        return {}

    @property
    def is_fork_safe(self) -> bool:
        """Whether a forked child can read it."""
        return all(file.storage.is_fork_safe for file in self.files[:1])

    def needs_this_process(self, schema: Schema | None) -> bool:
        """Whether `infer_schema` (for None) or `read` must not run in a worker."""
        return schema is None


def fingerprint_of(files: Iterable[File]) -> dict[str, Any]:
    digest, count, size = xxhash.xxh3_128(), 0, 0
    for file in files:
        digest.update(ascii((file.name, file.size, file.version)).encode())
        count, size = count + 1, size + file.size
    return {"files": count, "bytes": size, "digest": digest.hexdigest()}


def spread(count: int, most: int) -> list[int]:
    """Up to `most` numbers below `count`, evenly apart."""
    return np.linspace(0, count - 1, min(count, most)).astype(np.int64).tolist()


def piece_bytes_for(total: int) -> int:
    return min(max(total // WANTED_PIECES, _SMALLEST_PIECE_BYTES), PIECE_BYTES)


def ranges_by_size(sizes: Sequence[int]) -> Iterator[range]:
    """Cut inputs of known sizes into pieces that each fill about one part at most."""
    wanted, start, filled = sum(sizes) // WANTED_PIECES, 0, 0
    for number, size in enumerate(sizes):
        enough = filled >= wanted and number - start >= FEWEST_IN_A_PIECE
        if number > start and (enough or filled + size > PIECE_BYTES):
            yield range(start, number)
            start, filled = number, 0
        filled += size
    if start < len(sizes):
        yield range(start, len(sizes))


def ranges_by_count(count: int) -> Iterator[range]:
    """Cut inputs of unknown sizes into pieces, at most about a thousand."""
    length = min(max(count // WANTED_PIECES, FEWEST_IN_A_PIECE), 4096)
    return _ranges(count, max(length, count // 1024))


def even_spans(count: int, size: int, piece_bytes: int) -> Iterator[range]:
    """Cut `count` records that take `size` bytes in all."""
    return _ranges(count, max(1, piece_bytes * count // max(size, 1)))


def _ranges(count: int, length: int) -> Iterator[range]:
    return (range(start, min(start + length, count)) for start in range(0, count, length))
