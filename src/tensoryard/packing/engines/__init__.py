"""Where tasks run: in processes on this machine, or on a Ray cluster. No engine knows what a task is."""

import importlib

from tensoryard.packing.engines._engine import Engine, WorkerLost
from tensoryard.packing.engines._local import call_in_worker, map_on_threads

ENGINES = ("local", "ray")


def engine_named(name: str) -> Engine:
    """The `ENGINE` of the module of that name, which is imported only now, since Ray is optional."""
    return importlib.import_module(f"{__name__}._{name}").ENGINE
