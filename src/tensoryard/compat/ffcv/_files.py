"""From what FFCV calls a dataset, one file, to a table, which is a folder."""

from __future__ import annotations

import errno
import fcntl
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from tensoryard.errors import MismatchError
from tensoryard.format import clean, erase
from tensoryard.packing import Source, beton_source, pack
from tensoryard.runtime import warn_caller
from tensoryard.storage import Location, open_storage
from tensoryard.table import Table, reader_of
from tensoryard.table import open as open_table

# Scripts check that their dataset is a file, so the writer leaves this note there. It is a stored format.
_NOTE = b"tensoryard: the records are in the folder that has this file's name plus '.table'.\n"
_STAMP = re.compile(r"\d+-\d+")


def _note_for(table: Table) -> bytes:
    summary = reader_of(table).summary()
    return _NOTE + f"{summary.records}:{summary.digest:016x}\n".encode()


def _file_at(fname: Location) -> Path | None:
    """The real path of a dataset's file, or None if `fname` is a folder or a URL."""
    storage = open_storage(fname)
    is_file = storage.is_local and not os.path.isdir(storage.where())
    return Path(storage.where()).resolve() if is_file else None


def write_dataset(fname: Location, source: Source, workers: int | None) -> None:
    """Replace the dataset at `fname`. A failure leaves the old one."""
    file = _file_at(fname)
    folder = fname if file is None else f"{file}.table"
    table = pack(source, folder, workers=workers, mode="overwrite")
    if file is not None:
        note = _note_for(table)
        open_storage(file.parent).write(file.name, [note], len(note))
    clean(open_storage(folder))


def open_dataset(fname: Location | Table, workers: int | None, types: Mapping[str, int]) -> Table:
    """A table, what DatasetWriter wrote, or a cached copy of a file that FFCV wrote, read with `types`."""
    if isinstance(fname, Table):
        return fname
    if (file := _file_at(fname)) is None:
        return open_table(fname)
    with file.open("rb") as opened:
        start = opened.read(2 * len(_NOTE))
    if not start.startswith(_NOTE):
        return _cached(file, workers, types)
    folder, remedy = f"{file}.table", "copy or rename the file and its folder together"
    if not os.path.isdir(folder):
        raise FileNotFoundError(errno.ENOENT, f"The folder with the records is missing; {remedy}", folder)
    if _note_for(table := open_table(folder)) != start:
        raise MismatchError(f"{folder} holds other records than {file} was written with; {remedy}")
    return table


def _cache_folders(file: Path) -> list[Path]:
    """Where copies of `file` may be, the best place first."""
    name = f"{file.name[:64]}-{xxh3_64_hexdigest(os.fsencode(file))}"
    if chosen := os.environ.get("TENSORYARD_CACHE"):
        return [Path(chosen, name).expanduser()]
    personal = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tensoryard", name).expanduser()
    return [Path(f"{file}.cache"), personal]


def _is_writable(folder: Path) -> bool:
    return os.access(next(path for path in (folder, *folder.parents) if path.exists()), os.W_OK)


@contextmanager
def _taking_turns(folder: Path) -> Iterator[None]:
    """One rank packs while the others wait. On a disk without locks all pack, and one commits."""
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "ab") as lock:
        with suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _cached(file: Path, workers: int | None, types: Mapping[str, int]) -> Table:
    status, folders = file.stat(), _cache_folders(file)
    stamp = f"{status.st_size}-{status.st_mtime_ns}"
    for folder in folders:
        with suppress(FileNotFoundError):
            return open_table(folder / stamp)
    folder = next(filter(_is_writable, folders), folders[-1])
    with _taking_turns(folder):
        with suppress(FileNotFoundError):
            return open_table(folder / stamp)
        warn_caller(f"packing {file} into {folder / stamp}, once; set TENSORYARD_CACHE to choose the place")
        for stale in folder.iterdir():
            if stale.name != stamp and _STAMP.fullmatch(stale.name):
                erase(open_storage(stale))
                with suppress(OSError):
                    stale.rmdir()
        with suppress(FileExistsError):
            pack(beton_source(str(file), types), folder / stamp, workers=workers)
        return open_table(folder / stamp)
