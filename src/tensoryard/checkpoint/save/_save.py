"""The steps that ranks take together in a save, on the calling thread or in the background."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate, compress
from typing import Any, cast

import torch
import torch.distributed as dist

from tensoryard.checkpoint._background import Saving, wait_for_background
from tensoryard.checkpoint._collector import collector_paused
from tensoryard.checkpoint._folders import storage_at
from tensoryard.checkpoint._index import CHUNK_BYTES
from tensoryard.checkpoint._shards import Shard, finish_device_work
from tensoryard.checkpoint.save._chunk_writer import ChunkData, ChunkWriter
from tensoryard.checkpoint.save._describe import Description, describe
from tensoryard.checkpoint.save._draft import Draft, Written
from tensoryard.checkpoint.save._flatten import FlatState
from tensoryard.checkpoint.save._incremental import Increment
from tensoryard.checkpoint.save._orders import read_orders
from tensoryard.checkpoint.save._plan import make_plan
from tensoryard.checkpoint.save._plan_cache import plan_for
from tensoryard.checkpoint.save._stage import Stage
from tensoryard.format import check_can_commit
from tensoryard.ranks import Agreement
from tensoryard.runtime import ALIGNMENT
from tensoryard.storage import Location, Storage
from tensoryard.transfer import host_copies


def save(state: Any, path: Location, group: dist.ProcessGroup | None = None) -> None:
    """Write a checkpoint, replacing the one at `path` atomically. Every rank of `group` must call it.

    `state` is any nesting of dicts, lists, tensors, plain values and objects with a `state_dict`. `path` is
    a folder that all ranks see, or an s3:// URL. When the call returns the checkpoint is on disk. If any
    rank fails, all raise, and `path` holds the old checkpoint or the new one, whole.

        ty.save({"model": model, "optim": optim, "step": 100}, "runs/final")
    """
    job = Save("save", storage_at(path), group)
    wait_for_background()
    with job.agreement:
        flat = job.flatten(state)
        finish_device_work(flat.shards)
        job.run(flat)


def save_async(state: Any, path: Location, group: dist.ProcessGroup | None = None) -> Saving:
    """Like `save`, but return once the state is copied. It first waits for an earlier background save.

    Every rank of `group` must call it. The checkpoint at `path` is replaced once all have written their
    parts; the handle's `wait` returns then, or raises if any rank failed.

        saving = ty.save_async(state, "runs/final")
        ...  # Training goes on, and may change the state.
        saving.wait()
    """
    saving = Save("save_async", storage_at(path), group).prepare(state)
    saving._start()
    return saving


def save_alone(state: Any, path: Location) -> None:
    """A save by this process, whatever group it is in."""
    flat, draft = FlatState(state), Draft(storage_at(path))
    descriptions = [describe(flat, [0])]
    plan = make_plan(descriptions, CHUNK_BYTES)
    draft.make_room()
    written = ChunkWriter(draft, 0).write(_ordered_chunks(flat, plan.orders[0]))
    draft.commit(plan.layout(descriptions), plan.chunks, written)


class Save:
    """One save on one rank. The first rank plans and commits, and calls `before` and `after` around that.

    `before` gets every rank's `note`, and what it returns goes into the manifest.
    """

    def __init__(
        self,
        what: str,
        storage: Storage,
        group: dist.ProcessGroup | None,
        timeout: float | None = None,
        before: Callable[[list[Any]], dict[str, Any]] = lambda notes: {},
        after: Callable[[], None] = lambda: None,
        increment: Increment | None = None,
        note: Any = None,
    ) -> None:
        self.agreement = Agreement(what, group, timeout)
        self._draft, self._before, self._after = Draft(storage), before, after
        self._increment, self._note = increment, note
        self._ranks = [0]
        if self.agreement.size > 1:
            self._ranks = dist.get_process_group_ranks(group or dist.distributed_c10d._get_default_group())

    def flatten(self, state: Any) -> FlatState:
        flat = FlatState(state)
        if self.agreement.rank == 0:
            check_can_commit(self._draft.storage)
        return flat

    def prepare(self, state: Any, host_memory: float = math.inf, stage: Stage | None = None) -> Saving:
        """Let go of the state, and return the rest of the save, not yet started.

        Up to `host_memory` bytes are copied. The others are written: to `stage`, or else to their parts.
        """
        wait_for_background()
        staged = ExitStack()
        with ExitStack() as on_failure:
            on_failure.enter_context(self.agreement)  # Tells the others if this rank gets no further.
            on_failure.push(staged)
            rest = [self._let_go(self.flatten(state), host_memory, stage, staged)]
            on_failure.pop_all()

        def finish() -> None:
            with self.agreement, staged:
                rest.pop()()  # Popped, so that the copy is freed as soon as it is written.

        return Saving(finish, self._draft.storage.where())

    def run(self, state: FlatState) -> None:
        """All steps, in order. Ranks may differ in which of them they take in the background."""
        self._write_and_commit(self._chunks_of(state))

    def _let_go(
        self, state: FlatState, host_memory: float, stage: Stage | None, staged: ExitStack
    ) -> Callable[[], None]:
        if sum(_room_for(shard.local.nbytes) for shard in state.shards) <= host_memory:
            _copy_shards(state.shards)
            return partial(self.run, state)
        finish_device_work(state.shards)
        chunks = self._chunks_of(state)  # Of what several ranks hold, each needs only its share.
        live = chunks[: len(chunks) - _copy_last_chunks(chunks, host_memory)]
        if stage:
            stage.put(live, staged)
        if stage or not live:
            return partial(self._write_and_commit, chunks)
        writer, is_changed = self._open(chunks)
        writer.write(list(compress(live, is_changed)))
        copied = list(compress(chunks[len(live) :], is_changed[len(live) :]))
        return partial(self._finish, writer, copied)

    def _chunks_of(self, state: FlatState) -> list[ChunkData]:
        """Those that this rank is to write. No storage is touched yet."""
        orders = self.agreement.deal(tuple(describe(state, self._ranks)), self._deal_orders)
        return _ordered_chunks(state, orders)

    def _write_and_commit(self, chunks: list[ChunkData]) -> None:
        writer, is_changed = self._open(chunks)
        self._finish(writer, list(compress(chunks, is_changed)))

    def _open(self, chunks: list[ChunkData]) -> tuple[ChunkWriter, list[bool]]:
        """Begin in the storage. Returns which of `chunks` must be written, as no linked part holds them."""
        agreement, draft = self.agreement, self._draft
        with draft.deleted_on_failure():
            writer = agreement.decide(self._note, self._begin_draft)
        if agreement.rank != 0:
            draft = Draft(draft.storage, writer)
            draft.check_shared(agreement.timeout / 2)
        is_changed = [True] * len(chunks)
        if self._increment:
            with draft.deleted_on_failure():
                is_changed = self._increment.changed(agreement, draft, chunks)
        return ChunkWriter(draft, agreement.rank, will_read=self._increment is not None), is_changed

    def _finish(self, writer: ChunkWriter, chunks: list[ChunkData]) -> None:
        self.agreement.decide(tuple(writer.write(chunks)), self._commit)

    def _deal_orders(self, messages: list[Any]) -> Sequence[bytes]:
        descriptions = [Description(*description) for description in messages]
        with collector_paused():
            self._plan = plan_for(
                descriptions, self._increment.chunk_bytes if self._increment else CHUNK_BYTES
            )
            self._layout = self._plan.layout(descriptions)
        return self._plan.orders

    def _begin_draft(self, notes: list[Any]) -> str:
        self._content = self._before(notes)
        self._draft.make_room()
        if len(notes) > 1:
            self._draft.share()
        return self._draft.writer

    def _commit(self, reports: list[Any]) -> None:
        written, hashes = Written.by_all(Written(*report) for report in reports), b""
        if self._increment:
            written, hashes = self._increment.complete(written), self._increment.hashes
        self._draft.commit(self._layout, self._plan.chunks, written, hashes, **self._content)
        self._after()


@collector_paused()
def _ordered_chunks(state: FlatState, orders: bytes) -> list[ChunkData]:
    chunks = []
    for number, name, offsets, sizes in read_orders(state, orders):
        shard = state.shards[number]
        chunks.append(ChunkData.of(name, shard, offsets, sizes, shard.view(offsets, sizes)))
    return chunks


@collector_paused()
def _copy_shards(shards: list[Shard]) -> None:
    for shard, copy in zip(shards, host_copies([shard.local for shard in shards])):
        shard.local = copy


@collector_paused()
def _copy_last_chunks(chunks: list[ChunkData], host_memory: float) -> int:
    """Copy as many as fit, and say how many did."""
    totals = accumulate(_room_for(chunk.values.nbytes) for chunk in reversed(chunks))
    count = sum(total <= host_memory for total in totals)
    last = chunks[len(chunks) - count :]
    for chunk, copy in zip(last, host_copies([cast(torch.Tensor, chunk.values) for chunk in last])):
        chunk.values = copy
    return count


def _room_for(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT
