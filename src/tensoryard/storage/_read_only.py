"""The half of a storage that refuses to write."""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterable
from typing import NoReturn

from tensoryard.storage._protocol import Buffer, Storage


class ReadOnly(Storage):
    def _refuse(self) -> NoReturn:
        cause = "This place can only be read; write to a folder, or to an s3://, gs:// or az:// URL"
        raise OSError(errno.EROFS, cause, self.where())

    def write(self, name: str, chunks: Iterable[Buffer], size: int) -> None:
        self._refuse()

    def create(self, name: str, data: bytes, check: Callable[[], None] = lambda: None) -> None:
        self._refuse()

    def check_create(self, name: str) -> None:
        self._refuse()

    def copy(self, name: str, source: Storage, source_name: str) -> None:
        self._refuse()

    def delete(self, name: str) -> None:
        self._refuse()
