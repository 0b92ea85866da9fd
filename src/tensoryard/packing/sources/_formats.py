"""The formats of files that pack knows by their endings. A new one is a line in `FORMATS`."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial
from typing import NamedTuple

from tensoryard.fields import FILE_ENDINGS, FileField, field_for_file
from tensoryard.packing.sources._arrays import NpzShard, npy_source, safetensors_shard
from tensoryard.packing.sources._beton import BetonShard
from tensoryard.packing.sources._folder import FolderSource
from tensoryard.packing.sources._media import files_name
from tensoryard.packing.sources._rows import ROW_ENDINGS, rows_source
from tensoryard.packing.sources._shards import ShardSource
from tensoryard.packing.sources._source import Choices, Source
from tensoryard.packing.sources._splits import refuse_versioned_tables
from tensoryard.packing.sources._tar import tar_source
from tensoryard.packing.sources._tar_samples import TAR_ENDINGS
from tensoryard.packing.sources._tokens import TOKEN_ENDINGS, token_source
from tensoryard.storage import File


class Priority(IntEnum):
    """Of several formats in a folder, one of these kinds is taken before the later ones."""

    DATASET = 0
    ARRAYS = 1
    ROWS = 2
    TOKENS = 3


class Format(NamedTuple):
    name: str
    endings: tuple[str, ...]
    source: Callable[[Sequence[File], Choices], Source]
    priority: Priority = Priority.DATASET
    has_one_stem: bool = True  # Whether the files of one dataset differ only in a number.
    check: Callable[[Sequence[File]], None] | None = None  # Refuses the files of a folder or a glob.


def _parquet_source(files: Sequence[File], choices: Choices) -> Source:
    if importlib.util.find_spec("pyarrow") is None:
        raise ImportError("Parquet files need pyarrow: pip install pyarrow")
    from tensoryard.packing.sources._parquet import parquet_source

    return parquet_source(files, choices)


# One for each field that takes whole files.
MEDIA = tuple(
    Format(files_name(field), tuple(sorted(field.endings)), FolderSource)
    for field in dict.fromkeys(map(field_for_file, FILE_ENDINGS))
    if isinstance(field, FileField)
)
IMAGES = next(kind for kind in MEDIA if ".jpg" in kind.endings)
ROWS = Format("lists of images, or text", ROW_ENDINGS, rows_source, Priority.ROWS)
TARS = Format("WebDataset shards", TAR_ENDINGS, tar_source)
PARQUET = Format(
    "Parquet files", (".parquet", ".parq", ".pq"), _parquet_source, check=refuse_versioned_tables
)
FORMATS = (
    TARS,
    PARQUET,
    Format("FFCV files", (".beton", ".ffcv"), partial(ShardSource, "FFCV files", BetonShard)),
    *MEDIA,
    Format(".npy files", (".npy",), npy_source, Priority.ARRAYS, has_one_stem=False),
    Format(".npz files", (".npz",), partial(ShardSource, ".npz files", NpzShard), Priority.ARRAYS),
    Format(
        ".safetensors files",
        (".safetensors",),
        partial(ShardSource, ".safetensors files", safetensors_shard),
        Priority.ARRAYS,
    ),
    ROWS,
    Format("tokens", TOKEN_ENDINGS, token_source, Priority.TOKENS),
)


def format_of(name: str) -> Format | None:
    name = name.lower()
    return next((one for one in FORMATS if name.endswith(one.endings)), None)
