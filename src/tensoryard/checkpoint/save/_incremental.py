"""Saves that take unchanged chunks from an earlier checkpoint, by linking the parts that hold them."""

from __future__ import annotations

import errno
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_128

from tensoryard.checkpoint._index import HASH_BYTES, KIND, Index, read_index
from tensoryard.checkpoint.save._chunk_writer import ChunkData
from tensoryard.checkpoint.save._draft import Draft, Written
from tensoryard.errors import CorruptError
from tensoryard.format import PART_BYTES, PartEntry, read_manifest, verify_part
from tensoryard.ranks import Agreement
from tensoryard.runtime import for_each
from tensoryard.storage import Storage

_THREADS = 4
_SMALL_PART_BYTES, _SMALL_PARTS_PER_RANK = PART_BYTES // 8, 8
_NO_LINK = (errno.EXDEV, errno.EMLINK, errno.EPERM)


def _hash(chunk: ChunkData) -> bytes:
    digest = xxh3_128(seed=chunk.dtype.itemsize)  # Equal bytes may lie too unaligned for a wider dtype.
    for piece in chunk.pieces():
        digest.update(piece)
    return digest.digest()


def _each_hash(hashes: bytes) -> list[bytes]:
    return [hashes[at : at + HASH_BYTES] for at in range(0, len(hashes), HASH_BYTES)]


class Increment:
    """One save's use of an earlier checkpoint, a sub-folder of `folder` that the first rank's `name` gives.

    A part is linked if at least half of its bytes are still wanted. Chunks are found by their hashes, so it
    does not matter which rank wrote one, or under which key.
    """

    chunk_bytes = 4 << 20  # One changed element costs its whole chunk, so they are smaller than usual.

    def __init__(self, folder: Storage, name: Callable[[], str | None]) -> None:
        self._folder, self._earlier_name = folder, name
        self.hashes = b""  # On the first rank, those of all ranks' chunks.

    def changed(self, agreement: Agreement, draft: Draft, chunks: Sequence[ChunkData]) -> list[ChunkData]:
        """On every rank: link a share of the parts, and return the chunks that must still be written."""
        own = b"".join(for_each(_hash, chunks, _THREADS)), [chunk.values.nbytes for chunk in chunks]
        name, parts = agreement.deal(own, self._share_out)
        linked = for_each(lambda part: _link(draft, self._folder.subfolder(name), *part), parts, _THREADS)
        is_changed = agreement.deal([part for part in linked if part], self._settle)
        return [chunk for chunk, changed in zip(chunks, is_changed) if changed]

    def _earlier(self) -> tuple[str | None, Index | None]:
        if (name := self._earlier_name()) is None:
            return None, None
        storage = self._folder.subfolder(name)
        try:
            manifest = read_manifest(storage).expect(KIND, storage)
            return name, read_index(storage, manifest.content, manifest.parts)
        except (CorruptError, FileNotFoundError) as error:
            warnings.warn(
                f"this step is written in full, since the one before is of no use: {error}", stacklevel=1
            )
            return None, None

    def _share_out(self, reports: list[Any]) -> list[Any]:
        """Find each chunk in the earlier checkpoint, and give each rank some of the parts worth linking."""
        self.hashes = b"".join(hashes for hashes, _ in reports)
        self._counts = [len(sizes) for _, sizes in reports]
        name, index = self._earlier()
        known = dict(zip(_each_hash(index.hashes), index.rows[:, 1:].tolist())) if index else {}
        found = [known.get(digest, (-1, 0)) for digest in _each_hash(self.hashes)]
        self._places = np.array(found, np.int64).reshape(-1, 2)
        wanted: Counter[int] = Counter()  # Bytes, by part.
        for (part, _), size in zip(found, (size for _, sizes in reports for size in sizes)):
            wanted[part] += size
        parts = [
            (n, part)
            for n, part in enumerate(index.parts if index else ())
            if 2 * wanted[n] >= part["data_size"]
        ]
        parts = _with_few_small_ones(parts, _SMALL_PARTS_PER_RANK * len(reports))
        return [(name, parts[rank :: len(reports)]) for rank in range(len(reports))]

    def _settle(self, reports: list[Any]) -> list[np.ndarray]:
        """Tell each rank which of its chunks lie in no linked part."""
        linked = sorted((pair for report in reports for pair in report), key=lambda pair: pair[0])
        numbers = np.array([number for number, _ in linked], np.int64)
        self._linked = [part for _, part in linked]
        self._is_changed = ~np.isin(self._places[:, 0], numbers)
        self._places[:, 0] = np.searchsorted(numbers, self._places[:, 0])
        return np.split(self._is_changed, np.cumsum(self._counts)[:-1])

    def complete(self, written: Written) -> Written:
        """On the first rank: the places of all chunks, given those of the changed ones."""
        self._places[self._is_changed] = written.places + np.array([len(self._linked), 0])
        return Written([*self._linked, *written.parts], self._places)


def _with_few_small_ones(parts: list[tuple[int, PartEntry]], most: int) -> list[tuple[int, PartEntry]]:
    """Each save may add a small part for good. Beyond `most`, the smaller half are written anew, together."""
    small = sorted((part["data_size"], n) for n, part in parts if part["data_size"] < _SMALL_PART_BYTES)
    merged = {n for _, n in small[: -most // 2]} if len(small) > most else set()
    return [(n, part) for n, part in parts if n not in merged]


def _link(draft: Draft, earlier: Storage, number: int, part: PartEntry) -> tuple[int, PartEntry] | None:
    """Link a part and read all of it, since the new step must not begin with damage."""
    linked = {**part, "name": draft.new_file(0, 0, number)}
    try:
        draft.storage.copy(linked["name"], earlier, part["name"])
        verify_part(draft.storage, linked)
        return number, linked
    except CorruptError:
        cause = "it is damaged"
    except OSError as error:
        if error.errno != errno.ENOENT and error.errno not in _NO_LINK:
            raise
        cause = str(error.strerror)
    draft.storage.delete(linked["name"])
    warnings.warn(
        f"cannot link {earlier.where(part['name'])} ({cause}); its values are written anew", stacklevel=1
    )
    return None
