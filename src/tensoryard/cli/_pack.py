"""tensoryard pack"""

from __future__ import annotations

import time
from typing import Any

import click

from tensoryard.cli._inspect import describe_table
from tensoryard.cli._terminal import json_option, progress_bar, report
from tensoryard.packing import ENGINES, PACK_MODES, PackOptions, engine_named, pack_with
from tensoryard.storage import open_storage


@click.command()
@click.argument("source", metavar="SRC")
@click.argument("path", metavar="DST")
@click.option(
    "--mode",
    type=click.Choice(PACK_MODES),
    default="create",
    help="What to do if DST is a table; resume continues a pack that was killed or interrupted.",
)
@click.option(
    "--on-error",
    type=click.Choice(["raise", "skip"]),
    default="raise",
    help="Stop at a bad input, or list it.",
)
@click.option(
    "--engine",
    type=click.Choice(ENGINES),
    default="local",
    help="Pack on this machine, or on the running Ray cluster (see RAY_ADDRESS).",
)
@click.option(
    "--workers", type=click.IntRange(0), show_default="one for each core", help="Processes, or Ray tasks."
)
@click.option("--max-side", type=click.IntRange(1), help="Shrink images that are larger.")
@click.option("--encode", type=click.Choice(["jpeg", "png", "raw"]), help="Re-encode every image.")
@click.option(
    "--quality", type=click.IntRange(1, 100), show_default="90", help="For JPEGs that are re-encoded."
)
@json_option
def pack(
    source: str,
    path: str,
    mode: str,
    on_error: str,
    engine: str,
    workers: int | None,
    as_json: bool,
    **image: Any,
) -> None:
    """Pack the dataset at SRC into a table at DST, a folder or an s3:// URL.

    \b
    SRC is a file, a folder or a quoted glob that holds:
      images, with a folder for each class or with none
      WebDataset shards (.tar, .tar.gz)
      Parquet files, Hugging Face's included
      an FFCV file (.beton)
      arrays that share their first dimension (.npy, .npz, .safetensors)
      a list of image paths and labels (.csv, .jsonl)
    """
    options = {name: value for name, value in image.items() if value is not None}
    engine_named(engine).join()
    start = time.perf_counter()
    try:
        with progress_bar("Packing") as progress:
            pack_with(source, path, PackOptions(None, workers, mode, on_error, engine, progress, options))
    except KeyboardInterrupt as interrupt:
        for note in getattr(interrupt, "__notes__", ()):
            click.echo(f"\nInterrupted; {note}", err=True, nl=False)
        raise
    seconds = round(time.perf_counter() - start, 2)
    report({**describe_table(open_storage(path), with_index=False), "seconds": seconds}, as_json)
