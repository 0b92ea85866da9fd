"""A store in the shape of a torch Store, to start process groups with."""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING

import torch.distributed as dist

from tensoryard.format import decode, encode

if TYPE_CHECKING:
    from tensoryard.store._store import Store

_LONGEST_TIMEOUT = 1e9
_adapters: list[TorchAdapter] = []  # torch holds only the C++ half of a Python store.


def _bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)


class TorchAdapter(dist.Store):
    """torch's rules hold here: values are bytes, `set` overwrites, and a counter is decimal text."""

    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store = store
        self.set_timeout(timedelta(seconds=min(store._timeout, _LONGEST_TIMEOUT)))
        _adapters.append(self)

    def set(self, key: str, value: str | bytes) -> None:
        self._store.set(key, _bytes(value), overwrite=True)

    def get(self, key: str) -> bytes:
        return self._store.get(key, self._seconds(None))

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self._store.wait(keys, self._seconds(timeout))

    def check(self, keys: list[str]) -> bool:
        return self._store.check(keys)

    def add(self, key: str, value: int) -> int:
        return int(
            self._store._update(key, lambda old: encode(b"%d" % (int(decode(old) if old else 0) + value)))
        )

    def append(self, key: str, value: str | bytes) -> None:
        self._store._update(key, lambda old: encode((decode(old) if old else b"") + _bytes(value)))

    def compare_set(self, key: str, expected_value: str | bytes, desired_value: str | bytes) -> bytes:
        expected, desired = encode(_bytes(expected_value)), encode(_bytes(desired_value))
        found = self._store._update(key, lambda old: desired if (old or encode(b"")) == expected else old)
        return _bytes(expected_value) if found is None else found

    def delete_key(self, key: str) -> bool:
        return self._store.delete(key)

    def num_keys(self) -> int:
        return len(self._store)

    def clone(self) -> TorchAdapter:
        return self  # It is safe in any number of threads.

    # The names under which C++ looks them up.
    deleteKey, getNumKeys = delete_key, num_keys

    def _seconds(self, timeout: timedelta | None) -> float:
        seconds = (self.timeout if timeout is None else timeout).total_seconds()  # type: ignore[attr-defined]
        return seconds or _LONGEST_TIMEOUT  # To torch, zero is for ever.
