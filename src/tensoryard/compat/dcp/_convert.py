"""A folder that torch.distributed.checkpoint wrote, as one of our checkpoints."""

from __future__ import annotations

import errno
import io
import os
import tempfile
import warnings
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._traverse import set_element

from tensoryard.checkpoint import FlatState, save_alone
from tensoryard.errors import CorruptError, SchemaError
from tensoryard.storage import Location

_ALIGNMENT = 64


def convert(src: Location, dst: Location) -> None:
    """Write the DCP checkpoint in the local folder `src` to `dst`, for `ty.load` on any number of ranks.

    This call unpickles `src`, so use it only on folders that you trust. Call it in one process. The tensors
    pass through a temporary file as large as they are, and need no memory beyond the largest shard. A value
    that only pickle can store is left out, with a warning.

        convert("old-run/step-500", "runs/gpt/step-00000500")
    """
    if not os.path.isfile(os.path.join(src, ".metadata")):
        cause = "There is no .metadata file, which a DCP checkpoint on a disk has"
        raise FileNotFoundError(errno.ENOENT, cause, os.fspath(src))
    reader = dcp.FileSystemReader(src)
    with tempfile.TemporaryFile() as scratch:
        try:
            metadata = reader.read_metadata()
            flat = _room_for(metadata, scratch)
            planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
            planner.set_up_planner(flat, metadata, True)
            reader.set_up_storage_reader(metadata, True)
            reader.read_data(planner.create_local_plan(), planner).wait()
        except (OSError, ImportError):
            raise
        except Exception as error:  # Pickle and torch's readers fail in many ways.
            raise CorruptError(f"cannot read the DCP checkpoint in {os.fspath(src)} ({error!r})") from error
        paths = metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
        state: dict[str, Any] = {}
        for name, value in planner.state_dict.items():
            try:
                FlatState({name: value})
                set_element(state, paths.get(name, (name,)), value)
            except SchemaError as error:
                warnings.warn(f"{name!r} is left out ({error})", stacklevel=2)
        save_alone(state, dst)


def _room_for(metadata: dcp.Metadata, scratch: Any) -> dict[str, Any]:
    """A flat state to load into, whose tensors lie in the file `scratch`."""
    starts, size = {}, 0
    for name, about in metadata.state_dict_metadata.items():
        if isinstance(about, dcp.TensorStorageMetadata):
            starts[name] = size
            size += -(-about.size.numel() * about.properties.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
    os.posix_fallocate(
        scratch.fileno(), 0, size + _ALIGNMENT
    )  # Under a mapping, a full disk would be SIGBUS.
    memory = torch.from_numpy(np.memmap(scratch, np.uint8, "r+"))
    flat: dict[str, Any] = {}
    for name, about in metadata.state_dict_metadata.items():
        flat[name] = io.BytesIO()
        if isinstance(about, dcp.TensorStorageMetadata):
            flat[name] = (
                memory[starts[name] :].view(about.properties.dtype)[: about.size.numel()].view(about.size)
            )
    return flat
