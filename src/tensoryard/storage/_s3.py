"""Files under a prefix of an S3 bucket, through obstore."""

from __future__ import annotations

import errno
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

from tensoryard.runtime import for_each
from tensoryard.storage._protocol import Buffer, FileInfo, NameTest, Range, Storage, pieces_of

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import ClientConfig, RetryConfig, S3Store

Result = TypeVar("Result")

# Until a server has answered, a failure is likely a wrong address, which should be reported in seconds.
FIRST_RETRIES: RetryConfig = {"max_retries": 10, "retry_timeout": timedelta(minutes=3)}
# From then on, a job should outlive a restart of the server. The random pauses hardly grow at base 2.
RETRIES: RetryConfig = {
    "max_retries": 200,
    "retry_timeout": timedelta(minutes=3),
    "backoff": {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=10), "base": 4},
}
READS_AT_ONCE = 64  # In a whole process.
READ_BYTES = 4 << 20
UPLOADS_AT_ONCE = 6  # For each file.
UPLOAD_BYTES = 8 << 20
_MOST_UPLOADS = 10_000  # S3's limit on the pieces of one object.
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")

_reading = threading.BoundedSemaphore(READS_AT_ONCE)
_client_process: int | None = None


def _check_process() -> None:
    """obstore's threads do not survive a fork, and a child would wait for them for ever."""
    global _client_process
    if _client_process not in (None, os.getpid()):
        raise RuntimeError(
            "S3 cannot be used in a process that was forked after its parent used it; start workers with "
            'multiprocessing_context="spawn", use ty.Loader, whose workers are threads, or give ty.pack '
            "workers=0"
        )
    _client_process = os.getpid()


class _Server:
    """The clients of a bucket, which read the `AWS_*` variables `settings` by themselves."""

    def __init__(self, bucket: str, settings: frozenset[tuple[str, str]]) -> None:
        try:
            from obstore.store import S3Store
        except ImportError as error:
            raise ImportError("s3:// paths need obstore: pip install obstore") from error
        plain = any("ENDPOINT" in name and value.lower().startswith("http://") for name, value in settings)
        # The default of 30 s for a whole request would fail a slow link that is making progress.
        options: ClientConfig = {"allow_http": plain, "timeout": "10min", "read_timeout": "60s"}
        self.client = S3Store(bucket, client_options=options, retry_config=FIRST_RETRIES)
        self._patient_client = S3Store(bucket, client_options=options, retry_config=RETRIES)

    def note_answer(self) -> None:
        self.client = self._patient_client


_server_for = lru_cache(maxsize=16)(_Server)  # Folders share connections.


def _info(name: str, about: ObjectMeta) -> FileInfo:
    return FileInfo(name, about["size"], about["e_tag"] or about["last_modified"].isoformat())


class _Transient(OSError):
    """A failure that obstore does not retry: a listing or an error is cut short, or two creates clash."""


def _with_retries(request: Callable[[], Result]) -> Result:
    for pause in (0.1, 0.4, 1.6):
        with suppress(_Transient):
            return request()
        time.sleep(pause)
    return request()


def _translated(error: Exception, bucket: str, where: str) -> Exception:
    """obstore gives most failures one type, and tells them apart only in its message."""
    text = str(error).partition("\n\nDebug source:")[0]
    status = match[1] if (match := re.search(r"status code: (\d{3})", text)) else None
    code = match[1] if (match := re.search(r"<Code>(\w+)</Code>", text)) else status
    kind = type(error).__name__
    if code == "NoSuchBucket":
        cause = f"There is no bucket {bucket!r}; check its name and AWS_ENDPOINT_URL"
        return FileNotFoundError(errno.ENOENT, cause, where)
    if status in ("401", "403") or kind in ("PermissionDeniedError", "UnauthenticatedError"):
        cause = f"S3 refused access ({code}); check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and their rights"
        return PermissionError(errno.EACCES, cause, where)
    if isinstance(error, FileNotFoundError) and code != "NoSuchUpload":
        return FileNotFoundError(errno.ENOENT, "No such file", where)
    if status == "409":
        return _Transient(errno.EBUSY, f"S3 reports a conflict with another request ({code})", where)
    if kind == "AlreadyExistsError":
        return FileExistsError(errno.EEXIST, "File exists", where)
    if status == "416":
        return EOFError(where)
    hint = "" if status else "; check the network, AWS_ENDPOINT_URL, AWS_REGION and AWS_ACCESS_KEY_ID"
    failure = _Transient if "response body" in text else OSError
    return failure(errno.EIO, f"S3 request failed ({' '.join(text.split())}){hint}", where)


class S3Folder(Storage):
    is_remote = True

    def __init__(self, url: str) -> None:
        self.url = "s3://" + url[len("s3://") :].rstrip("/")
        self._bucket, *folders = self.url[len("s3://") :].split("/")
        if not _BUCKET.fullmatch(self._bucket):
            raise ValueError(f"{url!r} names no valid bucket; write s3://BUCKET/PREFIX")
        if {"", ".", ".."} & set(folders) or re.search(r"[\x00-\x1f\x7f]", url):
            raise ValueError(
                f"{url!r} has '//', '.', '..' or a control character in its prefix; leave it out"
            )
        self._prefix = "".join(folder + "/" for folder in folders)
        self._server: _Server | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return S3Folder, (self.url,)  # Never the keys: each process has its own.

    def where(self, name: str = "") -> str:
        return f"{self.url}/{name}" if name else self.url

    def subfolder(self, name: str) -> Storage:
        return S3Folder(self.where(name))

    def names(self, prefix: str = "") -> list[str]:
        """Files, and sub-prefixes without their slash."""
        names = _with_retries(lambda: self._files_after(prefix[:-1])) if len(prefix) > 1 else None
        if names is None:
            names = _with_retries(self._all_names)
        return [name for name in dict.fromkeys(names) if name and name.startswith(prefix)]

    def _all_names(self) -> list[str]:
        with self._request() as client:
            listing = client.list_with_delimiter(self._prefix or None)
        keys = [*listing["common_prefixes"], *(about["path"] for about in listing["objects"])]
        return [key[len(self._prefix) :] for key in keys]

    def walk(self, skip: NameTest = lambda path: False) -> Iterator[FileInfo]:
        return (info for info in self._list() if not skip(info.name))

    def _list(self, after: str = "") -> Iterator[FileInfo]:
        """Every file at any depth, by its relative key, or those that sort behind `after`."""
        with self._request() as client:
            for page in client.list(self._prefix or None, offset=self._prefix + after if after else None):
                for about in page:
                    if key := about["path"][len(self._prefix) :]:  # Consoles mark a folder with a file.
                        yield _info(key, about)

    def _files_after(self, start: str) -> list[str] | None:
        """A short cut to the manifests, which sort behind all parts. None if it meets a sub-prefix."""
        names = []
        for key, *_ in self._list(start):
            if "/" in key:
                return None
            names.append(key)
        return names

    def stat(self, name: str) -> FileInfo:
        with self._request(name) as client:
            return _info(name, client.head(self._prefix + name))

    def read(self, name: str) -> bytes:
        def get() -> bytes:
            with self._request(name) as client:
                return bytes(client.get(self._prefix + name).bytes())

        return _with_retries(get)

    def read_ranges(self, ranges: Sequence[Range]) -> None:
        for_each(self._read_range, pieces_of(ranges, READ_BYTES), READS_AT_ONCE)

    def _read_range(self, request: Range) -> None:
        name, start, into = request
        with self._request(name) as client, _reading:
            found = memoryview(client.get_range(self._prefix + name, start=start, length=len(into)))
            if len(found) < len(into):
                raise EOFError(self.where(name))
            into[:] = found

    def write(self, name: str, chunks: Iterable[Buffer], size: int) -> None:
        # obstore may hold on to a piece after asking for the next, so it gets copies.
        views = (memoryview(chunk) for chunk in chunks)
        pieces = (bytes(v[at : at + UPLOAD_BYTES]) for v in views for at in range(0, len(v), UPLOAD_BYTES))
        with self._request(name) as client:
            client.put(
                self._prefix + name,
                pieces if size > UPLOAD_BYTES else b"".join(pieces),
                chunk_size=max(UPLOAD_BYTES, -(-size // _MOST_UPLOADS)),
                max_concurrency=UPLOADS_AT_ONCE,
            )

    def create(self, name: str, data: bytes) -> None:
        def put() -> None:
            with self._request(name) as client:
                client.put(self._prefix + name, data, mode="create")

        _with_retries(put)

    def copy(self, name: str, source: Storage, source_name: str) -> None:
        if not isinstance(source, S3Folder) or source._bucket != self._bucket:
            raise OSError(errno.EXDEV, "S3 copies only within a bucket", source.where(source_name))
        with self._request(name) as client:
            client.copy(source._prefix + source_name, self._prefix + name)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError), self._request(name) as client:
            client.delete(self._prefix + name)

    @contextmanager
    def _request(self, name: str = "") -> Iterator[S3Store]:
        """The client, whose failures inside become OSErrors."""
        _check_process()
        try:
            if self._server is None:
                settings = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
                self._server = _server_for(self._bucket, settings)
            yield self._server.client
            self._server.note_answer()
        except Exception as error:
            # Others come from the caller's chunks. A missing object is a built-in error without a number.
            missing = isinstance(error, FileNotFoundError) and error.errno is None
            if missing or "obstore" in type(error).__module__:
                raise _translated(error, self._bucket, self.where(name)) from None
            raise
