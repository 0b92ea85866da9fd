"""The last check of a writer: records that nobody asked it to commit."""

from __future__ import annotations

import os
import weakref

from tensoryard.ranks import fail_at_exit
from tensoryard.table._part_writer import PartWriter


class Uncommitted:
    """Fails the process if `owner` is dropped, or Python exits, while `writers` hold such records."""

    def __init__(self, owner: object, call: str, *writers: PartWriter) -> None:
        self._call, self._writers, self._process = call, writers, os.getpid()
        self.settle()
        if not writers[0].storage.in_ram:
            weakref.finalize(owner, self._report)

    def _next_id(self) -> int:
        return max(writer.next_id for writer in self._writers)

    def settle(self) -> None:
        """The records so far are about to be committed, or the program hears why not."""
        self._settled = self._next_id()

    def _report(self) -> None:
        if (count := self._next_id() - self._settled) > 0 and self._process == os.getpid():
            where = self._writers[0].storage.where()
            fail_at_exit(f"{count} records for {where} were never committed; call {self._call}()")
