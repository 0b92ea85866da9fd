"""Bulk bytes from one rank to another, in bounded memory.

The two make a gloo group of their own. So no byte passes through a GPU, whatever the user's group is, and a
broken transfer leaves that group usable.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from tensoryard.errors import PeerError
from tensoryard.ranks._agreement import Agreement

CHUNK_BYTES = 4 << 20
_LONGEST_TIMEOUT = 1e7


class _Rendezvous(dist.Store):
    """As much of a Store as gloo needs to connect. Its waits end when the agreement fails."""

    def __init__(self, ranks: Agreement, peer: int) -> None:
        super().__init__()
        self._ranks, self._peer = ranks, peer
        self._prefix = ranks.key("link", *sorted((ranks.rank, peer)), "")
        self._posted: list[str] = []

    def set(self, key: str, value: str | bytes) -> None:
        self._posted.append(self._prefix + key)
        self._ranks.mailbox.post(self._prefix + key, value.encode() if isinstance(value, str) else value)

    def get(self, key: str) -> bytes:
        return self._ranks.expect(self._prefix + key, self._peer)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def clear(self) -> None:
        with suppress(PeerError):
            for name in self._posted:
                self._ranks.mailbox.delete(name)


class Link:
    """Both ends make one between two steps of an agreement, and use it in `with`.

    The sender keeps its end open through the next step, since closing drops what is still on its way.
    """

    def __init__(self, ranks: Agreement, peer: int) -> None:
        self._ranks, self._peer = ranks, peer
        self._rendezvous = _Rendezvous(ranks, peer)
        self._gloo: dist.ProcessGroupGloo | None = None
        self._other_end = int(peer > ranks.rank)
        self._chunk = torch.empty(CHUNK_BYTES, dtype=torch.uint8, device="cpu")

    def __enter__(self) -> Link:
        return self

    def __exit__(self, *_exception: object) -> None:
        self._gloo = None  # Closes the connection, which wakes the other end if it waits.
        self._rendezvous.clear()

    def send(self, size: int, fill: Callable[[int, memoryview], None]) -> None:
        """Send `size` bytes, which `fill(start, into)` provides piece by piece."""
        for start in range(0, size, CHUNK_BYTES):
            chunk = self._chunk[: size - start]
            fill(start, chunk.numpy().data)
            self._transfer("send", chunk)

    def receive(self, size: int) -> Iterator[memoryview]:
        """The pieces of one `send`; each is valid until the next is asked for."""
        self._ranks.show_progress()
        for start in range(0, size, CHUNK_BYTES):
            chunk = self._chunk[: size - start]
            self._transfer("recv", chunk)
            yield chunk.numpy().data

    def _transfer(self, direction: str, chunk: torch.Tensor) -> None:
        ranks = self._ranks
        try:
            if self._gloo is None:
                timeout = timedelta(seconds=min(ranks.timeout, _LONGEST_TIMEOUT))
                self._gloo = dist.ProcessGroupGloo(self._rendezvous, 1 - self._other_end, 2, timeout)
            getattr(self._gloo, direction)([chunk], self._other_end, 0).wait()
        except RuntimeError as error:
            ranks.fail(
                f"{ranks.name(ranks.rank)} has no connection to {ranks.name(self._peer)} in {ranks.what}: "
                f"it died, or GLOO_SOCKET_IFNAME must name the network between them ({error})"
            )
