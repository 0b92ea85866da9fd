"""The Ray engine: each piece is a task on the user's cluster, and workers store the parts themselves."""

from __future__ import annotations

import dataclasses
import glob
import os
import re
import socket
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from tensoryard.packing._datasets import IterableSource
from tensoryard.packing._engine import Outcome, WorkerLost, in_order
from tensoryard.packing._journal import Journal
from tensoryard.packing._task import Packed, PackPiece, Piece
from tensoryard.storage import LocalFolder, Storage

try:
    import ray
except ImportError as error:
    raise ImportError("the engine 'ray' needs Ray: pip install 'tensoryard[ray]'") from error

_RETRIES = 3  # Of a task whose worker or node died.
_TASKS_FOR_A_CPU = 2  # Waiting tasks keep workers busy, and tell an autoscaler to add some.
_CANCEL_SECONDS = 10
# These lead to a machine's own role, and mean nothing on another.
_OF_ONE_MACHINE = ("AWS_CONTAINER_", "AWS_WEB_IDENTITY_", "AWS_ROLE_")


@dataclasses.dataclass(frozen=True)
class _Job:
    work: PackPiece
    storage: Storage | None
    landmark: str | None  # A file of the source, which every worker must see.
    aws: Mapping[str, str]  # Here and not in a runtime_env, which Ray shows in its dashboard and logs.

    def pack(self, piece: Piece) -> Packed:
        # With on_error="skip", a worker without the source would quietly skip its whole piece.
        if self.landmark is not None and not os.path.lexists(self.landmark):
            raise _unshared(self.landmark)
        if isinstance(self.storage, LocalFolder) and not Journal(self.storage, self.work.writer_id).is_open():
            raise _unshared(f"the pack in {self.storage.where()} (unless it was just cleaned)")
        with _aws_settings(self.aws):
            return self.work(piece, self.storage)


def _unshared(what: str) -> WorkerLost:
    return WorkerLost(
        f"the Ray worker on {socket.gethostname()} cannot see {what}; use an s3:// URL, or a disk that "
        "every node mounts at that path"
    )


@contextmanager
def _aws_settings(settings: Mapping[str, str]) -> Iterator[None]:
    """For one task only, since the worker runs the user's other tasks too."""
    # The worker's own token would not go with the driver's keys.
    dropped = ["AWS_SESSION_TOKEN"] if "AWS_ACCESS_KEY_ID" in settings else []
    before = {name: os.environ.pop(name, None) for name in {*settings, *dropped}}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@lru_cache(1)
def _job_at(reference: Any) -> _Job:
    """Unpickled once in a worker, since a source may list millions of files."""
    return ray.get(reference)


def _pack_piece(references: list[Any], piece: Piece) -> Outcome:
    return Outcome.of(lambda: _job_at(references[0]).pack(piece))


def _landmark(path: str | None) -> str | None:
    if path is None or "://" in path:
        return None
    if os.path.isdir(path):  # Its entries, since a disk that is not mounted leaves an empty folder.
        path = os.path.join(glob.escape(path), "*")
    elif os.path.exists(path):
        return path
    else:
        path = re.sub(r"\{[^{}]*\}", "*", path)  # As in shard-{000..127}.tar
    return next(glob.iglob(path, recursive=True), None)


def join_cluster() -> None:
    """Connect to a cluster that is running, and never start one."""
    try:
        if not ray.is_initialized():
            ray.init(address="auto", logging_level="error", log_to_driver=False)
    except ConnectionError as error:
        raise ConnectionError(
            f"found no Ray cluster; start one with `ray start`, or set RAY_ADDRESS ({error})"
        ) from None


def map_on_ray(
    work: PackPiece, pieces: Iterable[Piece], workers: int | None, storage: Storage | None, path: str | None
) -> Generator[Packed, None, None]:
    """`work(piece, storage)` for each piece, in order. Closing the iterator cancels the tasks."""
    if not ray.is_initialized():
        ray.init()
    if isinstance(work.source, IterableSource):  # Its pieces carry their items; the iterator stays here.
        work = dataclasses.replace(work, source=IterableSource(()))
    aws = {k: v for k, v in os.environ.items() if k.startswith("AWS_") and not k.startswith(_OF_ONE_MACHINE)}
    try:
        job = ray.put(_Job(work, storage, _landmark(path), aws))
    except TypeError as error:
        raise TypeError(
            f"the source cannot be pickled for Ray's workers ({error.__cause__ or error}); open its files "
            "and connections on first use, or use the engine 'local'"
        ) from error
    remote = ray.remote(num_cpus=1, max_retries=_RETRIES)(_pack_piece)
    running: dict[Future[Outcome], Any] = {}

    def start(piece: Piece) -> Future[Outcome]:
        reference = remote.remote([job], piece)
        running[future := reference.future()] = reference
        future.add_done_callback(running.pop)
        return future

    def at_once() -> int:
        return workers or _TASKS_FOR_A_CPU * max(int(ray.cluster_resources().get("CPU", 0)), 1)

    try:
        yield from in_order(start, pieces, at_once)
    except ray.exceptions.RayError as error:
        raise WorkerLost(f"Ray gave up on a packing task: {error}") from error
    finally:
        for _ in range(_CANCEL_SECONDS):  # Ray drops a cancel that comes just as its task starts.
            left = running.copy()
            for reference in left.values():
                ray.cancel(reference, force=True)
            if not wait(left, 1).not_done:
                break
