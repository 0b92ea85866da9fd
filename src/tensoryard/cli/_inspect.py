"""tensoryard info, verify and clean"""

from __future__ import annotations

import errno
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import click
import numpy as np

from tensoryard.checkpoint import remove_unfinished, set_aside_names
from tensoryard.cli import _checkpoints
from tensoryard.cli._terminal import json_option, printable, progress_bar, report
from tensoryard.errors import CorruptError, Error
from tensoryard.fields import Image
from tensoryard.format import (
    LostManifestError,
    Manifest,
    Unlisted,
    doubtful_parts,
    file_size,
    manifest_number,
    newest_state,
    read_manifest,
    unlisted_parts,
    verify_manifests,
    verify_part,
)
from tensoryard.format import clean as clean_storage
from tensoryard.storage import Storage, open_storage
from tensoryard.table import Reader, damaged_files, reader_of, table_of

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
    pictures = [name for name, kind in table.schema.items() if isinstance(kind, Image) and with_index]
    shares = {name: _indexed_share(reader_of(table), name) for name in pictures}
    roots = list(dict.fromkeys(part["in_place"]["root"] for part in manifest.parts if "in_place" in part))
    return {
        "path": storage.where(),
        "kind": manifest.kind,
        "records": len(table),
        **({"sample_ids": True} if manifest.content.get("ids") else {}),
        "parts": len(manifest.parts),
        "bytes": sum(map(file_size, manifest.parts)),
        **({"indexes": roots} if roots else {}),
        "schema": {name: repr(kind) for name, kind in table.schema.items()},
        **({"indexed_share": shares} if shares else {}),
        "metadata": table.metadata,
    }


@click.command()
@click.argument("path")
@click.option("--tensors", is_flag=True, help="List the names, shapes and dtypes of saved weights.")
@json_option
def info(path: str, tensors: bool, as_json: bool) -> None:
    """Describe a table or a checkpoint."""
    if tensors:
        return _checkpoints.report_tensors(path, as_json)
    storage = open_storage(path)
    facts = _checkpoints.describe(storage)
    if facts is None:
        facts = describe_table(storage)
        facts |= _unlisted_facts(unlisted_parts(storage, newest_state(storage)))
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


def _verify_once(root: Storage, progress: Callable[[int, int], None], source: str | None) -> _Findings:
    findings, states = _Findings(), list[tuple[Storage, Manifest]]()
    for storage in _checkpoints.storages(root):
        try:
            states.append((storage, manifest := verify_manifests(storage)))
            unlisted = unlisted_parts(storage, manifest)
            findings.unlisted = unlisted if unlisted.parts else findings.unlisted
        except CorruptError as error:
            findings.damaged.append(str(error))
    done, total = 0, sum(file_size(entry) for _, manifest in states for entry in manifest.parts)
    for storage, manifest in reversed(states):  # The newest step is the last to be retired.
        for entry in manifest.parts:
            try:
                verify_part(storage, entry)
            except CorruptError as error:
                if entry not in newest_state(storage).parts:
                    findings.changed = True
                    break
                findings.damaged.append(str(error))
            progress(done := done + file_size(entry), total)
        else:
            if not findings.damaged and any("in_place" in part for part in manifest.parts):
                findings.damaged += damaged_files(reader_of(table_of(storage, manifest, source)).sources())
            findings.folders += manifest.kind is not None
            findings.parts += len(manifest.parts)
            findings.bytes += sum(map(file_size, manifest.parts))
    return findings


@click.command()
@click.argument("path")
@click.option("--strict", is_flag=True, help="Also fail on the parts of a writer that has not committed.")
@click.option("--source", metavar="FOLDER", help="Where the files of a table without a copy have moved to.")
@json_option
def verify(path: str, strict: bool, source: str | None, as_json: bool) -> None:
    """Read every byte of a table or a checkpoint, and name each damaged file.

    A missing manifest is damage. What a running job writes, replaces or retires meanwhile is not.
    """
    root = open_storage(path)
    with progress_bar("Verifying", in_bytes=True) as progress:
        for _ in range(_MOST_PASSES):
            listed, found = sorted(root.names()), _verify_once(root, progress, source)
            if found.folders or found.damaged:
                break
            if not found.changed and sorted(root.names()) == listed:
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


def _check_nothing_is_lost(storage: Storage) -> None:
    if parts := doubtful_parts(storage, storage.names(), read_manifest(storage)):
        raise LostManifestError(
            f"{storage.where()} has parts that no manifest names ({len(parts):,}, such as {min(parts)}), by "
            "an earlier release, whose killed writers look like a copy that lacks a manifest. If it is no "
            "such copy, delete them with --force"
        )


@click.command()
@click.argument("path")
@click.option("--dry-run", is_flag=True, help="Only list what would be deleted.")
@click.option("--force", is_flag=True, help="Also delete committed parts whose manifest is missing.")
@json_option
def clean(path: str, dry_run: bool, force: bool, as_json: bool) -> None:
    """Delete what killed writers and overwritten tables left behind.

    A writer that is still at work there fails at its next commit, and so may a reader of an overwritten
    table. Files that are not tensoryard's are never touched. If a manifest is missing, as in an incomplete
    copy, it refuses and deletes nothing. It works on a full disk.
    """
    root = open_storage(path)
    if not root.names():
        raise FileNotFoundError(errno.ENOENT, "No such folder, or an empty one", root.where())
    storages, head = _checkpoints.storages(root), newest_state(root)
    is_table = head.kind == "table" or (head.kind is None and len(storages) == 1)
    for storage in () if force else storages:
        _check_nothing_is_lost(storage)
    records = {"records": unlisted_parts(root, head).records} if is_table else {}
    deleted, emptied, freed = list[str](), 0, 0
    for storage in storages:
        sizes = clean_storage(storage, dry_run=dry_run, force=force)
        files = [storage.where(name) for name in sizes if not manifest_number(name)]
        deleted += files
        emptied, freed = emptied + len(sizes) - len(files), freed + sum(sizes.values())
    for name in () if dry_run else set_aside_names(root):
        remove_unfinished(root, name)
    for file in () if as_json else deleted:
        click.echo(printable(file))
    facts = {
        "path": root.where(),
        "dry_run": dry_run,
        "deleted": deleted if as_json else len(deleted),
        **records,
    }
    report(facts | {"emptied_manifests": emptied, "bytes": freed}, as_json)
