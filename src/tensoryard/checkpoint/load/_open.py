"""From a path to the index of what lies there."""

from __future__ import annotations

import errno
import json
from collections.abc import Callable
from typing import TypeVar

from tensoryard.checkpoint._folders import newest_step, step_name
from tensoryard.checkpoint._index import KIND, Index, read_index
from tensoryard.errors import CorruptError, MismatchError
from tensoryard.format import read_manifest
from tensoryard.ranks import Agreement, SharedError
from tensoryard.storage import Storage

_Result = TypeVar("_Result")


def _newest_manifest(storage: Storage) -> str:
    try:
        manifest = read_manifest(storage)
    except NotADirectoryError:
        raise MismatchError(
            f"{storage.where()} is not a folder, as a checkpoint is; if torch.save wrote it, use torch.load"
        ) from None
    if manifest.kind is None and (step := newest_step(storage)) is not None:
        latest = storage.where(step_name(step))
        cause = f"This folder holds steps; use Checkpoints.restore, or load the latest, {latest}"
        raise FileNotFoundError(errno.ENOENT, cause, storage.where())
    return json.dumps([manifest.expect(KIND, storage).content, manifest.parts])


def read_newest(
    storage: Storage, read: Callable[[Index], _Result], agreement: Agreement | None = None
) -> _Result:
    """Read the checkpoint, and begin again if another process replaces it meanwhile.

    With `agreement`, all ranks read the same one, and what is wrong with it is a SharedError.
    """

    def newest() -> str:
        if agreement is None:
            return _newest_manifest(storage)
        return agreement.together(lambda: None, lambda _: _newest_manifest(storage))

    def open_index() -> None:
        opened.append(read_index(storage, *json.loads(manifest)))

    manifest, opened = newest(), list[Index]()
    while True:
        try:
            if agreement is None:
                open_index()
            else:
                agreement.together(open_index)
            return read(opened.pop())
        except (CorruptError, SharedError) as error:
            if not isinstance(getattr(error, "error", error), CorruptError):
                raise
            earlier, manifest = manifest, newest()
            if manifest == earlier:
                raise
