"""Checking a loader's arguments."""

from __future__ import annotations

import operator
import os
from typing import Any

import torch
import torch.distributed as dist

from tensoryard.runtime import warn_caller
from tensoryard.transfer import resolve_device
from tensoryard.transforms import LogMel, Pad, Pipeline


def integer(name: str, value: Any, least: int | None = None) -> int:
    if not hasattr(value, "__index__") or (least is not None and value < least):
        bound = "" if least is None else f" from {least} up"
        raise ValueError(f"{name} must be an integer{bound}; got {value!r}")
    return operator.index(value)


def rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The given ones, checked, or else those of the process group."""
    if rank is None and world_size is None:
        if dist.is_available() and dist.is_initialized():
            return dist.get_rank(), dist.get_world_size()
        if int(os.environ.get("WORLD_SIZE") or 1) > 1:
            raise ValueError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but there is no process group, so every rank "
                "would load the same samples; call init_process_group first, or pass rank and world_size"
            )
        return 0, 1
    if rank is None and world_size == 1:
        return 0, 1
    if rank is None or world_size is None:
        raise ValueError(f"pass both rank and world_size, or neither; got {rank} and {world_size}")
    rank, world_size = integer("rank", rank, least=0), integer("world_size", world_size, least=1)
    if rank >= world_size:
        raise ValueError(f"rank must be below world_size; got {rank} and {world_size}")
    return rank, world_size


def checked_batch_size(batch_size: int | None, budget: float | None) -> int | None:
    if batch_size is not None:
        return integer("batch_size", batch_size, least=1)
    if budget is None:
        raise ValueError("a loader needs a batch_size, or else a budget")
    return None


def checked_drop_last(drop_last: bool, budget: float | None) -> bool:
    if drop_last and budget is not None:
        warn_caller("drop_last is not used, since batches that are filled to a budget have no full size")
    return bool(drop_last) and budget is None


def check_budgeted_field(pipeline: Pipeline, field: str) -> None:
    """A budget counts stored lengths, so no step may give them all another."""
    for step in (step for chain in pipeline.chains if chain.source == field for step in chain.steps):
        if isinstance(step, Pad | LogMel) and step.length is not None:
            raise ValueError(
                f"{step} gives every {field!r} one length, so batches would go over the budget; leave length "
                "out, or use a batch_size in place of the budget"
            )


def checked_pad(pad: bool | None, order: str) -> bool:
    if pad is None:
        return order != "sequential"
    if not pad and order != "sequential":
        raise ValueError(
            f'pad=False needs order="sequential"; with order={order!r}, drop_last=True repeats no sample'
        )
    return bool(pad)


def checked_device(device: torch.device | str | int | None) -> torch.device | None:
    """The device to copy batches to, or None if they stay on the host."""
    if device is None or torch.device(device).type == "cpu":
        return None
    if torch.device(device).type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device={device!r}, but torch finds no CUDA device; pass device=None")
    return resolve_device(device)
