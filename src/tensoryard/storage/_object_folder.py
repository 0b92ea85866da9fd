"""Files under a prefix of a bucket, through obstore. What one cloud has of its own is in its `Bucket`."""

from __future__ import annotations

import errno
import os
import re
import threading
import time
import uuid
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

from tensoryard.runtime import for_each
from tensoryard.storage._bucket import Bucket, Patience
from tensoryard.storage._obstore_errors import Complaint, Remedy, is_of_obstore
from tensoryard.storage._protocol import (
    Buffer,
    FileInfo,
    NameTest,
    Range,
    Repeatable,
    Storage,
    cut,
    pieces_of,
)

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import ObjectStore

Result = TypeVar("Result")

PAUSES = (0.1, 0.4, 1.6)  # Before each further try after a failure that obstore does not retry.
READS_AT_ONCE = 64  # In a whole process.
READ_BYTES = 4 << 20
UPLOADS_AT_ONCE = 6  # For each file.
UPLOAD_BYTES = 8 << 20
_MOST_BYTES_KEPT = 128 << 20  # Of an upload whose chunks come only once, so that it can begin again.
_QUICK_UPLOAD_BYTES = 256 << 10
_MOST_UPLOADS = 10_000  # The limit on the pieces of one object.
_PROBES = 3
_PAGE_KEYS = 1000  # What a server lists in one answer.
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_UNREADABLE = re.compile(r"(^|/)\.{0,2}/|(^|/)\.\.?$|[\x00-\x1f\x7f]")  # Keys that obstore refuses.

_reading = threading.BoundedSemaphore(READS_AT_ONCE)
_client_process: int | None = None


def _check_process() -> None:
    """obstore's threads do not survive a fork, and a child would wait for them for ever."""
    global _client_process
    if _client_process not in (None, os.getpid()):
        raise RuntimeError(
            "a bucket cannot be used in a process that was forked after its parent used one; start workers "
            'with multiprocessing_context="spawn", give ty.Loader processes=0, or give ty.pack '
            "workers=0"
        )
    _client_process = os.getpid()


def _info(name: str, about: ObjectMeta) -> FileInfo:
    return FileInfo(name, about["size"], about["e_tag"] or about["last_modified"].isoformat())


def _patience_for(upload_bytes: int) -> Patience:
    return Patience.UPLOAD if upload_bytes > _QUICK_UPLOAD_BYTES else Patience.USUAL


def _kept(pieces: Iterator[Buffer]) -> Repeatable:
    sent: list[Buffer] = []

    def from_the_first() -> Iterator[Buffer]:
        yield from sent.copy()
        for piece in pieces:
            sent.append(piece)
            yield piece

    return Repeatable(from_the_first)


class ObjectFolder(Storage):
    """A cloud is a subclass that gives `scheme` and `_find_bucket`."""

    is_remote = True
    scheme: str

    def __init__(self, url: str) -> None:
        path = url.partition("://")[2].rstrip("/")
        self.url = f"{self.scheme}://{path}"
        self._bucket_name, *folders = path.split("/")
        if not _BUCKET.fullmatch(self._bucket_name):
            raise ValueError(f"{url!r} names no valid bucket; write {self.scheme}://BUCKET/PREFIX")
        if _UNREADABLE.search(path):
            raise ValueError(
                f"{url!r} has '//', '.', '..' or a control character in its prefix; leave it out"
            )
        self._prefix = "".join(folder + "/" for folder in folders)
        self._bucket: Bucket | None = None

    @abstractmethod
    def _find_bucket(self, name: str) -> Bucket:
        """The way to a bucket under today's settings, shared with other folders."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.url,)  # Never the keys: each process has its own.

    def where(self, name: str = "") -> str:
        return f"{self.url}/{name}" if name else self.url

    def subfolder(self, name: str) -> Storage:
        return type(self)(self.where(name))

    def names(self, prefix: str = "") -> list[str]:
        names = self._files_after(prefix[:-1]) if len(prefix) > 1 else None
        if names is None:
            names = self._all_names()
        return [name for name in dict.fromkeys(names) if name and name.startswith(prefix)]

    def names_from(self, after: str) -> tuple[list[str], bool]:
        keys = [info.name for info in islice(self._list(after), _PAGE_KEYS)]
        names = list(dict.fromkeys(key.partition("/")[0] for key in keys))
        if len(keys) < _PAGE_KEYS:
            return names, False
        return (names, True) if names == keys else (self._all_names(), False)  # A sub-prefix may be vast.

    def _files_after(self, start: str) -> list[str] | None:
        """A short cut to the manifests, which sort behind all parts. None if it meets a sub-prefix."""
        names = []
        for info in self._list(start):
            if "/" in info.name:
                return None
            names.append(info.name)
        return names

    def _all_names(self) -> list[str]:
        listing = self._request("", lambda client: client.list_with_delimiter(self._prefix or None))
        keys = [*listing["common_prefixes"], *(about["path"] for about in listing["objects"])]
        return [key[len(self._prefix) :] for key in keys]

    def walk(self, skip: NameTest = lambda path: False) -> Iterator[FileInfo]:
        return (info for info in self._list() if not skip(info.name))

    def _list(self, after: str = "") -> Iterator[FileInfo]:
        """Every file at any depth, by its relative key, or those that sort behind `after`."""
        unbroken: list[Iterator[Any]] = []  # After a failure, a new listing goes on behind the last key.

        def next_page(client: ObjectStore) -> Sequence[ObjectMeta]:
            offset = self._prefix + after if after else None
            pages = unbroken.pop() if unbroken else iter(client.list(self._prefix or None, offset=offset))
            page = next(pages, ())
            unbroken.append(pages)
            return page

        first = after  # Some servers ignore an offset.
        while page := self._request("", next_page):
            for about in page:
                # Consoles mark a folder with a file, whose key is empty here.
                if (key := about["path"][len(self._prefix) :]) > first:
                    after = key
                    yield _info(key, about)

    def stat(self, name: str) -> FileInfo:
        return _info(name, self._request(name, lambda client: client.head(self._prefix + name)))

    def read(self, name: str) -> bytes:
        return self._request(name, lambda client: bytes(client.get(self._prefix + name).bytes()))

    def read_ranges(self, ranges: Sequence[Range]) -> None:
        for_each(self._read_range, pieces_of(ranges, READ_BYTES), READS_AT_ONCE)

    def _read_range(self, request: Range) -> None:
        name, start, into = request
        with _reading:
            found = memoryview(
                self._request(
                    name, lambda client: client.get_range(self._prefix + name, start=start, length=len(into))
                )
            )
            if len(found) < len(into):
                raise EOFError(self.where(name))
            into[:] = found

    def write(self, name: str, chunks: Iterable[Buffer], size: int) -> None:
        # obstore may hold on to a piece after asking for the next, so it gets copies.
        copies: Iterable[Buffer] = Repeatable(lambda: map(bytes, cut(chunks, UPLOAD_BYTES)))
        comes_once = isinstance(chunks, Iterator)
        if is_kept := comes_once and size <= _MOST_BYTES_KEPT:
            copies = _kept(iter(copies))

        def put(client: ObjectStore) -> None:
            client.put(
                self._prefix + name,
                iter(copies) if size > UPLOAD_BYTES else b"".join(copies),
                chunk_size=max(UPLOAD_BYTES, -(-size // _MOST_UPLOADS)),
                max_concurrency=UPLOADS_AT_ONCE,
            )

        self._request(name, put, _patience_for(size), can_repeat=is_kept or not comes_once)

    def create(self, name: str, data: bytes, check: Callable[[], None] = lambda: None) -> None:
        self.check_create(name)
        check()
        self._put_if_absent(name, data, _patience_for(len(data)))

    def _put_if_absent(self, name: str, data: bytes, patience: Patience) -> None:
        self._request(name, lambda client: client.put(self._prefix + name, data, mode="create"), patience)

    def check_create(self, name: str) -> None:
        """Probe the bucket, once in a process: a server that ignores conditions would lose commits."""
        if (bucket := self._connected()).is_probed:
            return
        probe, fault = f"{name}.{uuid.uuid4().hex[:8]}.tmp", "ignores"
        try:
            for _ in range(_PROBES):  # A clean-up may delete the probe between the two puts.
                self.write(probe, [], 0)
                try:
                    self._put_if_absent(probe, b"", Patience.LITTLE)
                except FileExistsError:
                    bucket.is_probed = True
                    return
                except OSError as error:
                    fault = f"refuses ({error.strerror})"
                    break
        finally:
            with suppress(OSError):
                self.delete(probe)
        cause = f"Commits need conditional puts (If-None-Match), which this server {fault}; write elsewhere"
        raise OSError(errno.EOPNOTSUPP, cause + ", and copy the folder here to read it", self.url)

    def copy(self, name: str, source: Storage, source_name: str) -> None:
        if not isinstance(source, type(self)) or source._bucket_name != self._bucket_name:
            raise OSError(errno.EXDEV, "A server copies only within a bucket", source.where(source_name))
        try:
            self._request(name, lambda client: client.copy(source._prefix + source_name, self._prefix + name))
        except OSError:
            source.stat(source_name)  # Servers differ in how they report a missing source.
            raise

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._request(name, lambda client: client.delete(self._prefix + name))

    def _connected(self) -> Bucket:
        _check_process()
        if self._bucket is None:
            self._bucket = self._find_bucket(self._bucket_name)
        return self._bucket

    def _request(
        self,
        name: str,
        call: Callable[[ObjectStore], Result],
        patience: Patience = Patience.USUAL,
        can_repeat: bool = True,
    ) -> Result:
        """`call(client)`, again after a failure that has a remedy. obstore's errors become OSErrors."""
        pauses = iter(PAUSES if can_repeat else ())
        while True:
            bucket = self._connected()
            try:
                result = call(bucket.client(patience))
                bucket.has_answered = True
                return result
            except Exception as error:
                if not is_of_obstore(error):
                    raise
                failure = bucket.failure_of(Complaint.of(error), self.where(name))
            if failure.remedy is Remedy.RENEW_KEYS:
                self._bucket = None  # The program may have put new ones into the environment.
            if failure.remedy is not None:
                bucket.apply(failure.remedy)
            if failure.remedy is None or (pause := next(pauses, None)) is None:
                raise failure.error
            time.sleep(pause)
