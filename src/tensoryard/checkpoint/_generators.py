"""Random generators other than torch's own, and the global ones as one value."""

from __future__ import annotations

import json
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from tensoryard.checkpoint._index import to_json
from tensoryard.format import from_tree, to_tree
from tensoryard.storage import Buffer

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


class RandomState:
    """Stands for the global generators of Python, NumPy, torch and the GPUs in a checkpoint's state.

    It holds nothing itself: a save reads the generators as they are then, and a load sets them. Each rank
    gets its own back. A rank that the saving job did not have keeps the ones it has.

        state = {"model": model, "optim": optim, "rng": ty.RandomState()}
    """

    def state_dict(self) -> dict[str, Any]:
        """The generators' states. The GPUs' are among them once this process has used CUDA."""
        state = {"python": _python_state(random), "numpy": np.random.get_state(legacy=False)}
        state["torch"] = torch.get_rng_state()
        if torch.cuda.is_initialized():
            state["cuda"] = torch.cuda.get_rng_state()
            # Tensors may be on any GPU, whichever is current. Reading a generator opens none.
            state["gpus"] = [generator.get_state() for generator in torch.cuda.default_generators]
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Set the generators. The current GPU gets the state of the one that was current then."""
        _set_python_state(random, state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"].cpu())
        if "cuda" in state and torch.cuda.is_available():
            torch.cuda.init()  # Or an earlier manual_seed, which waits for this, would come last.
            for generator, saved in zip(torch.cuda.default_generators, state.get("gpus", ())):
                generator.set_state(saved.cpu())
            torch.cuda.set_rng_state(state["cuda"].cpu())

    def __repr__(self) -> str:
        return "RandomState()"


def _python_state(generator: Any) -> Any:
    version, words, next_gauss = generator.getstate()
    return version, np.array(words, np.uint32), next_gauss


def _set_python_state(generator: Any, state: Any) -> None:
    version, words, next_gauss = state
    generator.setstate((version, tuple(words.tolist()), next_gauss))


def _bits(state: dict[str, Any]) -> np.random.BitGenerator:
    name = state["bit_generator"]
    if name not in _BIT_GENERATORS:
        raise ValueError(f"NumPy has no bit generator {name!r}; load it into a generator of that kind")
    bits = getattr(np.random, name)()
    bits.state = state
    return bits


def _made_by(new: Callable[[Any], Any], set_state: Callable[[Any, Any], None]) -> Callable[[Any], Any]:
    def make(state: Any) -> Any:
        set_state(generator := new(state), state)
        return generator

    return make


class GeneratorType(NamedTuple):
    kind: str  # As stored.
    cls: type
    get_state: Callable[[Any], Any]
    set_state: Callable[[Any, Any], None]
    make: Callable[[Any], Any]  # What a load without `into` gives for a state.

    def to_bytes(self, generator: Any) -> bytes:
        """Padded, so that its length, and with it the plan of a save, stays the same from step to step."""
        text = to_json(to_tree(self.get_state(generator)))
        return text.ljust(1 << len(text).bit_length())


def state_in(data: Buffer) -> Any:
    return from_tree(json.loads(bytes(data)))


_TYPES = [
    GeneratorType("random state", RandomState, RandomState.state_dict, RandomState.load_state_dict, dict),
    GeneratorType(
        "python generator",
        random.Random,
        _python_state,
        _set_python_state,
        _made_by(lambda _: random.Random(), _set_python_state),
    ),
    GeneratorType(
        "numpy generator",
        np.random.Generator,
        lambda generator: generator.bit_generator.state,
        lambda generator, state: setattr(generator.bit_generator, "state", state),
        lambda state: np.random.Generator(_bits(state)),
    ),
    GeneratorType(
        "legacy numpy generator",
        np.random.RandomState,
        lambda generator: generator.get_state(legacy=False),
        np.random.RandomState.set_state,
        _made_by(lambda state: np.random.RandomState(_bits(state)), np.random.RandomState.set_state),
    ),
]
GENERATOR_BY_CLASS = {each.cls: each for each in _TYPES}
GENERATOR_BY_KIND = {each.kind: each for each in _TYPES}
