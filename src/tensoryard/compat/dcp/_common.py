"""What the writer and the reader share."""

from __future__ import annotations

import os
from typing import Any

from torch.futures import Future

from tensoryard.checkpoint import (
    storage_at,
)
from tensoryard.storage import Location


def done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


class AtPath:
    def __init__(self, path: Location) -> None:
        self._storage = storage_at(path)

    @property
    def checkpoint_id(self) -> str:
        return self._storage.where()

    def reset(self, checkpoint_id: Location | None = None) -> None:
        if checkpoint_id is not None:
            self._storage = storage_at(checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Location) -> bool:
        return isinstance(checkpoint_id, (str, os.PathLike))
