"""Other tools' checkpoints in a run's folder, beside which a job must not start afresh."""

from __future__ import annotations

import math
import re
from contextlib import suppress

from tensoryard.checkpoint.load import MODEL_FILES
from tensoryard.errors import MismatchError
from tensoryard.format import read_manifest, writer_of
from tensoryard.storage import Storage, is_hidden

_MOST_FOLDERS_SEARCHED = 20
# Data is kept in .pt files too, so those count only under a name that checkpoints have.
_WEIGHT_FILE = re.compile(
    r"\.ckpt$|([0-9]|last|latest|best|final|model|weights|checkpoint|ckpt).*\.(pt|pth|pth\.tar|safetensors)$",
    re.IGNORECASE,
)


def check_unused(folder: Storage) -> None:
    """Raise if a folder without steps holds some other checkpoint, itself or in a likely sub-folder."""
    if kind := read_manifest(folder).kind:
        raise MismatchError(
            f"{folder.where()} is one {kind}, not a folder of steps; pass the folder above it, "
            "or use tensoryard.load"
        )
    likely = [name for name in folder.names() if re.search("[0-9]|last|checkpoint|ckpt", name)]
    likely.sort(key=lambda name: [*map(float, re.findall("[0-9]+", name))] or [math.inf], reverse=True)
    for storage in folder, *map(folder.subfolder, likely[:_MOST_FOLDERS_SEARCHED]):
        with suppress(NotADirectoryError):
            if found := _weights_among(storage.names()):
                raise MismatchError(
                    f"{folder.where()} has no steps of ours, but {storage.where(found[0])} is another tool's "
                    f"checkpoint; to go on from it, {found[1]}. Either way, give Checkpoints a new folder"
                )


def _weights_among(names: list[str]) -> tuple[str, str] | None:
    """The name of a file, or none for the whole folder, and how to load that."""
    if ".metadata" in names or any(name.endswith(".distcp") for name in names):
        return "", "convert it with tensoryard.compat.dcp.convert, and load the result"
    if any(name in names for name in MODEL_FILES):
        return "", "use tensoryard.load(path, into=model)"
    files = [name for name in names if _WEIGHT_FILE.search(name) and not (writer_of(name) or is_hidden(name))]
    return (max(files), "use tensoryard.load(path)") if files else None
