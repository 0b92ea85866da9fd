"""A store in the shape of a torch Store, to start process groups with."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

import torch.distributed as dist

from tensoryard.errors import StoreTimeout
from tensoryard.format import decode, encode

if TYPE_CHECKING:
    from tensoryard.store._store import Store

_LONGEST_TIMEOUT = 1e9
_adapters: list[TorchAdapter] = []  # torch holds only the C++ half of a Python store.


class TorchStoreTimeout(StoreTimeout, dist.DistStoreError):
    """torch waits in slices, and goes on only after an error of its own."""


@contextmanager
def _in_torchs_terms() -> Iterator[None]:
    try:
        yield
    except StoreTimeout as error:
        raise TorchStoreTimeout(*error.args) from None


def _bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)


class TorchAdapter(dist.Store):
    """torch's rules hold here: values are bytes, `set` overwrites, and a counter is decimal text."""

    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store = store
        self.set_timeout(timedelta(seconds=min(store._timeout, _LONGEST_TIMEOUT)))
        _adapters.append(self)

    @_in_torchs_terms()
    def set(self, key: str, value: str | bytes) -> None:
        self._store.set(key, _bytes(value), overwrite=True)

    @_in_torchs_terms()
    def get(self, key: str) -> bytes:
        return self._store.get(key, self._seconds(None))

    @_in_torchs_terms()
    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self._store.wait(keys, self._seconds(timeout))

    @_in_torchs_terms()
    def check(self, keys: list[str]) -> bool:
        return self._store.check(keys)

    @_in_torchs_terms()
    def add(self, key: str, value: int) -> int:
        return int(
            self._store._update(key, lambda old: encode(b"%d" % (int(decode(old) if old else 0) + value)))
        )

    @_in_torchs_terms()
    def append(self, key: str, value: str | bytes) -> None:
        self._store._update(key, lambda old: encode((decode(old) if old else b"") + _bytes(value)))

    @_in_torchs_terms()
    def compare_set(self, key: str, expected_value: str | bytes, desired_value: str | bytes) -> bytes:
        expected, desired = encode(_bytes(expected_value)), encode(_bytes(desired_value))
        found = self._store._update(key, lambda old: desired if (old or encode(b"")) == expected else old)
        return _bytes(expected_value) if found is None else found

    @_in_torchs_terms()
    def delete_key(self, key: str) -> bool:
        return self._store.delete(key)

    @_in_torchs_terms()
    def num_keys(self) -> int:
        return len(self._store)

    def multi_get(self, keys: list[str]) -> list[bytes]:
        self.wait(keys)
        return [self.get(key) for key in keys]

    def multi_set(self, keys: list[str], values: list[str]) -> None:
        if len(keys) != len(values):
            raise ValueError(f"multi_set needs a value for each key; got {len(values)} for {len(keys)}")
        for key, value in zip(keys, values):
            self.set(key, value)

    def has_extended_api(self) -> bool:
        return True

    def clone(self) -> TorchAdapter:
        return self  # It is safe in any number of threads.

    # The names under which C++ looks them up.
    deleteKey, getNumKeys = delete_key, num_keys

    def _seconds(self, timeout: timedelta | None) -> float:
        seconds = (self.timeout if timeout is None else timeout).total_seconds()  # type: ignore[attr-defined]
        return seconds or _LONGEST_TIMEOUT  # To torch, zero is for ever.
