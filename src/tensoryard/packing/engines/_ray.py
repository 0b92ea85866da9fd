"""The Ray engine: tasks run on the user's cluster, and reach the storage themselves."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from tensoryard.packing.engines._engine import Engine, Outcome, Work, WorkerLost, in_order
from tensoryard.storage import Storage

try:
    import ray
except ImportError as error:
    raise ImportError("the engine 'ray' needs Ray: pip install ray") from error

_RETRIES = 3  # Of a task whose worker or node died.
_TASKS_FOR_A_CPU = 2  # Waiting tasks keep workers busy, and tell an autoscaler to add some.
_CANCEL_SECONDS = 10
# These lead to a machine's own role, and mean nothing on another.
_OF_ONE_MACHINE = ("AWS_CONTAINER_", "AWS_WEB_IDENTITY_", "AWS_ROLE_")


@dataclasses.dataclass(frozen=True)
class _Job:
    work: Work
    storage: Storage | None
    aws: Mapping[str, str]  # Here and not in a runtime_env, which Ray shows in its dashboard and logs.

    def run(self, task: Any) -> Any:
        with _aws_settings(self.aws):
            return self.work(task, self.storage)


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


def _run_task(references: list[Any], task: Any) -> Outcome:
    return Outcome.of(lambda: _job_at(references[0]).run(task))


def _join_cluster() -> None:
    try:
        if not ray.is_initialized():
            ray.init(address="auto", logging_level="error", log_to_driver=False)
    except ConnectionError as error:
        raise ConnectionError(
            f"found no Ray cluster; start one with `ray start`, or set RAY_ADDRESS ({error})"
        ) from None


def _map_on_ray(
    work: Work, tasks: Iterable[Any], workers: int | None, storage: Storage | None, may_fork: bool
) -> Generator[Any, None, None]:
    if not ray.is_initialized():
        ray.init()
    aws = {k: v for k, v in os.environ.items() if k.startswith("AWS_") and not k.startswith(_OF_ONE_MACHINE)}
    try:
        job = ray.put(_Job(work, storage, aws))
    except TypeError as error:
        raise TypeError(
            f"the source cannot be pickled for Ray's workers ({error.__cause__ or error}); open its files "
            "and connections on first use, or use the engine 'local'"
        ) from error
    remote = ray.remote(num_cpus=1, max_retries=_RETRIES)(_run_task)
    running: dict[Future[Outcome], Any] = {}

    def start(task: Any) -> Future[Outcome]:
        reference = remote.remote([job], task)
        running[future := reference.future()] = reference
        future.add_done_callback(running.pop)
        return future

    def at_once() -> int:
        return workers or _TASKS_FOR_A_CPU * max(int(ray.cluster_resources().get("CPU", 0)), 1)

    try:
        yield from in_order(start, tasks, at_once)
    except ray.exceptions.RayError as error:
        raise WorkerLost(f"Ray gave up on a packing task: {error}") from error
    finally:
        for _ in range(_CANCEL_SECONDS):  # Ray drops a cancel that comes just as its task starts.
            left = running.copy()
            for reference in left.values():
                ray.cancel(reference, force=True)
            if not wait(left, 1).not_done:
                break


ENGINE = Engine(_map_on_ray, is_cluster=True, join=_join_cluster)
