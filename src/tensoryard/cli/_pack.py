"""tensoryard pack"""

from __future__ import annotations

import json
import os
import time
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import click

from tensoryard.cli._inspect import describe_table
from tensoryard.cli._terminal import json_option, progress_bar, report
from tensoryard.fields import naming
from tensoryard.packing import (
    CLASS_RULES,
    ENGINES,
    PACK_MODES,
    Coco,
    List,
    PackOptions,
    Tokens,
    decoded,
    engine_named,
    pack_with,
    preview,
)
from tensoryard.storage import open_storage
from tensoryard.table import open as open_table

_SOURCE_FLAGS = {List: ("image", "label", "root"), Coco: ("images", "crowds"), Tokens: ("dtype", "eos")}


@click.command()
@click.argument("source", metavar="SRC")
@click.argument("path", metavar="[DST]", required=False)
@click.option("--dry-run", is_flag=True, help="Show how SRC is understood, and write nothing.")
@click.option("--copy/--no-copy", default=True, help="With --no-copy, write only an index into the files.")
@click.option("--fields", metavar="A,B", help="The columns to pack.")
@click.option(
    "--classes",
    metavar="A,B|PATH|RULE",
    help="The class names in order, a file with one on each line, a table, or the rule sorted or numeric.",
)
@click.option("--metadata", metavar="JSON", help="An object to store with the table.")
@click.option("--mask", metavar="A,B", help="The fields that hold masks, whose class numbers are kept.")
@click.option("--picture", metavar="A,B", help="The fields whose grey or palette images are no masks.")
@click.option("--image", metavar="COLUMN", help="For a list: the images' column, by name or position from 0.")
@click.option("--label", metavar="COLUMN", help="For a list: the labels' column.")
@click.option("--root", metavar="FOLDER", help="For a list: the folder of the images.")
@click.option("--images", metavar="FOLDER", help="For COCO's JSON: the folder of the images.")
@click.option("--crowds", is_flag=True, default=None, help="For COCO's JSON: keep the crowds.")
@click.option("--dtype", metavar="TYPE", help="For a .bin of tokens: their type, such as uint16.")
@click.option("--eos", type=int, help="For a .bin of tokens: the token that ends a document.")
@click.option("--progress/--no-progress", default=True, help="Draw a bar, if standard error is a terminal.")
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
@click.option(
    "--encode",
    type=click.Choice(["jpeg", "png", "raw", "pcm", "fast"]),
    help="Re-encode every image, audio to pcm, or videos to fast.",
)
@click.option("--rate", type=click.IntRange(1), metavar="HZ", help="The sample rate of every audio field.")
@click.option(
    "--quality", type=click.IntRange(1, 100), show_default="90", help="For JPEGs that are re-encoded."
)
@click.option(
    "--pixels",
    type=click.Choice(["native", "rgb8"]),
    help="Keep the images' channels and depth, or make them 8-bit RGB whatever is lost.",
)
@click.option("--encoding", metavar="NAME", show_default="UTF-8", help="Of the text files, such as cp1252.")
@json_option
def pack(source: str, path: str | None, dry_run: bool, progress: bool, as_json: bool, **flags: Any) -> None:
    """Pack the dataset at SRC into a table at DST, a folder or an s3:// URL.

    \b
    SRC is a file, a folder or a quoted glob that holds:
      images, with a folder for each class or with none
      WebDataset shards (.tar, .tar.gz)
      Parquet files, Hugging Face's included
      an FFCV file (.beton)
      arrays that share their first dimension (.npy, .npz, .safetensors)
      a list of image paths and labels (.csv, .jsonl, .json, .txt)
      objects in COCO's layout (.json)
      rows of text (.jsonl, .json, .csv, also .gz and .zst)
      tokens (Megatron's .bin with .idx, or a .bin with --dtype and --eos)
    """
    given, options = _source(source, flags), _options(flags)
    if dry_run:
        return report(preview(given, options), as_json)
    if path is None:
        raise click.UsageError("Missing argument 'DST'.")
    engine_named(options.engine).join()
    start = time.perf_counter()
    try:
        with progress_bar("Packing") if progress else nullcontext(options.progress) as options.progress:
            pack_with(given, path, options)
    except KeyboardInterrupt as interrupt:
        for note in getattr(interrupt, "__notes__", ()):
            click.echo(f"\nInterrupted; {note}", err=True, nl=False)
        raise
    seconds = round(time.perf_counter() - start, 2)
    report({**describe_table(open_storage(path), with_index=False), "seconds": seconds}, as_json)


def _given(flags: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: flags[name] for name in names if flags[name] is not None}


def _source(path: str, flags: dict[str, Any]) -> Any:
    described = [(kind, given) for kind, names in _SOURCE_FLAGS.items() if (given := _given(flags, *names))]
    if not described:
        return path
    if len(described) > 1:
        raise click.UsageError(
            "--image, --label and --root are for a list, --images and --crowds for COCO, and --dtype and "
            "--eos for tokens"
        )
    kind, given = described[0]
    for name in "image", "label":
        if given.get(name, "").removeprefix("-").isdecimal():
            given[name] = int(given[name])
    return kind(path, **given)


def _options(flags: dict[str, Any]) -> PackOptions:
    return PackOptions(
        **_given(flags, "workers", "mode", "on_error", "engine", "encoding", "copy"),
        field_options=_given(flags, "max_side", "encode", "quality", "pixels", "rate"),
        fields=None if flags["fields"] is None else _names(flags["fields"].split(",")),
        masks=_names((flags["mask"] or "").split(",")),
        pictures=_names((flags["picture"] or "").split(",")),
        classes=None if flags["classes"] is None else _classes(flags["classes"], flags["encoding"]),
        metadata=None if flags["metadata"] is None else _json_object(flags["metadata"]),
    )


def _names(words: list[str]) -> list[str]:
    return [word.strip() for word in words if word.strip()]


def _classes(text: str, encoding: str | None) -> Any:
    if text in CLASS_RULES:
        return text
    if "," in text and not os.path.exists(text):
        return _names(text.split(","))
    if os.path.isfile(text):
        with naming(text):
            return _names(decoded(Path(text).read_bytes(), encoding).splitlines())
    is_path = os.path.exists(text) or "/" in text or "." in text
    return open_table(text) if is_path else [text]


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise click.BadParameter(
        f"""{text!r} is no JSON object like '{{"year": 2012}}'""", param_hint="--metadata"
    )
