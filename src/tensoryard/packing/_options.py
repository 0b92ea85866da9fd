"""What a pack was asked to do."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tensoryard.fields import Schema
from tensoryard.packing.engines import ENGINES, engine_named
from tensoryard.table import MODES

PACK_MODES = (*MODES, "resume")
_CHOICES = {"mode": PACK_MODES, "on_error": ("raise", "skip"), "engine": ENGINES}


@dataclass
class PackOptions:
    """The arguments of `pack`, checked before any work, and those that only the command line has."""

    schema: Schema | None = None
    workers: int | None = None
    mode: str = "create"
    on_error: str = "raise"
    engine: str = "local"
    progress: Callable[[int, int | None], Any] = lambda done, total: None
    image_options: Mapping[str, Any] = field(default_factory=dict)  # For every image field.

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}; got {getattr(self, name)!r}")
        fewest = 0 if self.engine == "local" else 1
        if self.workers is not None and (not isinstance(self.workers, int) or self.workers < fewest):
            raise ValueError(
                f"workers must be an integer from {fewest} up on this engine; got {self.workers!r}"
            )
        engine_named(self.engine)
