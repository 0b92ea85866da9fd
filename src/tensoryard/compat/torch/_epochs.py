"""Which samples each step of an epoch takes, and how to get to the same step again."""

from __future__ import annotations

import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler
from xxhash import xxh3_64_intdigest

from tensoryard.errors import MismatchError
from tensoryard.transforms import key_of

State = Mapping[str, Any]


class Step(NamedTuple):
    number: int
    indices: list[Any]
    after: int  # What its epoch must know to go on after it.


class Epoch(ABC):
    seed: int  # Of its samples' draws.
    steps: Iterator[Step]
    handed_out: Step | None = None
    has_ended = False

    @abstractmethod
    def state(self) -> dict[str, Any]: ...

    def end(self) -> None:
        self.has_ended = True


def epoch_of(loader: DataLoader[Any], loaded: State | None, last: Epoch | None) -> Epoch:
    batches = loader.batch_sampler
    is_shared = type(batches) is BatchSampler and type(batches.sampler) is DistributedSampler
    kind = SharedEpoch if is_shared else ReplayedEpoch
    if loaded is not None and loaded["kind"] != kind.__name__:
        raise MismatchError("only one of the state and this loader has a DistributedSampler")
    return kind(loader, loaded, last)


class SharedEpoch(Epoch):
    """A DistributedSampler's. The ranks stride through one order, so a count of samples is a position."""

    def __init__(self, loader: DataLoader[Any], loaded: State | None, last: Epoch | None) -> None:
        batches: Any = loader.batch_sampler
        sampler = batches.sampler
        self._order = {"seed": sampler.seed, "shuffle": sampler.shuffle, "number": sampler.epoch}
        if loaded is not None and any(loaded[name] != self._order[name] for name in ("seed", "shuffle")):
            raise MismatchError(
                f"the state has seed={loaded['seed']} and shuffle={loaded['shuffle']}, and the sampler has "
                f"seed={sampler.seed} and shuffle={sampler.shuffle}"
            )
        # A loop that never calls set_epoch repeats its order, as under torch, but must not repeat its draws.
        before = loaded or (last.state() if isinstance(last, SharedEpoch) else None)
        self._round, self._start = 0, 0
        if before is not None and before["number"] == sampler.epoch:
            goes_on = loaded is not None and not loaded["has_ended"]
            was_used = before["has_ended"] or before["samples"] > batches.batch_size * sampler.num_replicas
            self._round = before["round"] + (1 if was_used and not goes_on else 0)
            self._start = before["samples"] if goes_on else 0
        # Not from the global generator, whose seed may differ between the ranks that share one state.
        own_seed = 0 if loader.generator is None else loader.generator.initial_seed()
        self.seed = key_of(sampler.seed, own_seed, sampler.epoch, self._round, sampler.rank)
        self.steps = self._steps(batches, sampler)

    def _steps(self, batches: BatchSampler, sampler: DistributedSampler[Any]) -> Iterator[Step]:
        whole = DistributedSampler(sampler.dataset, 1, 0, sampler.shuffle, sampler.seed)  # type: ignore[var-annotated]
        whole.set_epoch(sampler.epoch)
        order, ranks, size = np.array(list(whole), np.int64), sampler.num_replicas, batches.batch_size
        left = order[self._start :]
        if sampler.drop_last:
            left = left[: len(left) - len(left) % ranks]
        else:
            left = np.concatenate([left, np.resize(order, -len(left) % ranks)])
        own, done = left[sampler.rank :: ranks], self._start
        for first in range(0, len(own) - (size - 1) * batches.drop_last, size):
            indices = own[first : first + size].tolist()
            number, done = done // (size * ranks), done + len(indices) * ranks
            yield Step(number, indices, done)

    def state(self) -> dict[str, Any]:
        samples = self._start if self.handed_out is None else self.handed_out.after
        progress = {"round": self._round, "samples": samples, "has_ended": self.has_ended}
        return {"kind": type(self).__name__, **self._order, **progress}


class ReplayedEpoch(Epoch):
    """Any other sampler's. It is run again from the generators' states at its start, and checked."""

    def __init__(self, loader: DataLoader[Any], loaded: State | None, last: Epoch | None) -> None:
        own = [each for each in (getattr(one, "generator", None) for one in samplers_of(loader)) if each]
        self._own = list({id(each): each for each in own if isinstance(each, torch.Generator)}.values())
        self._number = getattr(_with_epochs(loader), "epoch", None)
        self._rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
        if loaded is not None:
            self._check(loaded)
            for generator, state in zip(self._own, loaded["generators"]):
                generator.set_state(_as_tensor(state))
        self._generators = self._own_states()
        self._globals = _global_states()
        goes_on = loaded is not None and not loaded["has_ended"]
        position = (loaded["steps"], loaded["digest"]) if loaded and goes_on else (0, 0)
        if loaded is None or (not goes_on and loaded["globals"] == self._globals):
            self._begin(loader, *position)
        else:
            self._globals = loaded["globals"]
            with globals_kept():
                _set_global_states(self._globals)
                self._begin(loader, *position)

    def _check(self, loaded: State) -> None:
        if len(loaded["generators"]) != len(self._own):
            raise MismatchError("only one of the state and this loader has a generator")
        if loaded["rank"] != self._rank:
            raise MismatchError(
                f"this is rank {self._rank}, and the state is rank {loaded['rank']}'s; save each rank's own, "
                "or use a DistributedSampler, whose state serves all ranks"
            )

    def _begin(self, loader: DataLoader[Any], skipped: int, digest: int) -> None:
        # torch's loader draws its seed just so, and the sampler then finds what it would find there.
        drawn = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loader.generator)
        self.seed, steps = key_of(int(drawn), self._rank), _digested(loader.batch_sampler)
        for step in islice(steps, skipped):
            self.handed_out = step
        if self._position() != {"steps": skipped, "digest": digest}:
            raise MismatchError(
                f"the sampler does not give the {skipped} batches that it gave before the state was saved; a "
                "resume needs the same batch size, and an order that depends only on the sampler's epoch, "
                "its torch.Generator and the global generators"
            )
        self.steps = chain(list(islice(steps, 1)), steps)  # Samplers draw when they are first asked.

    def _position(self) -> dict[str, int]:
        last = self.handed_out
        return {"steps": 0, "digest": 0} if last is None else {"steps": last.number + 1, "digest": last.after}

    def _own_states(self) -> list[str]:
        return [_as_text(generator.get_state()) for generator in self._own]

    def end(self) -> None:
        super().end()
        self._generators = self._own_states()  # Those that the next epoch starts with.

    def state(self) -> dict[str, Any]:
        found = _global_states() if self.has_ended else self._globals  # By the epoch that a resume serves.
        start = {"rank": self._rank, "generators": self._generators, "globals": found}
        progress = {"number": self._number, **self._position(), "has_ended": self.has_ended}
        return {"kind": type(self).__name__, **start, **progress}


def _digested(batches: Any) -> Iterator[Step]:
    digest = 0
    for number, batch in enumerate(batches):
        indices = batch.tolist() if isinstance(batch, torch.Tensor | np.ndarray) else list(batch)
        digest = xxh3_64_intdigest(repr(indices).encode(), digest) >> 1
        yield Step(number, indices, digest)


def samplers_of(loader: Any) -> list[Any]:
    """The loader, and the samplers that wrap one another under it."""
    inner = getattr(loader, "batch_sampler", None)
    inner = getattr(loader, "sampler", None) if inner is None else inner
    return [loader] if inner is None else [loader, *samplers_of(inner)]


def _with_epochs(loader: DataLoader[Any]) -> Any:
    counting = (each for each in samplers_of(loader) if isinstance(getattr(each, "epoch", None), int))
    return next((each for each in counting if hasattr(each, "set_epoch")), None)


def set_epoch_of(loader: DataLoader[Any], loaded: State) -> None:
    if (sampler := _with_epochs(loader)) is not None and loaded["number"] is not None:
        sampler.set_epoch(loaded["number"] + loaded["has_ended"])


def stands_later(loader: DataLoader[Any], loaded: State) -> bool:
    """Whether the program has since asked for a later epoch than the state's."""
    number = getattr(_with_epochs(loader), "epoch", None)
    if number is None or loaded["number"] is None or loaded["has_ended"]:
        return False
    if number < loaded["number"]:
        raise MismatchError(
            f"the state is in epoch {loaded['number']}, and the sampler was then set to epoch {number}; "
            "start the loop at the sampler's `epoch`, which load_state_dict sets"
        )
    return bool(number > loaded["number"])


@contextmanager
def globals_kept() -> Iterator[None]:
    """Leave the generators of Python, NumPy and torch as they were."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


# As text, which every kind of checkpoint keeps as it is.
def _as_text(state: torch.Tensor | np.ndarray) -> str:
    return np.asarray(state).tobytes().hex()


def _as_tensor(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8)


def _global_states() -> dict[str, str]:
    _, words, place, *_ = np.random.get_state()
    return {
        "python": _as_text(np.array(random.getstate()[1], "<u4")),
        "numpy": _as_text(np.array([*words, place], "<u4")),
        "torch": _as_text(torch.get_rng_state()),
    }


def _set_global_states(states: Mapping[str, str]) -> None:
    python, numpy = (np.frombuffer(bytes.fromhex(states[name]), "<u4") for name in ("python", "numpy"))
    random.setstate((random.Random.VERSION, tuple(python.tolist()), None))
    np.random.set_state(("MT19937", numpy[:-1], int(numpy[-1]), 0, 0.0))
    torch.set_rng_state(_as_tensor(states["torch"]))
