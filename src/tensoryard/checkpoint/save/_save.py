"""The steps that ranks take together in a save, on the calling thread or in the background."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist

from tensoryard.checkpoint._background import Saving, wait_for_background
from tensoryard.checkpoint._collector import collector_paused
from tensoryard.checkpoint._folders import storage_at
from tensoryard.checkpoint._index import CHUNK_BYTES
from tensoryard.checkpoint._shards import finish_device_work
from tensoryard.checkpoint.save._chunk_writer import ChunkData, ChunkWriter
from tensoryard.checkpoint.save._describe import Description, describe
from tensoryard.checkpoint.save._draft import Draft, Written
from tensoryard.checkpoint.save._flatten import FlatState
from tensoryard.checkpoint.save._host_memory import copy_last_chunks, copy_shards, drop_values, fit_in
from tensoryard.checkpoint.save._incremental import Increment
from tensoryard.checkpoint.save._orders import read_orders
from tensoryard.checkpoint.save._plan import make_plan
from tensoryard.checkpoint.save._plan_cache import plan_for
from tensoryard.checkpoint.save._stage import Stage
from tensoryard.format import check_can_commit
from tensoryard.ranks import Agreement
from tensoryard.storage import Location, Storage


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
        # Frees the copies and the stage by hand, since the traceback of a failure would keep them.
        self._held = ExitStack()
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
        with ExitStack() as on_failure:
            on_failure.enter_context(self.agreement)  # Tells the others if this rank gets no further.
            on_failure.push(self._held)
            remaining = self._foreground(self.flatten(state), host_memory, stage)
            on_failure.pop_all()

        def background() -> None:
            with self.agreement, self._held:
                remaining()

        return Saving(background, self._draft.storage.where())

    def run(self, state: FlatState) -> None:
        """All steps: plan, open, write. Ranks may differ in which of them they take in the background."""
        chunks = self._plan_chunks(state)
        self._write_and_commit(*self._open(chunks))

    def _foreground(self, state: FlatState, host_memory: float, stage: Stage | None) -> Callable[[], None]:
        """Take the steps of `run` until nothing points into the state, and return the others."""
        if fit_in(state.shards, host_memory):
            self._held.callback(state.shards.clear)
            copy_shards(state.shards)
            return lambda: self.run(state)
        finish_device_work(state.shards)
        chunks = self._plan_chunks(state)  # Of what several ranks hold, each needs only its share.
        uncopied = copy_last_chunks(chunks, host_memory)
        if stage:
            stage.put(uncopied, self._held)
        if stage or not uncopied:
            return lambda: self._write_and_commit(*self._open(chunks))
        writer, changed = self._open(chunks)
        must_go_now = set(uncopied)
        writer.write([chunk for chunk in changed if chunk in must_go_now])
        drop_values(uncopied)
        copied = [chunk for chunk in changed if chunk not in must_go_now]
        return lambda: self._write_and_commit(writer, copied)

    def _plan_chunks(self, state: FlatState) -> list[ChunkData]:
        """The chunks that this rank is to write. No storage is touched yet."""
        orders = self.agreement.deal(tuple(describe(state, self._ranks)), self._deal_orders)
        chunks = _ordered_chunks(state, orders)
        self._held.callback(drop_values, chunks)
        return chunks

    def _open(self, chunks: list[ChunkData]) -> tuple[ChunkWriter, list[ChunkData]]:
        """Begin in the storage. Returns a writer, and those of `chunks` that no linked part holds."""
        agreement = self.agreement
        with self._draft.deleted_on_failure():
            writer_id = agreement.decide(self._note, self._begin_draft)
        if agreement.rank != 0:
            self._draft = Draft(self._draft.storage, writer_id)
            self._draft.check_shared(agreement.timeout / 2)
        if self._increment:
            with self._draft.deleted_on_failure():
                chunks = self._increment.changed(agreement, self._draft, chunks)
        # The next incremental save reads the parts that it links.
        return ChunkWriter(self._draft, agreement.rank, keep_cached=self._increment is not None), chunks

    def _write_and_commit(self, writer: ChunkWriter, chunks: list[ChunkData]) -> None:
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
