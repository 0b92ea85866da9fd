"""Checked reads of stretches of other people's files, which may have changed since they were indexed."""

from __future__ import annotations

import ctypes
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tensoryard._native import checksums, files, memory
from tensoryard.errors import CorruptError
from tensoryard.format import address_of
from tensoryard.runtime import for_each
from tensoryard.storage import Range, Storage, joined

# Neighbours in a bucket's file are fetched in one request, with the headers and labels between them.
_MOST_GAP_BYTES, _MOST_RUN_BYTES = 64 << 10, 8 << 20
_LOOKS_AT_ONCE = 16


class Stretches(NamedTuple):
    """Of files, as arrays of int64 with one entry for each."""

    names: np.ndarray  # The addresses of the files' names, whose memory the caller keeps alive.
    name_sizes: np.ndarray
    file_sizes: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray
    checksums: np.ndarray  # Each holds the eight bytes of an XXH3 digest.

    def where(self, chosen: np.ndarray | slice | list[int]) -> Stretches:
        return Stretches(*(column[chosen] for column in self))

    def name(self, number: int) -> str:
        return os.fsdecode(bytes(memory.view(self.names.item(number), self.name_sizes.item(number))))


class _Run(NamedTuple):
    name: str
    start: int
    stop: int
    members: list[int]


class ForeignFiles:
    """The files whose names start from `root`. `open_folder` gives the storage at a path or URL."""

    def __init__(self, root: str, open_folder: Callable[[str], Storage]) -> None:
        self.root, self._open_folder = root, open_folder
        self.storage = open_folder(root)
        self._folders = {"": self.storage}

    def read(self, stretches: Stretches, addresses: np.ndarray, *, afresh: bool = False) -> None:
        """Fill the memory at `addresses`, or raise a CorruptError that names a file.

        With `afresh`, the files themselves are read, and not a cache of them.
        """
        if self.storage.is_local:
            self._read_from_disk(stretches, addresses)
            self._check(stretches, addresses)
            return
        runs_in: dict[Storage, list[_Run]] = defaultdict(list)
        for run in _runs(stretches):
            runs_in[self._locate(run.name)[0]].append(run)
        try:
            for folder, runs in runs_in.items():
                self._read_runs(folder, runs, stretches, addresses, afresh)
        except (OSError, EOFError):  # A range beyond a file's end fails in a way of each cloud's own.
            self.check_sizes(stretches)
            raise

    def _check(self, stretches: Stretches, addresses: np.ndarray) -> None:
        expected = address_of(stretches.checksums) + 8 * np.arange(len(addresses))
        damaged = checksums.first_damaged(addresses, stretches.sizes, stretches.sizes, expected)
        if damaged >= 0:
            start = stretches.starts.item(damaged)
            raise self._changed(stretches.name(damaged), f"the bytes from {start:,} on fail their checksum")

    def check_sizes(self, stretches: Stretches) -> None:
        """A read from a bucket does not show that a file has grown."""
        sizes = {stretches.name(n): size for n, size in enumerate(stretches.file_sizes.tolist())}
        for_each(lambda name: self._check_size(name, sizes[name]), sizes, _LOOKS_AT_ONCE)

    def _read_from_disk(self, stretches: Stretches, addresses: np.ndarray) -> None:
        failed = files.read(os.fsencode(self.storage.where()), *stretches[:5], addresses)
        if failed >= 0:
            name, start = stretches.name(failed), stretches.starts.item(failed)
            self._check_size(name, stretches.file_sizes.item(failed))
            folder, inner = self._locate(name)
            with suppress(
                EOFError, FileNotFoundError
            ):  # This raises if the disk or a permission is at fault.
                folder.read_ranges([Range(inner, start, np.empty(stretches.sizes[failed], np.uint8).data)])
            raise self._changed(name, "it could not be read to its end")

    def _read_runs(
        self, folder: Storage, runs: list[_Run], stretches: Stretches, addresses: np.ndarray, afresh: bool
    ) -> None:
        buffers = [np.empty(run.stop - run.start, np.uint8) for run in runs]
        ranges = [Range(self._locate(run.name)[1], run.start, into.data) for run, into in zip(runs, buffers)]

        def deliver() -> None:
            for run, buffer in zip(runs, buffers):
                for number in run.members:
                    first, size = stretches.starts.item(number) - run.start, stretches.sizes.item(number)
                    ctypes.memmove(addresses.item(number), address_of(buffer) + first, size)
            members = [number for run in runs for number in run.members]
            self._check(stretches.where(members), addresses[members])

        if afresh:
            folder.read_ranges(ranges)
            deliver()
        else:
            sizes = {one.name: stretches.file_sizes.item(run.members[0]) for one, run in zip(ranges, runs)}
            folder.read_checked(ranges, deliver, sizes)

    def _locate(self, name: str) -> tuple[Storage, str]:
        """A list may name images above its own folder."""
        inner = name
        while inner.startswith("../"):
            inner = inner[3:]
        ups = name[: len(name) - len(inner)]
        if ups not in self._folders:
            self._folders[ups] = self._open_folder(joined(self.root, ups))
        return self._folders[ups], inner

    def _check_size(self, name: str, expected: int) -> None:
        folder, inner = self._locate(name)
        try:
            size = folder.size(inner)
        except (FileNotFoundError, NotADirectoryError):
            raise CorruptError(
                f"{folder.where(inner)} is missing, and the table holds only an index into it; restore it, "
                f"or, if {self.root} has moved, say where to with ty.open(path, source=...)"
            ) from None
        if size != expected:
            raise self._changed(name, f"it has {size:,} bytes, and had {expected:,}")

    def _changed(self, name: str, cause: str) -> CorruptError:
        folder, inner = self._locate(name)
        return CorruptError(
            f"{folder.where(inner)} has changed since it was indexed: {cause}; restore it, or pack again"
        )


def _runs(stretches: Stretches) -> Iterator[_Run]:
    run = None
    for number, (start, size) in enumerate(zip(stretches.starts.tolist(), stretches.sizes.tolist())):
        name = stretches.name(number)
        is_near = run and run.name == name and 0 <= start - run.stop <= _MOST_GAP_BYTES
        if run and is_near and start + size - run.start <= _MOST_RUN_BYTES:
            run.members.append(number)
            run = run._replace(stop=start + size)
        else:
            if run:
                yield run
            run = _Run(name, start, start + size, [number])
    if run:
        yield run
