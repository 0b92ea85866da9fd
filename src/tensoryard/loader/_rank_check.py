"""The check that all ranks of the process group run the same loop over the same loader.

It goes through the group's store, on a thread, so no step makes a collective call, and only the last can
wait. Loops are matched by what they serve and not by their number, since one rank may run some that the
others do not.

Each rank adds itself to a count of the ranks that have begun its loop. While that count is short, the rank
keeps a note of its loop in the store, and reads the note of the next rank. If each of the two runs a loop
that the other has not begun, they differ.
"""

from __future__ import annotations

import json
import math
import os
import threading
import uuid
import weakref
from collections import Counter, deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

import torch.distributed as dist
from xxhash import xxh3_64_hexdigest

from tensoryard.errors import MismatchError, PeerError
from tensoryard.ranks import Mailbox, timeout_of
from tensoryard.runtime import polls, start_thread, warn_caller

_QUIET_SECONDS = 10.0
_LINGER_SECONDS = 2.0
_RECENT_LOOPS = 32
_WAY_OUT = "If a rank is meant to run this loader on its own, over all samples, pass world_size=1"


def _digest(values: Mapping[str, Any]) -> str:
    return xxh3_64_hexdigest(json.dumps(values, sort_keys=True).encode())


class Settings:
    """What must be equal in one loader of every rank, as JSON values."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values, self.digest = dict(values), _digest(values)
        _Group.of_process().loaders.add(self)


@dataclass(frozen=True)
class _Note:
    token: str
    loop: str
    turn: int  # How often all ranks must have begun this loop.
    loader: str  # The digest of its settings.
    values: dict[str, Any]  # Those settings, and where the loop starts.
    recent: dict[str, int]  # How often the rank has begun each of its last loops.
    error: str | None = None


class _Group:
    """What this process knows of its loops in the default process group."""

    _all: ClassVar[weakref.WeakKeyDictionary[Any, _Group]] = weakref.WeakKeyDictionary()

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank, self.size, self.process = dist.get_rank(), dist.get_world_size(), os.getpid()
        self.timeout = timeout_of(group)
        self.mailbox = Mailbox(group, self.timeout)
        self.loaders: weakref.WeakSet[Settings] = weakref.WeakSet()
        self.begun: Counter[str] = Counter()
        self.ended: Counter[str] = Counter()
        self.recent: deque[str] = deque(maxlen=_RECENT_LOOPS)
        self.reported: set[str] = set()  # The tokens of notes that have caused an error here.

    @classmethod
    def of_process(cls) -> _Group:
        group = dist.distributed_c10d._get_default_group()
        if group not in cls._all:
            cls._all[group] = cls(group)
        return cls._all[group]


def has_other_ranks() -> bool:
    """Whether this process is one of several in a real group. A fork of a rank is not."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return False
    return dist.get_backend() != "fake" and _Group.of_process().process == os.getpid()


class RankCheck:
    """One loop's check, which begins when this is made."""

    def __init__(self, settings: Settings, start: Mapping[str, Any]) -> None:
        group = self._group = _Group.of_process()
        values = {**settings.values, **start}
        loop = _digest(values)
        group.begun[loop] += 1
        group.recent.append(loop)
        # A rank may have begun the loop more often than the others, but has not ended it more often.
        self._arrival, turn = f"loader/{loop}/{group.begun[loop]}", group.ended[loop] + 1
        recent = {each: group.begun[each] for each in group.recent}
        self._note = _Note(uuid.uuid4().hex, loop, turn, settings.digest, values, recent)
        self._count = f"loader/{loop}/{turn}"
        self._other_loaders = {each.digest for each in group.loaders} - {settings.digest}
        self._is_left = self._has_ended = False
        self._task = start_thread(self._watch, "ranks")

    def raise_if_failed(self) -> None:
        if self._task.done():
            self._result()

    def wait(self) -> None:
        """Return once every rank has begun this loop."""
        group = self._group
        if self._has_ended:
            return
        if not self._task.wait(min(_QUIET_SECONDS, group.timeout)):
            waiting = f"rank {group.rank} is at the end of its share of a loader's epoch, and "
            if group.timeout > _QUIET_SECONDS:
                warn_caller(f"{waiting}waits for all {group.size} ranks to begin that epoch. {_WAY_OUT}")
            if not self._task.wait(max(group.timeout - _QUIET_SECONDS, 0)):
                raise PeerError(
                    f"{waiting}not all {group.size} ranks began that epoch within the process group's "
                    f"timeout of {group.timeout:g} s, so their samples are missing. {_WAY_OUT}"
                )
        self._result()
        group.ended[self._note.loop] += 1
        self._has_ended = True

    def leave(self) -> None:
        self._is_left = True

    def _result(self) -> None:
        try:
            self._task.result()
        except PeerError as error:
            raise PeerError(
                f"cannot tell whether the other ranks run this loader: {error}. {_WAY_OUT}"
            ) from None

    def _watch(self) -> None:
        group, mailbox, is_posted = self._group, self._group.mailbox, False
        mailbox.once_joined(self._arrive)
        for _ in polls(math.inf):
            if self._is_left or not threading.main_thread().is_alive():
                if is_posted and (note := self._note_of(group.rank)) and note.token == self._note.token:
                    mailbox.delete(f"loader/note/{group.rank}")
                return
            if not mailbox.join(0):
                continue
            if mailbox.counted(self._count) >= group.size:
                self._let_all_see()
                return
            if not is_posted:
                self._post(self._note)
                is_posted = True
            if error := self._difference():
                self._post(replace(self._note, error=error))
                self._let_all_see()
                raise MismatchError(error)

    def _arrive(self) -> None:
        self._group.mailbox.count(self._arrival)

    def _let_all_see(self) -> None:
        """The rank that hosts the store must not exit before the others have read the outcome."""
        group, mailbox = self._group, self._group.mailbox
        with suppress(PeerError):
            mailbox.count(f"{self._count}/seen")
            for _ in polls(_LINGER_SECONDS) if mailbox.hosts_store else ():
                if mailbox.counted(f"{self._count}/seen") >= group.size:
                    return

    def _post(self, note: _Note) -> None:
        name = f"loader/note/{self._group.rank}"
        self._group.mailbox.delete(name)
        self._group.mailbox.post(name, json.dumps(asdict(note)).encode())

    def _note_of(self, rank: int) -> _Note | None:
        text = self._group.mailbox.read(f"loader/note/{rank}")
        return _Note(**json.loads(text)) if text else None

    def _difference(self) -> str | None:
        group, ours = self._group, self._note
        neighbour = (group.rank + 1) % group.size
        theirs = self._note_of(neighbour)
        if theirs is None or theirs.token in group.reported:
            return None
        if theirs.loop == ours.loop:
            error = theirs.error  # So it goes round the ranks.
        elif group.begun[theirs.loop] >= theirs.turn or theirs.recent.get(ours.loop, 0) >= ours.turn:
            error = None  # One of the two is ahead.
        elif theirs.loader in self._other_loaders:
            error = None  # The ranks may take their loaders in different orders.
        else:
            error = _described(group.rank, ours.values, neighbour, theirs.values)
        if error:
            group.reported.add(theirs.token)
        return error


def _described(rank: int, ours: dict[str, Any], neighbour: int, theirs: dict[str, Any]) -> str:
    ours = json.loads(json.dumps(ours))
    names = [name for name in ours if name in theirs and ours[name] != theirs[name]]
    here, there = (", ".join(f"{name}={each[name]!r}" for name in names) for each in (ours, theirs))
    return (
        f"rank {rank} runs a loader with {here}, and rank {neighbour} one with {there}, so they would repeat "
        "and lose samples. A loader splits the samples among the ranks by itself: give every rank the same "
        f"table, seed, order, indices and state. {_WAY_OUT}"
    )
