"""One operation that the ranks of a group finish together or fail together.

It goes through the group's store, so it may run on any thread while the training loop runs collectives.
In each step every rank posts a message and awaits one verdict. The root's answer and any rank's failure
compete for the verdict's key, so all ranks see the same outcome. The last to read it deletes it.
"""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import torch.distributed as dist

from tensoryard.errors import MismatchError, PeerError
from tensoryard.format import decode, encode
from tensoryard.ranks._mailbox import Mailbox
from tensoryard.ranks._shared_errors import Attempts, SharedError
from tensoryard.runtime import polls

TIMEOUT = 600.0
_LINGER_SECONDS, _LINGER_SECONDS_AFTER_FAILURE = 30.0, 2.0
_MOST_RANKS_NAMED = 16
_SILENCE = "no answer from"


def timeout_of(group: Any) -> float:
    with suppress(AttributeError, RuntimeError, IndexError):  # An unusual back end keeps it elsewhere.
        return group._get_backend(group._device_types[0]).options._timeout.total_seconds()
    return TIMEOUT


class Agreement:
    """Make it on the calling thread, in the same order on every rank; then use it, in `with`, on any thread.

    An exception inside `with` goes on as it is on its own rank, and is a PeerError on the others, from their
    next step or from the end of the block, which waits for all ranks. Every rank must take the same steps.
    Values are those of format/_values.py; a single process gets its own back, uncopied. `rank` and `root`
    count within the group, and `timeout`, by default that of the group's collectives, is for each step.
    """

    def __init__(
        self, what: str, group: dist.ProcessGroup | None = None, timeout: float | None = None
    ) -> None:
        self.what, self.timeout = what, TIMEOUT if timeout is None else timeout
        self.rank, self.size = 0, 1
        self._step, self._failed, self._timed_out = 0, False, False
        self._operation, self._leaving = "", False
        self._final_failure: str | None = None  # The failure of a rank that will not try again.
        if group is not None or (dist.is_available() and dist.is_initialized()):
            self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError(f"rank {dist.get_rank()} is not in the group; only its members may call {what}")
        if self.size > 1:
            group = group or dist.distributed_c10d._get_default_group()
            self.timeout = timeout_of(group) if timeout is None else timeout
            self.mailbox = Mailbox(group, self.timeout)
            self._operation = str(next(self.mailbox.operations))
            self._global_ranks = dist.get_process_group_ranks(group)

    def __enter__(self) -> Agreement:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, SharedError):
            self.end(None)
            raise error.error from error.error.__cause__
        self.end(error)

    def end(self, error: BaseException | None) -> None:
        """Leave, as the end of `with` does."""
        if self.size == 1:
            return
        try:
            if error is None:
                self.barrier()
            else:
                self._give_up(error)
        finally:
            self._linger(patient=isinstance(error, Exception) and not self._timed_out)

    def again(self) -> Agreement:
        """The next call or try. Ranks that do not make it stay in step with those that do."""
        retry = copy.copy(self)
        retry._operation += "+"
        retry._step, retry._failed, retry._timed_out = 0, self._final_failure is not None, False
        return retry

    def abandon(self, error: BaseException) -> None:
        """End with `error`, and make the others' further tries fail with it too."""
        self._leaving = True
        self.end(error)

    def decide(self, value: Any, function: Callable[[list[Any]], Any], root: int = 0) -> Any:
        """`root` calls `function` with every rank's value, and every rank gets the result."""
        return self._exchange(value, function, root, deal=False)

    def deal(self, value: Any, function: Callable[[list[Any]], Sequence[Any]], root: int = 0) -> Any:
        """Like `decide`, but `function` returns one result for each rank, which gets only its own."""
        return self._exchange(value, function, root, deal=True)

    def together(
        self, work: Callable[[], Any], decide: Callable[[list[Any]], Any] = lambda _: None, root: int = 0
    ) -> Any:
        """Like `decide(work(), decide)`, for work whose faults are those of the input and not of one rank.

        The first CorruptError, MismatchError or FileNotFoundError of either function is a SharedError on all
        ranks. It leaves `with` as an error of its own type, not as a PeerError.
        """
        attempts = Attempts()
        return attempts.outcome(*self.decide(attempts.report(work), partial(attempts.judge, decide), root))

    def gather(self, value: Any, root: int = 0) -> list[Any] | None:
        """Every rank's value on `root`, None elsewhere."""
        values: list[Any] = []
        self.decide(value, values.extend, root)
        return values if self.rank == root else None

    def barrier(self) -> None:
        self.gather(None)

    def name(self, *ranks: int) -> str:
        """Ranks of the group as messages name them: by the numbers that their logs carry."""
        numbers = [self._global_ranks[rank] if self.size > 1 else rank for rank in ranks[:_MOST_RANKS_NAMED]]
        more = f" and {len(ranks) - len(numbers)} more" if len(ranks) > len(numbers) else ""
        return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, numbers))}{more}"

    # For work between two steps, such as that of a Link.

    def key(self, *words: object) -> str:
        """A name in the mailbox that belongs to the coming step."""
        return "/".join(map(str, (self._operation, self._step, *words)))

    def expect(self, name: str, sender: int) -> bytes:
        """Wait for a message in the mailbox, unless the operation fails first."""
        for _ in self._polls(self.timeout):
            if data := self.mailbox.read(name):
                return data
            if self.mailbox.has(self.key("verdict")):
                break
        self.fail(self._silence([sender]), grace=0)

    def show_progress(self) -> None:
        """Keep the ranks that wait for the coming step from timing out."""
        self.mailbox.count(self.key("progress"))

    def fail(self, text: str, grace: float = 2.0) -> NoReturn:
        """Fail on all ranks, with `text` unless one that knows the cause tells it within `grace` seconds."""
        if not any(self.mailbox.has(self.key("verdict")) for _ in polls(grace)):
            self._post_failure(text)
        self._end_in_failure(self._await_verdict(self.rank)[0] or text)

    def _end_in_failure(self, text: str) -> NoReturn:
        self._failed, self._timed_out = True, text.startswith(_SILENCE)
        self._leave_step()
        raise PeerError(text)

    def _exchange(self, value: Any, function: Callable[[list[Any]], Any], root: int, deal: bool) -> Any:
        if self.size == 1:
            return function([value])[0] if deal else function([value])
        if self._failed:
            raise PeerError(self._final_failure or f"{self.what} has already failed")
        self.mailbox.patience = self.timeout
        try:
            self._join()
            message = (self.what, None if self.rank == root else value)
            self.mailbox.post(self.key("from", self.rank), encode(message))
            if self.rank == root and (values := self._collect(value)) is not None:
                self._answer(function(values), deal)
            failure, result = self._await_verdict(root)
            if deal and failure is None:
                result = decode(self.mailbox.read(self.key("to", self.rank)))
        except BaseException as error:
            self._give_up(error)
            raise
        if failure is not None:
            self._end_in_failure(failure)
        self._leave_step()
        return result

    def _join(self) -> None:
        if not self.mailbox.join(self.timeout):
            self._failed = self._timed_out = True
            self.mailbox.once_joined(partial(self._announce, self._silence([0])))
            raise PeerError(self._silence([0]))

    def _polls(self, timeout: float) -> Iterator[None]:
        seen, progress = -1, 0
        while progress != seen:
            deadline = time.monotonic() + timeout
            for _ in polls(timeout):
                self.mailbox.patience = deadline - time.monotonic()  # The store may freeze in mid-wait.
                self.mailbox.shake_hands()
                yield
            seen, progress = progress, self.mailbox.counted(self.key("progress"))

    def _collect(self, own: Any) -> list[Any] | None:
        """Every rank's value, or None once the step has failed."""
        values: list[Any] = []
        for _ in self._polls(self.timeout):
            while data := self.mailbox.read(self.key("from", len(values))):
                what, value = decode(data, f"the message of {self.name(len(values))}")
                if what != self.what:
                    raise MismatchError(
                        f"{self.name(len(values))} is in {what} while {self.name(self.rank)} is in "
                        f"{self.what}; every rank must make the same calls in the same order"
                    )
                values.append(own if len(values) == self.rank else value)
                if len(values) == self.size:
                    return values
            if self.mailbox.has(self.key("verdict")):
                return None
        self._time_out(suspect=len(values))
        return None

    def _answer(self, result: Any, deal: bool) -> None:
        stands = False
        try:
            for rank in range(self.size if deal else 0):
                self.mailbox.post(self.key("to", rank), encode(result[rank]))
            stands = self.mailbox.post(self.key("verdict"), encode((None, None if deal else result)))
        finally:
            for rank in range(self.size if deal and not stands else 0):
                self.mailbox.delete(self.key("to", rank))

    def _await_verdict(self, root: int) -> tuple[str | None, Any]:
        if not any(self.mailbox.has(self.key("verdict")) for _ in self._polls(self.timeout)):
            self._time_out(suspect=root)
        failure, result = decode(self.mailbox.read(self.key("verdict")), f"the answer of {self.name(root)}")
        if failure is not None and result:  # Beside a failure, it says whether that rank has left.
            self._final_failure = failure
        return failure, result

    def _time_out(self, suspect: int) -> None:
        missing = [rank for rank in range(self.size) if not self.mailbox.has(self.key("from", rank))]
        self._post_failure(self._silence(missing or [suspect]))

    def _silence(self, ranks: list[int]) -> str:
        return (
            f"{_SILENCE} {self.name(*ranks)} within {self.timeout:g} s in {self.what}: "
            "dead, stuck, or not making this call; see the log there"
        )

    def _post_failure(self, text: str) -> bool:
        return self.mailbox.post(self.key("verdict"), encode((text, self._leaving)))

    def _give_up(self, error: BaseException) -> None:
        if self._failed:
            return
        self._failed = True
        text = f"{self.name(self.rank)} failed in {self.what}: {type(error).__name__}: {error}"
        self.mailbox.once_joined(partial(self._announce, text))

    def _announce(self, text: str) -> None:
        with suppress(PeerError, OSError):  # The caller's own error says more than a lost store.
            # If this step has just succeeded for the others, they hear of it in the next.
            while not self._post_failure(text) and self._await_verdict(self.rank)[0] is None:
                self._leave_step()
            self._leave_step()

    def _leave_step(self) -> None:
        with suppress(PeerError):  # The outcome is known, even if the store has gone since.
            self.mailbox.delete(self.key("from", self.rank))
            self.mailbox.delete(self.key("to", self.rank))
            if self.mailbox.count(self.key("readers")) == self.size:
                self.mailbox.delete_counts(self.key("readers"), self.key("progress"))
                self.mailbox.delete(self.key("verdict"))
        self._step += 1

    def _linger(self, patient: bool) -> None:
        """The process may end next, so stay a little if others need it: for the handshake, or the store."""
        with suppress(PeerError, OSError):  # With the store gone there is nothing to stay for.
            any(self.mailbox.shake_hands() for _ in polls(_LINGER_SECONDS_AFTER_FAILURE if patient else 0))
            if self.mailbox.hosts_store:
                seconds = _LINGER_SECONDS_AFTER_FAILURE if self._failed else _LINGER_SECONDS
                verdict = f"{self._operation}/{self._step - 1}/verdict"
                all(self.mailbox.has(verdict) for _ in polls(min(seconds, self.timeout)))
