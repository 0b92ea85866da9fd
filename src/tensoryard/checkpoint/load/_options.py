"""The arguments that `load` and `restore` share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

Rename = Callable[[str], str | None] | Mapping[str, str | None]


@dataclass(frozen=True)
class LoadOptions:
    strict: bool = True
    per_rank: str = "raise"
    key: str | None = None
    cast: bool = False
    rename: Rename | None = None

    def __post_init__(self) -> None:
        if self.per_rank not in ("raise", "wrap"):
            raise ValueError(f'per_rank must be "raise" or "wrap", not {self.per_rank!r}')
        if not isinstance(self.key, str | None):
            raise TypeError(f'key must be a str, such as "model" or "ema/model", not {self.key!r}')
        if not (self.rename is None or callable(self.rename) or isinstance(self.rename, Mapping)):
            raise TypeError(f"rename must be a function or a dict, not a {type(self.rename).__name__}")

    def new_name(self, name: str) -> str | None:
        """What `rename` makes of a stored name. A dict may also list a key that the name lies under."""
        if not isinstance(self.rename, Mapping):
            new = name if self.rename is None else self.rename(name)
        else:
            start = name
            while start and start not in self.rename:
                start = start.rpartition("/")[0]
            new = self.rename[start] if start else ""
            new = new + name[len(start) :] if isinstance(new, str) else new
        if not isinstance(new, str | None):
            raise TypeError(f"rename must give a str or None, but gave {new!r} for {name!r}")
        return new
