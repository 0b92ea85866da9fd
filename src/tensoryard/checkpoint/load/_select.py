"""`rank`, `key` and `rename`: the part of a checkpoint that is loaded, under the state's names."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from tensoryard.checkpoint._index import Index
from tensoryard.checkpoint._layout import DETACHED, MAPPINGS, ROOT, Entry, Layout, Variant
from tensoryard.checkpoint.load._options import LoadOptions
from tensoryard.errors import MismatchError
from tensoryard.format import KeyPath, path_text


def select(index: Index, options: LoadOptions) -> Index:
    if options.rank is not None:
        index = _of_rank(index, options.rank)
    if options.key:
        index = _under_key(index, options.key)
    return index if options.rename is None else _renamed(index, options.new_name)


def _of_rank(index: Index, rank: int) -> Index:
    """Wherever that rank saved a value of its own, only that one."""
    layout, entries = index.layout, list(index.layout.entries)
    if rank >= layout.world_size:
        raise MismatchError(f"{index.where} has no rank {rank}, only 0 to {layout.world_size - 1}")
    for number, entry in enumerate(entries):
        if len(entry.variants) > 1 and (own := [v for v in entry.variants if rank in v.holders]):
            entries[number] = replace(entry, variants=[replace(own[0], holders=layout.holders(number))])
    return replace(index, layout=Layout(layout.world_size, entries, layout.tensors))


def _under_key(index: Index, key: str) -> Index:
    """A module or a weight file has no nesting, so there the last key may be the start of dotted names."""
    try:
        return replace(index, root=index.layout.find(key, index.where))
    except MismatchError:
        outer, _, start = key.rpartition("/")
        index, prefix = replace(index, root=index.layout.find(outer, index.where)), start + "."
        if not any(str(name).startswith(prefix) for name in index.layout.children(index.root)):
            raise
    models = json.loads(index.layout.description(index.root) or "{}")
    inner = {name.removeprefix(prefix): about for name, about in models.items() if name.startswith(prefix)}
    index = _renamed(index, lambda name: name.removeprefix(prefix) if name.startswith(prefix) else None)
    root = index.layout.entries[index.root]
    variants = [replace(variant, detail=json.dumps(inner)) for variant in root.variants]
    index.layout.entries[index.root] = replace(root, variants=variants)
    return index


def _leaves(layout: Layout, number: int, path: KeyPath) -> Iterator[tuple[int, KeyPath]]:
    """The entries that have names: all below `number` that dicts lead to, apart from the dicts."""
    for key, child in layout.children(number).items():
        if layout.variants(child)[0].kind in MAPPINGS and layout.children(child):
            yield from _leaves(layout, child, (*path, key))
        else:
            yield child, (*path, key)


def _keys_of(name: str, old_path: KeyPath) -> list[Any]:
    """A name's keys. Those that the old path has stay as they were, be they numbers or hold slashes."""
    keys: list[Any] = []
    rest = name + "/"
    while rest:
        fitting = [key for key in old_path if rest.startswith(f"{key}/")]
        keys.append(max(fitting, key=lambda key: len(str(key))) if fitting else rest.partition("/")[0])
        rest = rest[len(str(keys[-1])) + 1 :]
    return keys


def _renamed(index: Index, new_name: Callable[[str], str | None]) -> Index:
    """Entries keep their numbers, and are hung into the tree again under their new names."""
    layout, entries = index.layout, list(index.layout.entries)
    if layout.variants(index.root)[0].kind not in MAPPINGS:
        raise MismatchError(f"rename needs names, but {index.where} has no dict there; pass the key of one")
    leaves = list(_leaves(layout, index.root, ()))
    for number, _ in leaves:
        while number != index.root and entries[number].parent != DETACHED:
            entries[number] = replace(entries[number], parent=DETACHED)
            number = layout.entries[number].parent
    placed: dict[tuple[int, Any], int] = {}  # By parent and key.
    new_dict = Variant(layout.holders(index.root), "dict", None)
    old_names: dict[int, str] = {}  # Of the leaves that are placed.
    for number, path in leaves:
        old = path_text(path)
        if (new := new_name(old)) is None:
            continue
        *dict_keys, last = path if new == old else _keys_of(new, path)
        parent, old_dicts = index.root, _dicts_around(layout, number)
        for key in dict_keys:
            if (parent, key) not in placed:
                placed[parent, key] = len(entries)
                entries.append(Entry(parent, key, old_dicts.get(key, [new_dict])))
            parent = placed[parent, key]
            if parent in old_names:
                break
        if parent in old_names or (parent, last) in placed:
            other = old_names.get(parent) or old_names.get(placed[parent, last], "the keys under that name")
            raise MismatchError(f"rename puts {old!r} at {new!r}, where {other!r} is; names must differ")
        placed[parent, last], old_names[number] = number, old
        entries[number] = Entry(parent, last, entries[number].variants)
    return replace(index, layout=Layout(layout.world_size, entries, layout.tensors))


def _dicts_around(layout: Layout, number: int) -> dict[Any, list[Variant]]:
    """By their keys. A dict that keeps its key also keeps its type, and the ranks that saved it."""
    dicts = {}
    while (number := layout.entries[number].parent) > ROOT:
        dicts[layout.entries[number].key] = layout.variants(number)
    return dicts
