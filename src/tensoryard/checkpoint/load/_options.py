"""The arguments that `load` and `restore` share."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

Rename = Callable[[str], str | None] | Mapping[str, str | None]


@dataclass(frozen=True)
class LoadOptions:
    strict: bool = True
    per_rank: str = "raise"
    key: str | None = None
    cast: bool = False
    rename: Rename | None = None
    device: torch.device | str | int | None = None
    rank: int | None = None

    def __post_init__(self) -> None:
        if self.per_rank not in ("raise", "wrap"):
            raise ValueError(f'per_rank must be "raise" or "wrap", not {self.per_rank!r}')
        if not isinstance(self.key, str | None):
            raise TypeError(f'key must be a str, such as "model" or "ema/model", not {self.key!r}')
        if not (self.rename is None or callable(self.rename) or isinstance(self.rename, Mapping)):
            raise TypeError(f"rename must be a function or a dict, not a {type(self.rename).__name__}")
        if self.rank is not None and operator.index(self.rank) < 0:
            raise ValueError(f"rank must be 0 or more, not {self.rank}")
        if self.device is not None and torch.device(self.device).type == "meta":
            raise ValueError("device must be one with memory, not meta")

    def new_name(self, name: str) -> str | None:
        """What `rename` makes of a stored name. A dict may list its start, up to a slash or a dot."""
        if not isinstance(self.rename, Mapping):
            new = name if self.rename is None else self.rename(name)
        else:
            starts = [name[:end] for separator in re.finditer(r"[/.]|\Z", name) for end in separator.span()]
            if (start := next((s for s in reversed(starts) if s in self.rename), None)) is None:
                return name
            new, rest = self.rename[start], name[len(start) :]
            if isinstance(new, str):
                new = new + rest if new else rest.lstrip("/.")
        if not isinstance(new, str | None):
            raise TypeError(f"rename must give a str or None, but gave {new!r} for {name!r}")
        return new
