"""The store as users see it, the same over every back end."""

from __future__ import annotations

import hashlib
import operator
import os
import random
import re
import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any
from urllib.parse import unquote

import torch.distributed as dist

from tensoryard.errors import KeyExistsError, MismatchError, StoreTimeout
from tensoryard.format import decode, encode, same_value
from tensoryard.storage import Location
from tensoryard.store._as_torch import TorchAdapter
from tensoryard.store._backend import Backend, Key
from tensoryard.store._folder import FolderBackend
from tensoryard.store._torch_stores import TorchBackend

Timeout = float | timedelta

MAX_VALUE_BYTES = 257 << 20  # 256 MiB of data, and room to describe it.
_MOST_KEYS_NAMED = 20
_BARRIER_RECHECK_SECONDS = 1.0
_jitter = random.SystemRandom()  # Ranks seed the global generator alike, and its stream is theirs.


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()


def _seconds(timeout: Timeout) -> float:
    if isinstance(timeout, timedelta):
        timeout = timeout.total_seconds()
    if timeout is None or not timeout >= 0:
        raise ValueError(f"timeout is {timeout}; pass a timedelta, or seconds from 0 to math.inf (no limit)")
    return float(timeout)


def _encode(value: Any) -> bytes:
    return encode(value, max_bytes=MAX_VALUE_BYTES)


class Store:
    """Values that processes hand each other by key. Made by `connect`; threads may share one.

        store = ty.connect("/shared/dir", prefix="job-17")
        if rank == 0:
            store.set("weights", torch.ones(10))
        weights = store.get("weights")  # Waits until it is set.

    A key is any text. A value is made of numbers, text, bytes, arrays, tensors and the usual containers, up
    to 256 MiB, and is never pickled. A `timeout` of None is the store's own; running out is a StoreTimeout.
    """

    def __init__(self, backend: Backend, timeout: float, space: str = "keys") -> None:
        self._backend, self._timeout, self._space = backend, timeout, space

    def __repr__(self) -> str:
        return f"<tensoryard.Store in {self._backend.where}>"

    def __len__(self) -> int:
        return self._backend.count(self._space)

    def __bool__(self) -> bool:
        return True  # Also when empty.

    def set(self, key: str, value: Any, overwrite: bool = False) -> None:
        """Readers see the whole value or none. Without `overwrite`, a key keeps its first value."""
        place, data = self._place(key), _encode(value)
        while not self._backend.swap(place, self._backend.version(place) if overwrite else None, data):
            if not overwrite and (entry := self._backend.read(place)):
                if same_value(entry.data, data):
                    return
                raise KeyExistsError(
                    f"key {key!r} already holds another value; pass overwrite=True to replace it, "
                    "or give each run its own prefix"
                )

    def get(self, key: str, timeout: Timeout | None = None) -> Any:
        """Block until `key` is set, and return its value. Tensors come back on the CPU."""
        timeout = self._timeout if timeout is None else _seconds(timeout)
        entry = self._backend.within(timeout).read(self._place(key), timeout)
        if entry is None:
            raise self._timed_out([key], timeout)
        return self._decode(key, entry.data)

    def wait(self, keys: Iterable[str] | str, timeout: Timeout | None = None) -> None:
        """Block until every key has been set; `timeout` is for all of them together."""
        timeout = self._timeout if timeout is None else _seconds(timeout)
        backend, deadline = self._backend.within(timeout), time.monotonic() + timeout
        places = self._places(keys)
        missing = [key for key, place in places.items() if backend.version(place) is None]
        for index, key in enumerate(missing):
            if backend.read(places[key], max(0, deadline - time.monotonic())) is None:
                others = [other for other in missing[index + 1 :] if backend.version(places[other]) is None]
                raise self._timed_out([key, *others], timeout)

    def check(self, keys: Iterable[str] | str) -> bool:
        """Whether every key is set now."""
        return all(self._backend.version(place) is not None for place in self._places(keys).values())

    def delete(self, key: str) -> bool:
        """Remove a key, and say whether it was set."""
        place = self._place(key)
        while (version := self._backend.version(place)) is not None:
            if self._backend.swap(place, version, None):
                return True
        return False

    def add(self, key: str, amount: int = 1) -> int:
        """Atomically add to the int under `key`, which starts at 0, and return the sum."""
        amount = operator.index(amount)

        def added(data: bytes | None) -> bytes:
            value = 0 if data is None else self._decode(key, data)
            if type(value) is not int:
                raise MismatchError(f"key {key!r} holds a {type(value).__name__}, and add needs an int")
            return encode(value + amount)

        return self._update(key, added)

    def compare_set(self, key: str, expected: Any, desired: Any) -> Any:
        """Atomically set `key` if it holds `expected` (None: is absent); return what it holds afterwards."""
        old, new = None if expected is None else _encode(expected), _encode(desired)

        def replaced(data: bytes | None) -> bytes | None:
            matches = data is old if data is None or old is None else same_value(data, old)
            return new if matches else data

        return self._update(key, replaced)

    def barrier(self, name: str, world_size: int, timeout: Timeout | None = None) -> None:
        """Block until `world_size` callers have come. One that times out no longer counts as there."""
        timeout = self._timeout if timeout is None else _seconds(timeout)
        if operator.index(world_size) < 1:
            raise ValueError(f"world_size is {world_size}; it must be at least 1")
        barriers = Store(self._backend.within(timeout), timeout, "barriers")
        _Barrier(barriers, name, operator.index(world_size)).cross()

    def as_torch(self, attempt: int = 0) -> dist.Store:
        """A torch Store for `init_process_group`. Each `attempt` has its own keys, so count restarts."""
        return TorchAdapter(Store(self._backend, self._timeout, f"torch{operator.index(attempt)}"))

    def _place(self, key: str) -> Key:
        if not isinstance(key, str):
            raise TypeError(f"a key must be a str, not {type(key).__name__}")
        return Key(self._space, _digest(key))

    def _places(self, keys: Iterable[str] | str) -> dict[str, Key]:
        return {key: self._place(key) for key in ([keys] if isinstance(keys, str) else keys)}

    def _decode(self, key: str, data: bytes) -> Any:
        return decode(data, f"key {key!r} in {self._backend.where}")

    def _update(self, key: str, change: Callable[[bytes | None], bytes | None]) -> Any:
        """Atomically replace an encoded value with `change(it)`, and return the outcome, decoded."""
        place, pause = self._place(key), 0.0001
        while True:
            version, old = self._backend.read(place) or (None, None)
            new = change(old)
            if new == old or self._backend.swap(place, version, new):
                return None if new is None else self._decode(key, new)
            time.sleep(_jitter.uniform(0, pause))
            pause = min(2 * pause, 0.25)

    def _timed_out(self, keys: list[str], timeout: float) -> StoreTimeout:
        named = ", ".join(map(repr, keys[:_MOST_KEYS_NAMED]))
        if len(keys) > _MOST_KEYS_NAMED:
            named += f" and {len(keys) - _MOST_KEYS_NAMED} more"
        return StoreTimeout(
            f"nobody set {named} in {self._backend.where} within the timeout of {timeout:g} s; "
            "check that the writer is alive and uses the same prefix"
        )


class _Barrier:
    """Its state is (round, arrivals, world size). The last to come starts the next round and sets a key."""

    def __init__(self, store: Store, name: str, size: int) -> None:
        self._store, self._name, self._size = store, name, size
        self._place = store._place(name)

    def cross(self) -> None:
        backend, deadline = self._store._backend, time.monotonic() + self._store._timeout
        turn, arrivals, _ = self._store._update(self._name, self._arrive)
        if arrivals == 0:
            backend.swap(self._release_key(turn - 1), None, encode(None))
            backend.forget(self._release_key(turn - 2))
            return
        while (left := deadline - time.monotonic()) > 0:
            if backend.read(self._release_key(turn), min(left, _BARRIER_RECHECK_SECONDS)):
                return
            state = backend.read(self._place)
            if state and decode(state.data)[0] != turn:  # Its last caller was killed before it set the key.
                return
        now, others, _ = self._store._update(self._name, lambda data: self._withdraw(data, turn))
        if now == turn:
            raise StoreTimeout(
                f"only {others + 1} of {self._size} ranks reached barrier {self._name!r} in {backend.where} "
                f"within the timeout of {self._store._timeout:g} s; check that the others are alive and use "
                "the same prefix"
            )

    def _release_key(self, turn: int) -> Key:
        return Key("bells", f"{self._place.digest}.{turn}")

    def _arrive(self, data: bytes | None) -> bytes:
        turn, arrivals, size = decode(data) if data else (0, 0, 0)
        if arrivals and size != self._size:
            raise MismatchError(
                f"barrier {self._name!r} was given world_size={self._size} here and {size} by those who wait "
                "at it; pass the same everywhere, and give each run its own prefix"
            )
        last = arrivals + 1 == self._size
        return encode((turn + 1, 0, self._size) if last else (turn, arrivals + 1, self._size))

    def _withdraw(self, data: bytes | None, own_turn: int) -> bytes | None:
        turn, arrivals, size = decode(data or b"")
        return encode((turn, arrivals - 1, size)) if turn == own_turn else data


def connect(target: Location | dist.Store | None = None, prefix: str = "", timeout: Timeout = 30) -> Store:
    """Open a key-value store that processes share.

        store = ty.connect("redis://head:6379/0", prefix="job-17")

    `target` is a folder (a path, or `file:///dir`), Redis (`redis://`, `rediss://`) or a torch Store; by
    default the process group's own. Stores with different values of `prefix` share nothing, and keys outlive
    the job, so give each run its own. `timeout`, in seconds or as a timedelta, limits every wait.
    """
    timeout = _seconds(timeout)
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a str, not {type(prefix).__name__}")
    namespace = f"{re.sub(r'[^A-Za-z0-9_-]', '_', prefix[:64]) or 'default'}-{_digest(prefix)[:16]}"
    return Store(_open_backend(target, namespace, timeout), timeout)


def _open_backend(target: Location | dist.Store | None, namespace: str, timeout: float) -> Backend:
    if target is None:
        if not dist.is_initialized():
            raise ValueError("there is no process group; call init_process_group first, or pass a URL")
        target = dist.distributed_c10d._get_default_store()
    if isinstance(target, dist.Store):
        return TorchBackend(target, namespace, timeout)
    text = os.fspath(target)
    if text.startswith(("redis://", "rediss://")):
        try:
            from tensoryard.store._redis import RedisBackend
        except ModuleNotFoundError as error:
            raise ImportError("Redis needs its client: pip install redis") from error
        return RedisBackend(text, namespace, timeout)
    if folder := re.fullmatch(r"file://(?:localhost)?(/.*)", text, re.DOTALL):
        return FolderBackend(unquote(folder[1], errors="surrogateescape"), namespace)
    # A mistyped URL must not become a private folder, nor be quoted: it may hold a password.
    if not text or (isinstance(target, str) and re.match(r"[^/]*:(/|[0-9]+(/|$))", text)):
        raise ValueError("a store's URL starts with file:///, redis:// or rediss://")
    if re.search(r"^[A-Za-z][A-Za-z0-9+]+:/|/rediss?:/", text):
        raise ValueError(
            "this path looks like a URL that went through Path, which drops a /; pass it as a str"
        )
    return FolderBackend(text, namespace)
