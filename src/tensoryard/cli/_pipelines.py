"""The transforms that `show` and `bench` run."""

from __future__ import annotations

import importlib
import os
import runpy
import sys
from collections.abc import Mapping
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import click

from tensoryard import transforms as T

transforms_option = click.option(
    "--transforms",
    "pipeline",
    metavar="MODULE:NAME",
    help="Your own pipeline, from a module or a .py file, which is run: a list of steps, a torchvision or "
    "timm pipeline, or a loader's dict of transforms.",
)


def training_transforms(size: int) -> list[T.Step]:
    return [T.RandomResizedCrop(size), T.RandomHorizontalFlip()]


def imported(reference: str) -> dict[str, Any] | list[Any]:
    """What MODULE:NAME names: a loader's `transforms`, or the steps for one image."""
    module, _, name = reference.rpartition(":")
    if not module or not name:
        raise ValueError(
            f"--transforms takes MODULE:NAME or FILE.py:NAME, like recipes:train; got {reference!r}"
        )
    is_file = module.endswith(".py")
    sys.path.insert(
        0, os.path.dirname(os.path.abspath(module)) if is_file else os.getcwd()
    )  # As Python does.
    namespace = SimpleNamespace(**runpy.run_path(module)) if is_file else importlib.import_module(module)
    try:
        given = attrgetter(name)(namespace)
    except AttributeError:
        raise ValueError(f"{module} defines no {name!r}") from None
    for entry in given.values() if isinstance(given, Mapping) else [given]:
        try:
            steps_of(entry)
        except TypeError as error:
            raise ValueError(f"{reference} is no pipeline: {error}") from None
    return dict(given) if isinstance(given, Mapping) else [given]


def steps_of(entry: Any) -> list[T.Transform]:
    """The flat steps of one entry of a loader's `transforms`."""
    if isinstance(entry, T.Measure):
        return []
    return T.flattened(entry.transforms if isinstance(entry, T.Views) else entry, "transforms")
