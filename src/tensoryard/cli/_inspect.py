"""tensoryard info, verify and clean"""

from __future__ import annotations

import errno
from typing import Any

import click
import numpy as np

from tensoryard.cli import _checkpoints
from tensoryard.cli._terminal import json_option, progress_bar, report
from tensoryard.errors import CorruptError
from tensoryard.format import clean as clean_storage
from tensoryard.format import file_size, read_manifest, verify_manifests, verify_part
from tensoryard.storage import Storage, open_storage
from tensoryard.table import Reader, reader_of, table_of

_MOST_RECORDS_SAMPLED = 10_000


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
    pictures = [name for name, field in table.schema.items() if field.is_picture and with_index]
    shares = {name: _indexed_share(reader_of(table), name) for name in pictures}
    return {
        "path": storage.where(),
        "kind": manifest.kind,
        "records": len(table),
        "parts": len(manifest.parts),
        "bytes": sum(map(file_size, manifest.parts)),
        "schema": {name: repr(field) for name, field in table.schema.items()},
        **({"indexed_share": shares} if shares else {}),
        "metadata": table.metadata,
    }


@click.command()
@click.argument("path")
@json_option
def info(path: str, as_json: bool) -> None:
    """Describe a table or a checkpoint."""
    storage = open_storage(path)
    report(_checkpoints.describe(storage) or describe_table(storage), as_json)


@click.command()
@click.argument("path")
@json_option
def verify(path: str, as_json: bool) -> None:
    """Read every byte of a table or a checkpoint, and name each damaged file."""
    root = open_storage(path)
    parts, damaged, committed = [], [], False
    for storage in _checkpoints.storages(root):
        try:
            manifest = read_manifest(storage)
            committed |= manifest.kind is not None
            parts += [(storage, entry) for entry in manifest.parts]
            verify_manifests(storage)
        except CorruptError as error:
            damaged.append(str(error))
    if not committed and not damaged:
        raise FileNotFoundError(errno.ENOENT, "No table or checkpoint has been committed here", root.where())
    done, total = 0, sum(file_size(entry) for _, entry in parts)
    with progress_bar("Verifying", in_bytes=True) as progress:
        for storage, entry in parts:
            try:
                verify_part(storage, entry)
            except CorruptError as error:
                damaged.append(str(error))
            progress(done := done + file_size(entry), total)
    facts = {"path": root.where(), "ok": not damaged, "parts": len(parts), "bytes": total, "damaged": damaged}
    if as_json or not damaged:
        report(facts, as_json)
    if damaged:
        raise CorruptError(". ".join(damaged))


@click.command()
@click.argument("path")
@click.option("--dry-run", is_flag=True, help="Only list what would be deleted.")
@json_option
def clean(path: str, dry_run: bool, as_json: bool) -> None:
    """Delete what killed writers and overwritten tables left behind.

    A writer that is still at work there fails at its next commit, and so may a reader of an overwritten
    table. Files that are not tensoryard's are never touched.
    """
    root = open_storage(path)
    if not root.names():
        raise FileNotFoundError(errno.ENOENT, "No such folder, or an empty one", root.where())
    sizes = {
        storage.where(name): size
        for storage in _checkpoints.storages(root)
        for name, size in clean_storage(storage, dry_run=dry_run).items()
    }
    report(
        {"path": root.where(), "dry_run": dry_run, "deleted": list(sizes), "bytes": sum(sizes.values())},
        as_json,
    )
