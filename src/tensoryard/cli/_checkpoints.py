"""What the command line knows of checkpoints, and tensoryard export"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import click

from tensoryard.checkpoint import (
    KIND,
    ROOT,
    TENSORS,
    WITH_TENSOR,
    Best,
    Index,
    committed_steps,
    listed_steps,
    metrics_content,
    newest_step,
    read_newest,
    set_aside_names,
    step_kind,
    step_metrics,
    step_storage,
    storage_at,
)
from tensoryard.checkpoint import export as export_any
from tensoryard.cli._terminal import json_option, report
from tensoryard.errors import CorruptError
from tensoryard.format import file_size, path_text, read_manifest
from tensoryard.storage import Storage, open_storage

_MOST_KEYS = 20


def storages(storage: Storage) -> list[Storage]:
    """The folders that `verify` and `clean` visit: this one, and the steps of a Checkpoints folder."""
    aside = map(storage.subfolder, set_aside_names(storage))
    return [storage, *aside, *(step_storage(storage, step) for step in listed_steps(storage))]


def describe(storage: Storage) -> dict[str, Any] | None:
    """What `info` reports of a checkpoint or a Checkpoints folder; None if this is neither."""
    kind = read_manifest(storage).kind
    if kind not in (KIND, None):
        return None
    while True:
        steps = committed_steps(storage)
        uncommitted = [
            n for n in sorted({*listed_steps(storage)} - {*steps}) if step_kind(storage, n) is None
        ]
        listing: dict[str, Any] = {
            "steps": steps,
            **({"uncommitted_steps": uncommitted} if uncommitted else {}),
        }
        if aside := set_aside_names(storage):
            listing["set_aside"] = aside
        if kind == KIND:
            return read_newest(storage, _describe_checkpoint) | (listing if steps or uncommitted else {})
        facts = {"path": storage.where(), "kind": "checkpoints", **listing}
        if not steps:
            return facts if uncommitted else None
        try:
            latest = read_newest(step_storage(storage, steps[-1]), _describe_checkpoint)
            return facts | _describe_metrics(storage, steps) | {"latest": latest}
        except (CorruptError, FileNotFoundError) as error:
            if step_kind(storage, steps[-1]) == KIND:  # Or else the run has retired it meanwhile.
                raise CorruptError(f"{error}. The steps here are {', '.join(map(str, steps))}") from None


def _describe_metrics(storage: Storage, steps: list[int]) -> dict[str, Any]:
    metrics = {step: found for step in steps if (found := step_metrics(storage, step))}
    facts: dict[str, Any] = {"metrics": {str(n): metrics_content(m)["metrics"] for n, m in metrics.items()}}
    best_by = read_manifest(step_storage(storage, steps[-1])).content.get("best_by")
    if best_by and (ranking := Best(*best_by).among(metrics)):
        facts["best"] = {"step": ranking[0], "metric": best_by[0], "mode": best_by[1]}
    return facts if metrics else {}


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


def report_tensors(path: str, as_json: bool) -> None:
    """`info --tensors`, of anything that `ty.load` takes, or of a run's latest step."""
    storage = storage_at(path)
    with suppress(NotADirectoryError):
        if read_manifest(storage).kind is None and (step := newest_step(storage)) is not None:
            storage = step_storage(storage, step)
    layout = read_newest(storage, lambda index: index.layout)
    tensors = {}
    for number, entry in enumerate(layout.entries):
        if (first := entry.variants[0]).kind in TENSORS:
            tensors[path_text(layout.path(number))] = layout.tensors[first.detail]
    listed = {
        name: {"dtype": tensor.dtype.name, "shape": tensor.shape} if as_json else str(tensor)
        for name, tensor in tensors.items()
    }
    report({"path": storage.where(), "tensors": listed}, as_json)


@click.command()
@click.argument("checkpoint")
@click.argument("out")
@click.option("--key", default="", help="Only what is under this key, such as model or ema/model.")
@click.option("--dtype", help="Convert floating-point tensors to this, such as bfloat16.")
@click.option(
    "--keep-dtype", multiple=True, metavar="PATTERN", help="Do not convert these, such as '*.router.*'."
)
@click.option("--max-shard-size", default="5GB", show_default=True, help="The most bytes in a folder's file.")
@click.option("--rank", type=int, help="Whose tensors to take, where ranks saved different ones.")
@json_option
def export(checkpoint: str, out: str, as_json: bool, **options: Any) -> None:
    """Write a checkpoint's tensors, or a table, to OUT, for other tools.

    OUT is a .safetensors file, or else a Hugging Face folder. For a table it is a .parquet or .npz file. A
    Checkpoints folder stands for its latest step.
    """
    result = export_any(checkpoint, out, **options)
    facts = result._asdict()
    source = {"from": facts.pop("source")} if "source" in facts else {}
    report({"path": open_storage(out).where(), **source, **facts}, as_json)


COMMANDS: list[click.Command] = [export]
