"""tensoryard info, verify and clean"""

from __future__ import annotations

import errno
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import click
import numpy as np

from tensoryard.cli import _checkpoints
from tensoryard.cli._terminal import json_option, printable, progress_bar, report
from tensoryard.errors import CorruptError, Error
from tensoryard.format import (
    Manifest,
    Unlisted,
    file_size,
    manifest_number,
    read_manifest,
    unlisted_parts,
    verify_manifests,
    verify_part,
    warn_of_unlisted,
)
from tensoryard.format import clean as clean_storage
from tensoryard.storage import Storage, open_storage
from tensoryard.table import Reader, reader_of, table_of

_MOST_RECORDS_SAMPLED = 10_000
_MOST_PASSES = 50


def _indexed_share(reader: Reader, name: str) -> float:
    """The share of images with a seek index: exact for a small table, from an even sample for a large one."""
    index = [strip for strip in reader.strips([name]) if strip.derived]
    if not index or not len(reader):
        return 0.0
    ids = np.linspace(0, len(reader) - 1, min(len(reader), _MOST_RECORDS_SAMPLED)).round().astype(np.int64)
    return round(int(np.count_nonzero(reader.records.find(index, ids)[0].sizes)) / len(ids), 4)


def describe_table(storage: Storage, *, with_index: bool = True) -> dict[str, Any]:
    manifest = read_manifest(storage)
    table = table_of(storage, manifest)
    pictures = [name for name, kind in table.schema.items() if kind.is_picture and with_index]
    shares = {name: _indexed_share(reader_of(table), name) for name in pictures}
    return {
        "path": storage.where(),
        "kind": manifest.kind,
        "records": len(table),
        **({"sample_ids": True} if manifest.content.get("ids") else {}),
        "parts": len(manifest.parts),
        "bytes": sum(map(file_size, manifest.parts)),
        "schema": {name: repr(kind) for name, kind in table.schema.items()},
        **({"indexed_share": shares} if shares else {}),
        "metadata": table.metadata,
    }


@click.command()
@click.argument("path")
@json_option
def info(path: str, as_json: bool) -> None:
    """Describe a table or a checkpoint."""
    storage = open_storage(path)
    facts = _checkpoints.describe(storage)
    if facts is None:
        facts = describe_table(storage)
        warn_of_unlisted(storage, unlisted := unlisted_parts(storage, read_manifest(storage)))
        facts |= _unlisted_facts(unlisted)
    report(facts, as_json)


def _unlisted_facts(unlisted: Unlisted) -> dict[str, Any]:
    return {"in_no_manifest": unlisted._asdict()} if unlisted.parts else {}


@dataclass
class _Findings:
    folders: int = 0  # Those that were read to their end.
    parts: int = 0
    bytes: int = 0
    damaged: list[str] = field(default_factory=list)
    unlisted: Unlisted = field(default_factory=Unlisted)
    changed: bool = False  # A job replaced or retired a folder while it was read.


def _verify_once(root: Storage, progress: Callable[[int, int], None]) -> _Findings:
    findings, states = _Findings(), list[tuple[Storage, Manifest]]()
    for storage in _checkpoints.storages(root):
        try:
            states.append((storage, read_manifest(storage)))
            unlisted = verify_manifests(storage)
            findings.unlisted = unlisted if unlisted.parts else findings.unlisted
        except CorruptError as error:
            findings.damaged.append(str(error))
    done, total = 0, sum(file_size(entry) for _, manifest in states for entry in manifest.parts)
    for storage, manifest in reversed(states):  # The newest step is the last to be retired.
        for entry in manifest.parts:
            try:
                verify_part(storage, entry)
            except CorruptError as error:
                if entry not in read_manifest(storage).parts:
                    findings.changed = True
                    break
                findings.damaged.append(str(error))
            progress(done := done + file_size(entry), total)
        else:
            findings.folders += manifest.kind is not None
            findings.parts += len(manifest.parts)
            findings.bytes += sum(map(file_size, manifest.parts))
    return findings


@click.command()
@click.argument("path")
@click.option("--strict", is_flag=True, help="Also fail if a table has parts that no manifest names.")
@json_option
def verify(path: str, strict: bool, as_json: bool) -> None:
    """Read every byte of a table or a checkpoint, and name each damaged file.

    It warns of the parts of a table that no manifest names; check a copy with --strict, which fails on them.
    What a running job replaces or retires meanwhile is no damage.
    """
    root = open_storage(path)
    with progress_bar("Verifying", in_bytes=True) as progress:
        for _ in range(_MOST_PASSES):
            listed, found = sorted(root.names()), _verify_once(root, progress)
            if found.folders or found.damaged:
                break
            if not found.changed and sorted(root.names()) == listed:
                warn_of_unlisted(root, unlisted_parts(root, Manifest()))
                cause = "No table or checkpoint has been committed here"
                raise FileNotFoundError(errno.ENOENT, cause, root.where())
        else:
            raise Error(
                f"{root.where()} is replaced faster than it can be read; verify it when the job rests"
            )
    incomplete = [f"{root.where()} has {found.unlisted}"] if strict and found.unlisted.parts else []
    faults = incomplete + found.damaged
    facts = {"path": root.where(), "ok": not faults, "parts": found.parts, "bytes": found.bytes}
    if as_json or not faults:
        report(facts | {"damaged": found.damaged} | _unlisted_facts(found.unlisted), as_json)
    if faults:
        raise click.ClickException("\nError: ".join(map(printable, faults)))


@click.command()
@click.argument("path")
@click.option("--dry-run", is_flag=True, help="Only list what would be deleted.")
@json_option
def clean(path: str, dry_run: bool, as_json: bool) -> None:
    """Delete what killed writers and overwritten tables left behind.

    A writer that is still at work there fails at its next commit, and so may a reader of an overwritten
    table. Files that are not tensoryard's are never touched. It warns before it deletes parts that no
    manifest names: if the folder is a copy, look at it with --dry-run first. It works on a full disk.
    """
    root = open_storage(path)
    if not root.names():
        raise FileNotFoundError(errno.ENOENT, "No such folder, or an empty one", root.where())
    head = read_manifest(root)
    is_table = head.kind == "table" or (head.kind is None and len(_checkpoints.storages(root)) == 1)
    records = {}
    deleted, emptied, freed = list[str](), 0, 0
    for storage in _checkpoints.storages(root):
        unlisted = unlisted_parts(storage, head if storage is root else read_manifest(storage))
        if is_table and storage is root:
            records["records"] = unlisted.records
        if unlisted.parts:
            what = unlisted if is_table else f"{unlisted.bytes:,} bytes in parts that no manifest names"
            warnings.warn(
                f"{storage.where()} has {what}, and they {'would' if dry_run else 'will'} be deleted. If "
                "it is a copy, its newest manifest is missing: keep the original, and copy it again",
                stacklevel=1,
            )
        sizes = clean_storage(storage, dry_run=dry_run)
        files = [storage.where(name) for name in sizes if not manifest_number(name)]
        deleted += files
        emptied, freed = emptied + len(sizes) - len(files), freed + sum(sizes.values())
    for file in () if as_json else deleted:
        click.echo(printable(file))
    facts = {
        "path": root.where(),
        "dry_run": dry_run,
        "deleted": deleted if as_json else len(deleted),
        **records,
    }
    report(facts | {"emptied_manifests": emptied, "bytes": freed}, as_json)
