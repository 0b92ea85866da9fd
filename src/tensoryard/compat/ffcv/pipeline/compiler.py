"""FFCV's switches for Numba."""

from __future__ import annotations

from typing import Any

__all__ = ["Compiler"]


class Compiler:
    """Nothing is compiled here, so the settings are only remembered and functions stay Python."""

    is_enabled = True
    num_threads = 1

    @classmethod
    def set_enabled(cls, b: bool) -> None:
        cls.is_enabled = b

    @classmethod
    def set_num_threads(cls, n: int) -> None:
        cls.num_threads = n

    @classmethod
    def compile(cls, code: Any, signature: Any = None) -> Any:
        return code

    @classmethod
    def get_iterator(cls) -> type[range]:
        return range
