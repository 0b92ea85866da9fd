"""Messages between the ranks of one process group, under keys of its store."""

from __future__ import annotations

import itertools
import math
import threading
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist

from tensoryard.errors import PeerError
from tensoryard.runtime import polls, start_thread
from tensoryard.store import Blobs, NoAnswer, is_tcp

Result = TypeVar("Result")


class _Session:
    """What the operations of one group share: a connection to its store, and a prefix for their keys.

    torchrun may keep its store when it restarts a job, with the messages of the ranks that it killed. So keys
    carry a prefix that rank 0 makes up. Each other rank asks for it once, with a fresh token, which no dead
    rank 0 can have answered. A thread sees this handshake through, so that a rank that fails need not wait
    for one that is busy. A note left without it could not be told from one of the last attempt.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        store = dist.distributed_c10d._get_process_group_store(group)
        self.blobs, self.operations = Blobs(store), itertools.count()
        self.hosts_store = dist.get_rank() == 0 and is_tcp(store)
        self.postponed: list[Callable[[], None]] = []  # Until the prefix is known.
        self._rank, self._token, self._has_asked = dist.get_rank(group), uuid.uuid4().hex, False
        self.prefix = "" if self._rank else f"tensoryard/{self._token}/"
        # On rank 0, the ranks that may not know the prefix yet, each with the token last answered.
        self._askers = {} if self._rank else dict.fromkeys(range(1, dist.get_world_size(group)), b"")

    @property
    def is_settled(self) -> bool:
        """Whether this rank's share of the handshake is done."""
        return bool(self.prefix) and not self._askers

    def shake_hands(self) -> None:
        """Take the handshake further without waiting. It runs on the store's thread."""
        if not self.prefix:
            self._ask()
        for rank, answered in list(self._askers.items()):
            if answered and not self.blobs.store.check([f"tensoryard/welcome/{answered.decode()}"]):
                del self._askers[rank]
            elif (token := self.blobs.head(f"tensoryard/hello/{rank}")) and token != answered:
                self.blobs.store.set(f"tensoryard/welcome/{token.decode()}", self.prefix)
                self._askers[rank] = token

    def _ask(self) -> None:
        question, answer = f"tensoryard/hello/{self._rank}", f"tensoryard/welcome/{self._token}"
        if not self._has_asked:
            self.blobs.store.set(question, self._token)
            self._has_asked = True
        if prefix := self.blobs.head(answer):
            self.blobs.store.delete_key(question)
            self.blobs.store.delete_key(answer)
            self.prefix = prefix.decode()
            while self.postponed:
                self.postponed.pop(0)()


def _see_handshake_through(reference: weakref.ref[_Session]) -> None:
    """Ends with the group or the main thread. It is no daemon, since killing one inside torch aborts."""
    with suppress(RuntimeError, OSError):  # The next to use the mailbox meets the same error.
        for _ in polls(math.inf):
            session = reference()
            if session is None or session.is_settled or not threading.main_thread().is_alive():
                return
            with suppress(NoAnswer):
                session.blobs.thread.run(session.shake_hands, 0)
            del session


_sessions: weakref.WeakKeyDictionary[Any, _Session] = weakref.WeakKeyDictionary()


class Mailbox:
    """One operation's access to the store. A store that is gone, or silent for too long, is a PeerError."""

    def __init__(self, group: dist.ProcessGroup, patience: float) -> None:
        self.patience = patience  # Seconds.
        is_first = group not in _sessions
        if is_first:
            _sessions[group] = _Session(group)
        session = self._session = _sessions[group]
        self._blobs, self.hosts_store = session.blobs, session.hosts_store
        self.operations = session.operations
        if is_first and threading.main_thread().is_alive():
            start_thread(partial(_see_handshake_through, weakref.ref(session)), "handshake")

    def shake_hands(self) -> bool:
        """Take the handshake further without waiting, and say whether this rank's share of it is done."""
        if not self._session.is_settled:
            self._call(self._session.shake_hands)
        return self._session.is_settled

    def join(self, timeout: float) -> bool:
        """Learn the prefix, which messages need; False if rank 0 does not tell it in time."""
        return any(self._session.prefix or self.shake_hands() for _ in polls(timeout))

    def once_joined(self, action: Callable[[], None]) -> None:
        """Call `action` now, or as soon as the prefix is known."""
        session = self._session
        with suppress(PeerError):  # Without a store there is nobody to tell.
            self._call(lambda: action() if session.prefix else session.postponed.append(action))

    def post(self, name: str, data: bytes) -> bool:
        """Leave a message unless `name` has one, and say whether this one stands."""
        return self._call(lambda: self._blobs.swap(self._key(name), None, data))

    def has(self, name: str) -> bool:
        return self._call(lambda: self._blobs.store.check([self._key(name)]))

    def read(self, name: str) -> bytes:
        """The message, or no bytes if there is none."""
        entry = self._call(lambda: self._blobs.read(self._key(name)))
        return entry.data if entry else b""

    def delete(self, name: str) -> None:
        self._call(lambda: self._blobs.delete(self._key(name)))

    def count(self, name: str) -> int:
        return self._call(lambda: self._blobs.store.add(self._key(name), 1))

    def counted(self, name: str) -> int:
        return int(self._call(lambda: self._blobs.head(self._key(name))) or 0)

    def delete_counts(self, *names: str) -> None:
        self._call(lambda: [self._blobs.store.delete_key(self._key(name)) for name in names])

    def _key(self, name: str) -> str:
        return self._session.prefix + name

    def _call(self, job: Callable[[], Result]) -> Result:
        try:
            return self._blobs.thread.run(job, self.patience)
        except NoAnswer as silence:
            self.patience = 0  # Or each call on the way out would wait as long again.
            raise PeerError(
                f"no answer from the process group's store for {silence}: the process that hosts it "
                "(usually rank 0), or one that holds its file's lock, is frozen or cut off; see the logs"
            ) from None
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise PeerError(
                "the process group's store is gone, so the process that hosts it (usually rank 0) has ended; "
                f"see its log ({cause})"
            ) from error
