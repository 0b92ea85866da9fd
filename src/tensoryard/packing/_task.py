"""The task that workers run, on either engine."""

from __future__ import annotations

import os
import pickle
import socket
import uuid
from dataclasses import dataclass
from typing import Any, NamedTuple

from xxhash import xxh3_128_hexdigest

from tensoryard.errors import CorruptError
from tensoryard.format import PartEntry, verify_part
from tensoryard.packing._journal import Journal, Note
from tensoryard.packing._no_copy import IndexSink
from tensoryard.packing.engines import WorkerLost
from tensoryard.packing.sources import LeftOut, PartSink, Reading, Source
from tensoryard.storage import Storage, open_storage
from tensoryard.table import IndexWriter, PartWriter


class Task(NamedTuple):
    number: int
    inputs: Any  # As the source cut them.
    digest: str | None  # Tells a receipt for other inputs; None if nothing can.


def task_for(number: int, inputs: Any) -> Task:
    return Task(number, inputs, None if inputs is None else xxh3_128_hexdigest(pickle.dumps(inputs, 4)))


class Packed(NamedTuple):
    """What became of one piece."""

    parts: list[PartEntry]
    skipped: list[str]
    dropped: int
    left_out: LeftOut
    storage: Storage | None = None  # Holds the parts, for a table in RAM.

    def to_receipt(self) -> Note:
        left_out = self.left_out.entries()
        return {"parts": self.parts, "skipped": self.skipped, "dropped": self.dropped, "left_out": left_out}

    @classmethod
    def from_receipt(cls, receipt: Note) -> Packed:
        return cls(receipt["parts"], receipt["skipped"], receipt["dropped"], LeftOut(receipt["left_out"]))


@dataclass(frozen=True)
class PackPiece:
    """May run any number of times for one piece, even at once: each attempt has its own part names."""

    source: Source
    reading: Reading
    writer_id: str
    skip: bool
    resumed: bool
    root: str | None = None  # If files stay in place, the folder that their names start from.

    def __call__(self, piece: Task, storage: Storage | None) -> Packed:
        if storage is None:
            in_ram = open_storage(None)
            return self._pack(piece, in_ram)._replace(storage=in_ram)
        journal = Journal(storage, self.writer_id)
        journal.check_open()
        if self.resumed and (packed := _finished(piece, journal)):
            return packed
        packed = self._pack(piece, storage)
        journal.write_receipt(piece.number, {"inputs": piece.digest, **packed.to_receipt()})
        return packed

    def on_cluster(self, piece: Task, storage: Storage | None) -> Packed:
        """With on_error="skip", a worker that cannot see the source would quietly skip its whole piece."""
        file = next((file for file in self.source.about.files if file.size), None)
        if file and file.storage.is_local and not os.path.lexists(file.where):
            raise _unshared(file.where)
        if storage and storage.is_local and not Journal(storage, self.writer_id).is_open():
            raise _unshared(f"the pack in {storage.where()} (unless it was just cleaned)")
        return self(piece, storage)

    def _pack(self, piece: Task, storage: Storage) -> Packed:
        attempt = uuid.uuid4().int % 10**15
        schema, numbers = self.reading.schema, (piece.number, attempt)
        writer: PartWriter | IndexWriter
        if self.root is None:
            writer = PartWriter(storage, schema, self.writer_id, *numbers)
            sink = PartSink(writer, self.reading, self.skip)
        else:
            writer = IndexWriter(storage, schema, self.root, self.writer_id, *numbers)
            sink = IndexSink(writer, self.reading, self.skip)
        self.source.read(piece.inputs, sink)
        return Packed(writer.spill(), sink.skipped, sink.dropped, sink.left_out)


def _unshared(what: str) -> WorkerLost:
    return WorkerLost(
        f"the Ray worker on {socket.gethostname()} cannot see {what}; use an s3:// URL, or a disk that "
        "every node mounts at that path"
    )


def _finished(piece: Task, journal: Journal) -> Packed | None:
    """An earlier attempt's work, if every byte of it is still there."""
    receipt = journal.receipt(piece.number)
    if receipt is None or piece.digest is None or receipt["inputs"] != piece.digest:
        return None
    try:
        for part in receipt["parts"]:
            verify_part(journal.storage, part)
    except CorruptError:
        return None
    return Packed.from_receipt(receipt)
