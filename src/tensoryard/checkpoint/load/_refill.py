"""Plain lists, dicts and sets are filled in place, since the program may hold them in variables too."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable
from functools import partial
from operator import setitem
from typing import Any

from tensoryard.checkpoint._objects import is_plain

_SEQUENCES = (list, bytearray)
_KEYED = (dict, OrderedDict, Counter, set)


class Refills:
    def __init__(self, changes: list[Callable[[], Any]]) -> None:
        self._changes = changes
        self._claimed: dict[int, Any] = {}  # What each container will hold, by its id.

    def kept(self, old: Any, new: Any) -> Any:
        """`old`, which will get the contents of `new`; or `new`, if `old` cannot take them."""
        kind = type(old)
        if kind is not type(new) or kind not in (tuple, *_SEQUENCES, *_KEYED):
            return new
        if id(old) in self._claimed:  # One container under two keys stays one only if both agree.
            first = self._claimed[id(old)]
            return old if is_plain(first) and is_plain(new) and first == new else new
        contents = new
        if kind in (list, tuple):
            contents = kind([*map(self.kept, old, new), *new[len(old) :]])
        elif isinstance(new, dict):
            contents = {key: self.kept(old.get(key), item) for key, item in new.items()}
        if kind is tuple:
            return contents
        self._claimed[id(old)] = new
        if kind in _SEQUENCES:
            self._changes.append(partial(setitem, old, slice(None), contents))
        else:
            self._changes += [old.clear, partial(old.update, contents)]
        return old
