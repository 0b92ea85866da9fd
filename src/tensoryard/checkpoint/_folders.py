"""The folder of a checkpoint, and the sub-folders of a run: one for each step."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import count, islice
from typing import Any

from tensoryard.checkpoint._index import KIND
from tensoryard.errors import CorruptError
from tensoryard.format import Manifest, clean, copy_folder, erase, read_manifest, writer_of
from tensoryard.storage import Location, Storage, open_storage

_NAME = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})")
_SET_ASIDE = re.compile(rf"rewound-{_NAME.pattern}(-[0-9]+)?")


def storage_at(path: Location) -> Storage:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"a checkpoint's path must be a str or a PathLike, not {type(path).__name__}")
    return open_storage(path)


def is_own_disk(storage: Storage) -> bool:
    """Whether an open file outlives its name. On a network disk, another host can take it away."""
    with suppress(OSError):
        device = os.stat(storage.where()).st_dev
        return storage.is_local and os.path.exists(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}")
    return False


def step_name(step: int) -> str:
    return f"step-{step:08d}"


def step_storage(folder: Storage, step: int) -> Storage:
    return folder.subfolder(step_name(step))


def listed_steps(folder: Storage) -> list[int]:
    """The steps that have a sub-folder, committed or not, in order."""
    matches = (_NAME.fullmatch(name.rstrip("/")) for name in folder.names("step-"))
    return sorted({int(match[1]) for match in matches if match})


def read_step(folder: Storage, step: int) -> Manifest | CorruptError:
    """The state of a step's sub-folder, or why it cannot be read."""
    try:
        return read_manifest(step_storage(folder, step))
    except CorruptError as error:
        return error
    except NotADirectoryError:
        return Manifest(kind="file")


def kind_of(state: Manifest | CorruptError) -> str | None:
    """A damaged checkpoint counts as one, so that nobody passes over it unawares."""
    return state.kind if isinstance(state, Manifest) else KIND


def step_kind(folder: Storage, step: int) -> str | None:
    return kind_of(read_step(folder, step))


def _look_until_found(folder: Storage, look: Callable[[list[int]], list[int]]) -> list[int]:
    """A job that saves here may retire the listed steps during a look. Then the listing changes, too."""
    listings = [listed_steps(folder)]
    while not (found := look(listings[-1])) and listings[-3:] != [listings[-1]] * 3:
        listings.append(listed_steps(folder))
    return found


def _committed(folder: Storage, steps: Iterable[int]) -> Iterator[int]:
    return (step for step in steps if step_kind(folder, step) == KIND)


def committed_steps(folder: Storage) -> list[int]:
    return _look_until_found(folder, lambda steps: [*_committed(folder, steps)])


def newest_step(folder: Storage) -> int | None:
    found = _look_until_found(folder, lambda steps: [*islice(_committed(folder, reversed(steps)), 1)])
    return found[0] if found else None


def metrics_content(metrics: dict[str, float]) -> dict[str, Any]:
    """What a step's manifest says of its metrics. JSON has no NaN or infinity, so those are text."""
    stored = {name: value if math.isfinite(value) else str(value) for name, value in metrics.items()}
    return {"metrics": stored} if stored else {}


def step_metrics(folder: Storage, step: int) -> dict[str, float] | None:
    """None unless the step is committed and readable."""
    state = read_step(folder, step)
    return metrics_in(state) if isinstance(state, Manifest) and state.kind == KIND else None


def metrics_in(manifest: Manifest) -> dict[str, float]:
    return {name: float(value) for name, value in manifest.content.get("metrics", {}).items()}


def is_link(folder: Storage, step: int) -> bool:
    return os.path.islink(folder.where(step_name(step)))


def remove_step(folder: Storage, step: int) -> None:
    """The sub-folder stays if it holds files that are not ours. What a link leads to is another run's."""
    if is_link(folder, step):
        os.unlink(folder.where(step_name(step)))
        return
    erase(step_storage(folder, step))
    folder.delete(step_name(step))


def remove_unfinished(folder: Storage, name: str) -> None:
    """Remove a sub-folder if it holds only what a killed writer left."""
    storage = folder.subfolder(name)
    with suppress(CorruptError, NotADirectoryError):
        if os.path.islink(folder.where(name)) or read_manifest(storage).kind:
            return
        clean(storage)  # This fences, so a writer that is alive has committed by now, or never will.
        if not any(map(writer_of, storage.names())):
            erase(storage)
            folder.delete(name)


def set_aside_names(folder: Storage) -> list[str]:
    return sorted(filter(_SET_ASIDE.fullmatch, folder.names("rewound-")))


def copy_step_aside(folder: Storage, step: int) -> None:
    """Copy a step, by links, to a sub-folder that is no step."""
    source, taken = step_storage(folder, step), set(set_aside_names(folder))
    names = (f"rewound-{step_name(step)}{f'-{n}' if n > 1 else ''}" for n in count(1))
    aside = next(name for name in names if name not in taken)
    if is_link(folder, step):
        os.symlink(os.readlink(source.where()), folder.where(aside))
    else:
        copy_folder(source, folder.subfolder(aside))
