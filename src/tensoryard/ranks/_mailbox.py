"""Messages between the ranks of one process group, under keys of its store."""

from __future__ import annotations

import itertools
import math
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch.distributed as dist

from tensoryard.errors import PeerError
from tensoryard.runtime import polls, start_thread
from tensoryard.store import Blobs, is_tcp

_mailboxes: weakref.WeakKeyDictionary[Any, Mailbox] = weakref.WeakKeyDictionary()


def mailbox_of(group: dist.ProcessGroup) -> Mailbox:
    if group not in _mailboxes:
        with _reachable():
            _mailboxes[group] = Mailbox(group)
    return _mailboxes[group]


class Mailbox:
    """torchrun may keep its store when it restarts a job, with the messages of the ranks that it killed.

    So keys carry a name that rank 0 makes up. Each other rank asks for it once, with a fresh token, which
    no dead rank 0 can have answered. A thread sees this handshake through, so that a rank that fails need
    not wait for one that is busy. A note left without it could not be told from one of the last attempt.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._blobs = Blobs(dist.distributed_c10d._get_process_group_store(group))
        self.store = self._blobs.store
        self.operations = itertools.count()
        self.hosts_store = dist.get_rank() == 0 and is_tcp(self.store)
        self._token, self._lock = uuid.uuid4().hex, threading.RLock()
        self.prefix = ""
        self._postponed: list[Callable[[], None]] = []
        self._unanswered: dict[int, bytes] = {}  # On rank 0, the token last answered for each that may ask.
        if rank := dist.get_rank(group):
            self._question = f"tensoryard/hello/{rank}"
            self.store.set(self._question, self._token)
        else:
            self.prefix = f"tensoryard/{self._token}/"
            self._unanswered = dict.fromkeys(range(1, dist.get_world_size(group)), b"")
        if threading.main_thread().is_alive():
            start_thread(partial(_shake_hands, weakref.ref(self)), "handshake")

    def shake_hands(self) -> bool:
        """Take the handshake further without waiting, and say whether this rank's share of it is done."""
        return self.join(0) and self.answer_ranks()

    def once_joined(self, action: Callable[[], None]) -> None:
        """Call `action` now, or as soon as the prefix is known."""
        with self._lock:
            if self.prefix:
                action()
            else:
                self._postponed.append(action)

    def join(self, timeout: float) -> bool:
        """Learn the prefix, which everything below needs; False if rank 0 does not tell it in time."""
        answer = f"tensoryard/welcome/{self._token}"
        for _ in polls(timeout):
            with self._lock, _reachable():
                if not self.prefix and (prefix := self._blobs.head(answer)):
                    self.prefix = prefix.decode()
                    self.store.delete_key(self._question)
                    self.store.delete_key(answer)
                    while self._postponed:
                        self._postponed.pop(0)()
                if self.prefix:
                    return True
        return False

    def answer_ranks(self) -> bool:
        """On rank 0, answer those who have asked. Say whether all ranks know the prefix."""
        with self._lock, _reachable():
            for rank, answered in list(self._unanswered.items()):
                if answered and not self.store.check([f"tensoryard/welcome/{answered.decode()}"]):
                    del self._unanswered[rank]
                elif (token := self._blobs.head(f"tensoryard/hello/{rank}")) and token != answered:
                    self.store.set(f"tensoryard/welcome/{token.decode()}", self.prefix)
                    self._unanswered[rank] = token
        return not self._unanswered

    def post(self, name: str, data: bytes) -> bool:
        """Leave a message unless `name` has one, and say whether this one stands."""
        with _reachable():
            return self._blobs.swap(self.prefix + name, None, data)

    def has(self, name: str) -> bool:
        with _reachable():
            return self.store.check([self.prefix + name])

    def read(self, name: str) -> bytes:
        """The message, or no bytes if there is none."""
        with _reachable():
            entry = self._blobs.read(self.prefix + name)
        return entry.data if entry else b""

    def delete(self, name: str) -> None:
        with _reachable():
            self._blobs.delete(self.prefix + name)

    def count(self, name: str) -> int:
        with _reachable():
            return self.store.add(self.prefix + name, 1)

    def counted(self, name: str) -> int:
        with _reachable():
            return int(self._blobs.head(self.prefix + name) or 0)

    def delete_counts(self, *names: str) -> None:
        with _reachable():
            for name in names:
                self.store.delete_key(self.prefix + name)


def _shake_hands(reference: weakref.ref[Mailbox]) -> None:
    """Ends with the group or the main thread. It is no daemon, since killing one inside torch aborts."""
    with suppress(PeerError, OSError):  # The next to use the mailbox meets the same error.
        for _ in polls(math.inf):
            mailbox = reference()
            if mailbox is None or not threading.main_thread().is_alive() or mailbox.shake_hands():
                return
            del mailbox


@contextmanager
def _reachable() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise PeerError(
            "the process group's store is gone, so the process that hosts it (usually rank 0) has ended; "
            f"see its log ({cause})"
        ) from error
