"""Containers beyond dicts and lists. Each is stored as a dict of its contents, and never as its class."""

from __future__ import annotations

import copy
import dataclasses
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

_FACTORIES = {
    factory.__name__: factory
    for factory in (bool, int, float, str, list, tuple, set, dict, OrderedDict, Counter, deque)
}

Contents = dict[str, Any]


class ContainerType(NamedTuple):
    kind: str  # As stored.
    contents: Callable[[Any], Contents]
    make: Callable[[Contents], Any]  # A new one, where there is none to load into.
    target_for: Callable[[Any, Contents], Any]  # The container itself, or its stand-in if it cannot change.
    refill: Callable[[Any, Contents], None]
    has_fields: bool  # Whether its keys must match the saved ones, as a dict's must.


def _fields(record: Any) -> Contents:
    return {f.name: getattr(record, f.name) for f in dataclasses.fields(record) if hasattr(record, f.name)}


def _set_fields(record: Any, fields: Contents) -> None:
    for name, value in fields.items():
        object.__setattr__(record, name, value)  # Which a frozen one's copy accepts too.


def _refill_deque(target: deque[Any], contents: Contents) -> None:
    target.clear()
    target.extend(contents["items"])


def _refill_defaultdict(target: defaultdict[Any, Any], contents: Contents) -> None:
    target.clear()
    target.update(contents["items"])


def _defaultdict_contents(value: defaultdict[Any, Any]) -> Contents:
    name = next((name for name, factory in _FACTORIES.items() if factory is value.default_factory), None)
    return {"items": dict(value), "factory": name}


_DATACLASS = ContainerType(
    "dict",
    _fields,
    dict,
    lambda record, _: copy.copy(record) if record.__dataclass_params__.frozen else record,
    _set_fields,
    has_fields=True,
)
_BY_CLASS: dict[type, ContainerType] = {
    Namespace: ContainerType(
        "Namespace",
        lambda space: dict(vars(space)),
        lambda fields: Namespace(**fields),
        lambda space, _: space,
        _set_fields,
        has_fields=True,
    ),
    deque: ContainerType(
        "deque",
        lambda items: {"items": list(items), "maxlen": items.maxlen},
        lambda saved: deque(saved["items"], saved["maxlen"]),
        lambda items, saved: items if items.maxlen == saved["maxlen"] else deque(maxlen=saved["maxlen"]),
        _refill_deque,
        has_fields=False,
    ),
    defaultdict: ContainerType(
        "defaultdict",
        _defaultdict_contents,
        lambda saved: defaultdict(_FACTORIES.get(saved["factory"]), saved["items"]),
        lambda items, _: items,
        _refill_defaultdict,
        has_fields=False,
    ),
}
CONTAINER_BY_KIND = {each.kind: each for each in _BY_CLASS.values()}


def container_type(value: Any) -> ContainerType | None:
    return _DATACLASS if dataclasses.is_dataclass(type(value)) else _BY_CLASS.get(type(value))
