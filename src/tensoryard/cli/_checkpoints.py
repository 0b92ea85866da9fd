"""What the command line knows of checkpoints, and tensoryard export"""

from __future__ import annotations

import os
from typing import Any

import click

from tensoryard.checkpoint import (
    KIND,
    ROOT,
    WITH_TENSOR,
    Index,
    listed_steps,
    newest_step,
    read_newest,
    step_kind,
    step_storage,
)
from tensoryard.checkpoint import export as export_tensors
from tensoryard.cli._terminal import json_option, report
from tensoryard.errors import CorruptError
from tensoryard.format import file_size, manifest_number, path_text, read_manifest, writer_of
from tensoryard.storage import Storage, open_storage

_MOST_KEYS = 20


def storages(storage: Storage) -> list[Storage]:
    """The folders that `verify` and `clean` visit: this one, and the steps of a Checkpoints folder."""
    return [storage, *(step_storage(storage, step) for step in listed_steps(storage))]


def describe(storage: Storage) -> dict[str, Any] | None:
    """What `info` reports of a checkpoint or a Checkpoints folder; None if this is neither."""
    kind = read_manifest(storage).kind
    if kind not in (KIND, None):
        return None
    kinds = {step: step_kind(storage, step) for step in listed_steps(storage)}
    steps = [step for step in kinds if kinds[step] == KIND]
    uncommitted = [step for step in kinds if kinds[step] is None]
    listing = {"steps": steps, **({"uncommitted_steps": uncommitted} if uncommitted else {})}
    if kind == KIND:
        return read_newest(storage, _describe_checkpoint) | (listing if steps or uncommitted else {})
    facts = {"path": storage.where(), "kind": "checkpoints", **listing}
    if not steps:
        return facts if uncommitted else None
    try:
        latest: Any = read_newest(step_storage(storage, steps[-1]), _describe_checkpoint)
    except CorruptError as error:
        raise CorruptError(f"{error}. The steps here are {', '.join(map(str, steps))}") from None
    return {**facts, "latest": latest}


def _describe_checkpoint(index: Index) -> dict[str, Any]:
    layout = index.layout
    tensors: dict[int, set[int]] = {number: set() for number in layout.children(ROOT).values()}
    tops = [ROOT] * len(layout.entries)  # For each entry, the top-level key that it is under.
    for number, entry in enumerate(layout.entries[1:], 1):
        tops[number] = tops[entry.parent] or number
        tensors[tops[number]].update(v.detail for v in entry.variants if v.kind in WITH_TENSOR)

    def summary(number: int) -> Any:
        first, *others = layout.variants(number)
        if first.kind == "value" and not others and not isinstance(first.detail, list):
            return first.detail
        size = sum(layout.tensors[tensor].nbytes for tensor in tensors[number])
        return {"tensors": len(tensors[number]), "bytes": size} if size else first.kind

    shown = list(tensors)[:_MOST_KEYS]
    return {
        "path": index.storage.where(),
        "kind": KIND,
        "world_size": layout.world_size,
        "tensors": len(layout.tensors),
        "parts": len(index.parts),
        "bytes": sum(map(file_size, index.parts)),
        "keys": {str(layout.entries[number].key): summary(number) for number in shown},
        **({"more_keys": len(tensors) - len(shown)} if len(tensors) > len(shown) else {}),
        "per_rank": [path_text(layout.path(n)) for n, e in enumerate(layout.entries) if len(e.variants) > 1],
    }


@click.command()
@click.argument("checkpoint")
@click.argument("out")
@click.option("--key", default="", help="Only what is under this key, such as model or ema/model.")
@json_option
def export(checkpoint: str, out: str, key: str, as_json: bool) -> None:
    """Write a checkpoint's tensors to OUT, one ordinary safetensors file.

    For a Checkpoints folder that is the latest step. Where ranks saved different values, the lowest rank's
    are taken.
    """
    source = open_storage(checkpoint)
    if read_manifest(source).kind is None and (step := newest_step(source)) is not None:
        source = step_storage(source, step)
    folder, name = os.path.split(out)
    if not name or os.path.isdir(out) or writer_of(name) or manifest_number(name):
        raise ValueError(f"cannot export to {out}; name a file such as model.safetensors")
    target = open_storage(folder or ".")
    exported = read_newest(source, lambda index: export_tensors(index, key, target, name))
    report({"path": target.where(name), "from": source.where(), **exported._asdict()}, as_json)


COMMANDS: list[click.Command] = [export]
