"""Atomic, durable creation of files on a disk: each is a draft until it is whole, and then gets its name."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from tensoryard.storage._protocol import Buffer, FencedError, cut

_WRITE_BUFFER_BYTES, _WRITE_BEHIND_BYTES = 256 << 10, 4 << 20
_NO_LINKS = (errno.ENOSYS, errno.EPERM, errno.EOPNOTSUPP)


def _sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network disks cannot sync a folder, and need not.
            raise
    finally:
        os.close(descriptor)


def _make_folder(path: str) -> None:
    if not os.path.isdir(path):
        _make_folder(os.path.dirname(path))
        with suppress(FileExistsError):
            os.mkdir(path)
        _sync_folder(os.path.dirname(path))


def touch(path: str) -> None:
    _make_folder(os.path.dirname(path))
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666))


def write_behind(file: BinaryIO, chunks: Iterable[Buffer]) -> None:
    """Keep the disk busy while the file grows, so that little is left for fsync."""
    started = written = 0
    for chunk in cut(chunks, _WRITE_BEHIND_BYTES):
        written += file.write(chunk)
        if written - started >= _WRITE_BEHIND_BYTES and hasattr(os, "posix_fadvise"):
            # Linux starts to write these pages and, since they are not clean yet, keeps them cached.
            with suppress(OSError):
                os.posix_fadvise(file.fileno(), started, written - started, os.POSIX_FADV_DONTNEED)
            started = written


def _draft_name(path: str) -> str:
    return f"{path}.{os.urandom(4).hex()}.tmp"


def link(draft: str, path: str) -> None:
    """Unlike a rename, a link fails if the name is taken, and it is atomic on network disks too."""
    try:
        os.link(draft, path)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        cause = (
            f"This file system has no hard links ({error.strerror}), which commits need; write to a local "
            "disk, NFS or Lustre, or for a mounted bucket to its s3:// URL"
        )
        raise OSError(errno.EOPNOTSUPP, cause, os.path.dirname(path)) from None


@contextmanager
def draft_of(path: str, give_name: Callable[[str, str], None]) -> Iterator[str]:
    """The path for a file that then becomes `path`, atomically and durably, by `give_name(draft, path)`."""
    _make_folder(folder := os.path.dirname(path))
    draft = _draft_name(path)
    try:
        yield draft
        try:
            give_name(draft, path)
        except FileNotFoundError:
            raise FencedError(
                f"{folder} was cleaned or removed while {os.path.basename(path)} was written "
                "there; write what came after the last commit again, with a new writer"
            ) from None
    except OSError as error:
        error.filename = error.filename or path
        raise
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)
    _sync_folder(folder)


@contextmanager
def new_file(path: str, give_name: Callable[[str, str], None]) -> Iterator[BinaryIO]:
    with draft_of(path, give_name) as draft, open(draft, "xb", buffering=_WRITE_BUFFER_BYTES) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def create_zeroed(path: str, header: bytes, size: int) -> None:
    """Like `Storage.create`, of a file of `size` bytes that are zero after `header`, to be mapped."""
    with new_file(os.path.abspath(path), link) as file:
        file.write(header)
        file.truncate(size)
        # A full disk must be an error now: under a mapping it would kill the process with SIGBUS.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)


def check_links(folder: str, name: str) -> None:
    """Try a link between two drafts of `name`, in `folder` or the nearest one above it that exists."""
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    first, second = (_draft_name(os.path.join(folder, name)) for _ in range(2))
    try:
        open(first, "xb").close()
        link(first, second)
    except OSError as error:
        if error.errno == errno.EOPNOTSUPP:  # The write itself reports all else, and more exactly.
            raise
    finally:
        for path in first, second:
            with suppress(OSError):
                os.unlink(path)
