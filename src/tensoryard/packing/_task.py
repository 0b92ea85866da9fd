"""The task that workers run, on either engine."""

from __future__ import annotations

import pickle
import uuid
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128_hexdigest

from tensoryard.errors import CorruptError
from tensoryard.fields import Schema
from tensoryard.format import PartEntry, verify_part
from tensoryard.packing._journal import Journal
from tensoryard.packing._source import Sink, Source
from tensoryard.storage import Memory, Storage
from tensoryard.table import PartWriter


class Piece(NamedTuple):
    number: int
    inputs: Any  # As the source cut them.
    digest: str | None  # Tells a receipt for other inputs; None if nothing can.


def numbered_piece(number: int, inputs: Any) -> Piece:
    return Piece(number, inputs, None if inputs is None else xxh3_128_hexdigest(pickle.dumps(inputs, 4)))


class Packed(NamedTuple):
    """What became of one piece."""

    parts: list[PartEntry]
    skipped: list[str]
    files: dict[str, np.ndarray]  # The parts themselves, for a table in RAM.


@dataclass(frozen=True)
class PackPiece:
    """May run any number of times for one piece, even at once: each attempt has its own part names."""

    source: Source
    schema: Schema
    writer_id: str
    skip: bool
    resumed: bool

    def __call__(self, piece: Piece, storage: Storage | None) -> Packed:
        if storage is None:
            in_ram = Memory()
            return self._pack(piece, in_ram)._replace(files=in_ram.files)
        journal = Journal(storage, self.writer_id)
        journal.check_open()
        if self.resumed and (packed := _finished(piece, journal)):
            return packed
        packed = self._pack(piece, storage)
        journal.write_receipt(
            piece.number, {"inputs": piece.digest, "parts": packed.parts, "skipped": packed.skipped}
        )
        return packed

    def _pack(self, piece: Piece, storage: Storage) -> Packed:
        attempt = uuid.uuid4().int % 10**15
        sink = Sink(PartWriter(storage, self.schema, self.writer_id, piece.number, attempt), self.skip)
        self.source.read(piece.inputs, sink)
        sink.writer.spill()
        return Packed(sink.writer.parts, sink.skipped, {})


def _finished(piece: Piece, journal: Journal) -> Packed | None:
    """An earlier attempt's work, if every byte of it is still there."""
    receipt = journal.receipt(piece.number)
    if receipt is None or piece.digest is None or receipt["inputs"] != piece.digest:
        return None
    try:
        for part in receipt["parts"]:
            verify_part(journal.storage, part)
    except CorruptError:
        return None
    return Packed(receipt["parts"], receipt["skipped"], {})
