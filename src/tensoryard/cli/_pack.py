"""tensoryard pack"""

from __future__ import annotations

import time
from typing import Any

import click

from tensoryard.cli._inspect import describe_table
from tensoryard.cli._terminal import json_option, progress_bar, report
from tensoryard.packing._pack import pack_with
from tensoryard.storage import open_storage
from tensoryard.table._catalog import MODES


@click.command()
@click.argument("source", metavar="SRC")
@click.argument("path", metavar="DST")
@click.option("--mode", type=click.Choice(MODES), default="create", help="What to do if DST is a table.")
@click.option(
    "--on-error",
    type=click.Choice(["raise", "skip"]),
    default="raise",
    help="Stop at a bad input, or list it.",
)
@click.option("--workers", type=click.IntRange(0), show_default="one for each core", help="Processes.")
@click.option("--max-side", type=click.IntRange(1), help="Shrink images that are larger.")
@click.option("--encode", type=click.Choice(["jpeg", "png", "raw"]), help="Re-encode every image.")
@click.option(
    "--quality", type=click.IntRange(1, 100), show_default="90", help="For JPEGs that are re-encoded."
)
@json_option
def pack(
    source: str, path: str, mode: str, on_error: str, workers: int | None, as_json: bool, **image: Any
) -> None:
    """Pack the images in the folder SRC into a table at DST."""
    options = {name: value for name, value in image.items() if value is not None}
    start = time.perf_counter()
    with progress_bar("Packing") as progress:
        pack_with(source, path, None, workers, mode, on_error, options, progress)
    seconds = round(time.perf_counter() - start, 2)
    report({**describe_table(open_storage(path), with_index=False), "seconds": seconds}, as_json)
