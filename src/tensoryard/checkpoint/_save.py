"""Saving: the steps that ranks take together, on the calling thread or in the background."""

from __future__ import annotations

import json
import os
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist

from tensoryard.checkpoint._collector import collector_paused
from tensoryard.checkpoint._flatten import FlatState
from tensoryard.checkpoint._merge import describe, merge
from tensoryard.checkpoint._shards import Shard, finish_device_work, stream_bytes
from tensoryard.checkpoint._writing import Draft, Written, chunk_name
from tensoryard.format import NewTensor
from tensoryard.ranks import Agreement
from tensoryard.runtime import ALIGNMENT, BufferPool, Latch
from tensoryard.storage import Location, Storage, open_storage
from tensoryard.transfer import snapshot


@collector_paused()
def save(state: Any, path: Location, group: dist.ProcessGroup | None = None) -> None:
    """Write a checkpoint, replacing the one at `path` atomically. Every rank of `group` must call it.

    When it returns the checkpoint is on disk. If any rank fails, all raise, and `path` holds the old
    checkpoint or the new one, whole.
    """
    job = Save("save", storage_at(path), group)
    wait_for_background()
    with job.agreement:
        flat = FlatState(state)
        finish_device_work(flat.shards)
        job.run(flat)


def save_async(state: Any, path: Location, group: dist.ProcessGroup | None = None) -> Saving:
    """Like `save`, but return once the state is copied. It first waits for an earlier background save."""
    return Save("save_async", storage_at(path), group).start(state)


def storage_at(path: Location) -> Storage:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"a checkpoint's path must be a str or a PathLike, not {type(path).__name__}")
    return open_storage(path)


def _to_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), check_circular=False).encode()


class Save:
    """One save on one rank. The first rank plans and commits, and calls `before` and `after` around that."""

    def __init__(
        self,
        what: str,
        storage: Storage,
        group: dist.ProcessGroup | None,
        timeout: float | None = None,
        before: Callable[[], None] = lambda: None,
        after: Callable[[], None] = lambda: None,
    ) -> None:
        self.agreement = Agreement(what, group, timeout)
        self._draft, self._before, self._after = Draft(storage), before, after
        self._ranks = [0]
        # Large messages travel as JSON, which is quick; a single process needs none.
        self._pack: Callable[[Any], Any] = lambda value: value
        self._unpack: Callable[[Any], Any] = self._pack
        if self.agreement.size > 1:
            self._ranks = dist.get_process_group_ranks(group or dist.distributed_c10d._get_default_group())
            self._pack, self._unpack = _to_json, json.loads

    def run(self, state: FlatState) -> None:
        agreement, draft = self.agreement, self._draft
        with draft.deleted_on_failure():
            description = self._pack(describe(state, self._ranks))
            writer, chunks, sources = self._unpack(agreement.deal(description, self._plan))
        if agreement.rank != 0:
            draft = Draft(draft.storage, writer)
            draft.check_shared(agreement.timeout / 2)
        with draft.deleted_on_failure():
            tensors = []
            for (_, name, offsets, sizes), source in zip(chunks, sources):
                shard, sizes = state.shards[source], tuple(sizes)
                name = chunk_name(name, offsets, sizes == shard.shape)
                tensors.append(NewTensor(name, shard.dtype, sizes, stream_bytes(shard.view(offsets, sizes))))
            written = draft.write(agreement.rank, tensors)
        agreement.decide(tuple(written), self._commit)

    @collector_paused()
    def _plan(self, descriptions: list[Any]) -> list[Any]:
        self._layout, self._chunks, sources = merge(map(self._unpack, descriptions))
        self._before()
        self._draft.make_room()
        if len(descriptions) > 1:
            self._draft.light_beacon()
        return [self._pack((self._draft.writer, *orders)) for orders in zip(self._chunks, sources)]

    def _commit(self, reports: list[Any]) -> None:
        self._draft.commit(self._layout, self._chunks, [Written(*report) for report in reports])
        self._after()

    def start(self, state: Any) -> Saving:
        """Copy the state, and go on in the background."""
        global _background
        wait_for_background()
        with ExitStack() as stack:
            stack.enter_context(self.agreement)  # Tells the others if this rank gets no further.
            with collector_paused():
                staged = [FlatState(state)]
                _stage(staged[0].shards)
            stack.pop_all()

        def finish() -> None:
            with self.agreement:
                self.run(staged.pop())

        saving = Saving(finish, self._draft.storage.where())
        _background = os.getpid(), saving._finished
        return saving


@cache
def _staging_pool(gpu: torch.device | None) -> BufferPool:
    return BufferPool(False) if gpu is None else BufferPool(True, gpu)


def _stage(shards: list[Shard]) -> None:
    """Point the shards at copies, in memory that the next save will use again."""
    sources = [shard.local for shard in shards]
    starts = list(accumulate((-(-source.nbytes // ALIGNMENT) * ALIGNMENT for source in sources), initial=0))
    gpu = next((source.device for source in sources if source.is_cuda), None)
    block = torch.from_numpy(_staging_pool(gpu).take(starts[-1] + ALIGNMENT))
    typed = {dtype: block.view(dtype) for dtype in {source.dtype for source in sources}}
    for shard, source, start in zip(shards, sources, starts):
        strides = [*accumulate(reversed(source.shape), lambda a, b: a * b, initial=1)][-2::-1]
        shard.local = typed[source.dtype].as_strided(source.shape, strides, start // shard.dtype.itemsize)
    snapshot(sources, [shard.local for shard in shards])


class Saving:
    """A save that runs in the background. The process does not exit before it ends."""

    def __init__(self, work: Callable[[], None], where: str) -> None:
        self._finished = Latch()
        self._errors: list[BaseException] = []
        self._unheard = weakref.finalize(self, _warn_unheard, self._errors, where, os.getpid())
        threading.Thread(target=self._run, args=(work,), name="tensoryard-checkpoint", daemon=False).start()

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They hold the copy of the state.
            self._errors.append(error)
        finally:
            self._finished.open()
            del self, work  # An error holds this frame, which must not keep the handle from being dropped.

    def _succeeds(self) -> bool:
        self._finished.wait()
        return not self._errors

    def done(self) -> bool:
        """Whether `wait` would return, or raise, at once."""
        return self._finished.is_open

    def wait(self) -> None:
        """Return once the checkpoint is committed; raise if any rank failed."""
        self._finished.wait()
        self._unheard.detach()
        if self._errors:
            raise self._errors[0]


def _warn_unheard(errors: list[BaseException], where: str, process: int) -> None:
    if errors and process == os.getpid():
        warnings.warn(f"the save to {where} failed, and nothing waited for it: {errors[0]!r}", stacklevel=1)


_background: tuple[int, Latch] | None = None  # The newest background save, and the process that runs it.


def wait_for_background() -> None:
    """Saves and loads happen in the order of their calls, and only one copy of the state is staged."""
    if _background is not None and _background[0] == os.getpid():
        _background[1].wait()
