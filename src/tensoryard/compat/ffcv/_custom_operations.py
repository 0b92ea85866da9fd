"""Running the operations that users write, by FFCV's protocol but without Numba."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from tensoryard.compat.ffcv.pipeline.allocation_query import AllocationQuery
from tensoryard.compat.ffcv.pipeline.compiler import Compiler, _seed_this_thread
from tensoryard.compat.ffcv.pipeline.operation import Operation, _Context
from tensoryard.compat.ffcv.pipeline.state import State
from tensoryard.compat.ffcv.reader import Reader, _read_memory


class _Functions(NamedTuple):
    run: Callable[..., Any]
    fill_shared: Callable[[Any], Any] | None


class Code:
    """The functions that a loader's custom operations have generated, by their place in the pipelines."""

    def __init__(self) -> None:
        self.functions: dict[tuple[str | int, ...], _Functions] = {}
        self.lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Code, ()  # A copy of a loader generates its own.


class _Declared(NamedTuple):
    functions: _Functions
    scratch: Any  # An AllocationQuery, several, or None. So is `shared`.
    shared: Any


def _allocated(query: Any, count: int) -> Any:
    """New memory for each batch, since the caller may keep it."""
    if not isinstance(query, AllocationQuery):
        return None if query is None else tuple(_allocated(each, count) for each in query)
    if isinstance(query.dtype, torch.dtype):
        return torch.zeros((count, *map(int, query.shape)), dtype=query.dtype, device=query.device)
    return np.zeros((count, *map(int, query.shape)), query.dtype)


class CustomCall:
    """One custom operation, for one epoch. Its first batch tells it the state of its input."""

    def __init__(self, operation: Operation, reader: Reader, field: str, code: Code, decodes: bool) -> None:
        self._operation, self._reader, self._field = operation, reader, field
        self._code, self._decodes = code, decodes
        self._declared: _Declared | None = None

    def __call__(self, batch: Any, context: _Context) -> Any:
        with self._code.lock:
            self._declared = declared = self._declared or self._declare(batch, context)
        ids, (run, fill_shared) = context.ids.copy(), declared.functions
        _seed_this_thread(context.draws[-1:].of(*context.stream))

        arguments = [ids if self._decodes else batch, _allocated(declared.scratch, len(ids))]
        if getattr(run, "with_indices", False):
            arguments.append(ids)
        if self._decodes:
            arguments += [self._reader._entries(self._field), self._reader._memory(self._field, ids)]
        if fill_shared is not None:  # Once for each batch, however many pipelines hold the operation.
            if id(self._operation) not in context.shared:
                context.shared[id(self._operation)] = memory = _allocated(declared.shared, len(ids))
                fill_shared(memory)
            arguments.append(context.shared[id(self._operation)])
        result = run(*arguments)
        if result is None:
            raise TypeError(f"the code of {type(self._operation).__name__} returned None; return the batch")
        return result

    def _declare(self, batch: Any, context: _Context) -> _Declared:
        operation = self._operation
        operation.accept_field(self._reader.handlers[self._field])
        operation.accept_globals(self._reader._entries(self._field), _read_memory)
        before = self._state_of(batch)
        declared = operation.declare_state_and_memory(before)
        if not isinstance(declared, tuple | list) or len(declared) != 2:
            raise TypeError(
                f"{type(operation).__name__}.declare_state_and_memory must return (state, AllocationQuery "
                f"or None); got {declared!r}"
            )
        after, scratch = declared
        if context.stream not in self._code.functions:
            functions = [operation.generate_code(), operation.generate_code_for_shared_state()]
            compiled = map(Compiler.compile, functions) if after.jit_mode else functions
            self._code.functions[context.stream] = _Functions(*compiled)
        shared = operation.declare_shared_memory(before)
        return _Declared(self._code.functions[context.stream], scratch, shared)

    def _state_of(self, batch: Any) -> State:
        if self._decodes:
            return State(True, torch.device("cpu"), None, np.dtype(np.uint8))  # type: ignore[arg-type]
        if isinstance(batch, torch.Tensor):
            return State(False, batch.device, tuple(batch.shape[1:]), batch.dtype)
        if isinstance(batch, np.ndarray):
            return State(True, torch.device("cpu"), batch.shape[1:], batch.dtype)
        raise TypeError(
            f"{type(self._operation).__name__} needs an array or a tensor, and its pipeline of "
            f"{self._field!r} gives a {type(batch).__name__}"
        )
