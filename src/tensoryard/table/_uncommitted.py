"""The last check of a writer: records that nobody asked it to commit."""

from __future__ import annotations

from tensoryard.ranks import check_at_end, fail_at_exit
from tensoryard.table._part_writer import PartWriter


class Uncommitted:
    """Fails the process if `owner` is dropped, or Python exits, while `writers` hold such records."""

    def __init__(self, owner: object, call: str, *writers: PartWriter) -> None:
        self._call, self._writers = call, writers
        self.settle()
        check_at_end(owner, self._report)

    def _next_id(self) -> int:
        return max(writer.next_id for writer in self._writers)

    def settle(self) -> None:
        """The records so far are about to be committed, or the program hears why not."""
        self._settled = self._next_id()

    def abandon(self, error: BaseException | None) -> None:
        """`error` leaves the writer's `with`. Only `sys.exit(0)` does not tell of the loss by itself."""
        if isinstance(error, SystemExit) and not error.code:
            self._report()
        self.settle()

    def _report(self) -> None:
        if (count := self._next_id() - self._settled) > 0 and not self._writers[0].storage.in_ram:
            where = self._writers[0].storage.where()
            fail_at_exit(f"{count} records for {where} were never committed; call {self._call}()")
