"""From a path to the index of what lies there."""

from __future__ import annotations

import errno
import json
from collections.abc import Callable
from typing import TypeVar

from tensoryard.checkpoint._folders import newest_step, step_name
from tensoryard.checkpoint._index import KIND, Index, read_index
from tensoryard.checkpoint.load._foreign import foreign_index, weights_in
from tensoryard.checkpoint.load._options import LoadOptions
from tensoryard.checkpoint.load._select import select
from tensoryard.errors import CorruptError, MismatchError
from tensoryard.format import Manifest, read_manifest
from tensoryard.ranks import Agreement, SharedError
from tensoryard.storage import Storage

_DCP_METADATA = ".metadata"
_MOST_FOLDERS_SEARCHED = 20
_Result = TypeVar("_Result")


def _look(storage: Storage) -> str:
    """What lies at a path now, as JSON: a manifest's content and parts, or the name of a weight file."""
    try:
        manifest = read_manifest(storage)
    except NotADirectoryError:
        manifest = Manifest()
    if manifest.kind is None:
        weights = weights_in(storage)
        if weights != "" and (step := newest_step(storage)) is not None:
            latest = storage.where(step_name(step))
            cause = f"This folder holds steps; use Checkpoints.restore, or load the latest, {latest}"
            raise FileNotFoundError(errno.ENOENT, cause, storage.where())
        if weights is not None:
            return json.dumps({"weights": weights})
        if _DCP_METADATA in storage.names():
            raise MismatchError(
                f"torch.distributed.checkpoint wrote {storage.where()}; "
                "convert it first, with tensoryard.compat.dcp.convert"
            )
    return json.dumps({"content": manifest.expect(KIND, storage).content, "parts": manifest.parts})


def read_newest(
    storage: Storage,
    read: Callable[[Index], _Result],
    options: LoadOptions | None = None,
    agreement: Agreement | None = None,
) -> _Result:
    """Read the checkpoint, and begin again if another process replaces it meanwhile.

    With `agreement`, all ranks read the same one, and what is wrong with it is a SharedError.
    """

    def look() -> str:
        return agreement.together(lambda: None, lambda _: _look(storage)) if agreement else _look(storage)

    def open_index() -> None:
        found = json.loads(seen)
        index = (
            foreign_index(storage, found["weights"]) if "weights" in found else read_index(storage, **found)
        )
        opened.append(select(index, options or LoadOptions()))

    seen, opened = look(), list[Index]()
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
            earlier, seen = seen, look()
            if seen == earlier:
                raise
