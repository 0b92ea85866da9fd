"""Telling the format of the files at a path, and accounting for those that it does not use."""

from __future__ import annotations

import dataclasses
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice

from tensoryard.format import manifest_number, read_manifest
from tensoryard.packing.sources._formats import FORMATS, IMAGES, ROWS, Format, format_of
from tensoryard.packing.sources._remarks import is_litter
from tensoryard.packing.sources._sidecars import METADATA_NAMES, caption_name
from tensoryard.packing.sources._source import PREVIEW_INPUTS, Choices, Source
from tensoryard.packing.sources._splits import check_one_split, doubt_shard_count
from tensoryard.packing.sources._table import TableSource
from tensoryard.runtime import for_each
from tensoryard.storage import File, Found, find, in_natural_order, is_hidden, open_storage, walk
from tensoryard.table import table_of

_MOST_ILLUSTRATIONS = 16  # Images beside shards that are taken for those of a README.
_OF_A_WRITER = re.compile(r"(.*/)?[0-9a-f]{32}-(.*\.safetensors|plan\.json|claim\.json|piece-\d+\.json)")
_NEXT_STEPS = {
    (".zip", ".7z", ".rar"): "extract it, and pack the folder",
    (".json",): (
        "it has no one layout. Load it and pass an iterable of records, as the packing page does for COCO; "
        "if each line is a record, end its name with .jsonl"
    ),
    (".xls", ".xlsx", ".ods"): "save it as a CSV file, and pack that",
    (".h5", ".hdf5", ".mat", ".pt", ".pth", ".pkl", ".tfrecord", ".lmdb", ".mdb", ".arrow", ".xml"): (
        "open it with its own library, and pass ty.pack a dataset or an iterable of its records"
    ),
}


def source_at(path: str, choices: Choices) -> Source:
    if choices.is_preview:
        files, folder, is_partial = _sample_of_folder(path) or find(path, PREVIEW_INPUTS)
    else:
        files, folder, is_partial = find(path)
    tops = [file.name for file in files if "/" not in file.name]
    if folder:  # The table that this folder is being packed into is none of its inputs.
        files = [file for file in files if not _is_of_a_table(file.name)]
    found: dict[Format, list[File]] = defaultdict(list)
    for file in files:
        if kind := format_of(file.name):
            found[kind].append(file)
    if not found and not folder and all(file.name.lower().endswith(".txt") for file in files):
        found[ROWS] = files  # In a folder, such a file might be anything.
    if not found and folder and any(map(manifest_number, tops)):
        return TableSource(table_of(folder, read_manifest(folder)), choices)
    if not found:
        raise ValueError(_why_not(path, files, tops))
    has_readme = "readme.md" in map(str.lower, tops)
    kind = _chosen(path, found, has_readme)
    if folder and kind is not IMAGES:
        found[kind].sort(key=in_natural_order)
        check_one_split(path, found[kind], kind.has_one_stem)
        if not is_partial:
            doubt_shard_count(path, found[kind])
    choices = dataclasses.replace(choices, is_whole_folder=bool(folder), is_cut=is_partial and not folder)
    source = kind.source(found[kind], choices)
    source.format, source.is_partial = source.format or kind.name, source.is_partial or is_partial
    used = {file.name for file in chain(found[kind], source.files, found[IMAGES] if has_readme else ())}
    unused = [file for file in files if file.name not in used]
    if choices.fields and not choices.is_preview:
        unused = _without_columns(unused, found[IMAGES])
    _count_unused(unused, found[IMAGES], source)
    return source


def _is_of_a_table(name: str) -> bool:
    return bool(_OF_A_WRITER.fullmatch(name) or manifest_number(posixpath.basename(name)))


def _sample_of_folder(path: str) -> Found | None:
    """For a folder with too many files to list in seconds, some from each of its sub-folders."""
    storage = open_storage(path)
    if storage.is_local and not os.path.isdir(path):
        return None
    first = list(islice(walk(storage), PREVIEW_INPUTS))
    if len(first) < PREVIEW_INPUTS:
        return None
    tops = [file for file in first if "/" not in file.name]
    if 2 * len(tops) > len(first):
        return Found(first, storage, is_partial=True)
    names = [name for name in storage.names() if not is_hidden(name) and not format_of(name)]

    def some_in(name: str) -> list[File]:
        with suppress(NotADirectoryError):
            return list(islice(walk(storage, name), max(2, PREVIEW_INPUTS // len(names))))
        return []

    inner = for_each(some_in, names, 32 if storage.is_remote else 1)
    return Found([*tops, *chain(*inner)], storage, is_partial=True)


def _why_not(path: str, files: Sequence[File], tops: Sequence[str]) -> str:
    if "dataset_dict.json" in tops or {"state.json", "dataset_info.json"} <= set(tops):
        return f"{path} was written by save_to_disk; pass ty.pack what datasets.load_from_disk gives"
    known = "; ".join(f"{kind.name} ({' '.join(kind.endings)})" for kind in FORMATS)
    steps = (f"{file.name}: {step}. " for file in files if (step := _next_step(file.name)))
    return f"{next(steps, '')}{path} holds no images or other files that pack knows by their ending: {known}"


def _next_step(name: str) -> str | None:
    return next((step for endings, step in _NEXT_STEPS.items() if name.lower().endswith(endings)), None)


def _chosen(path: str, found: Mapping[Format, list[File]], has_readme: bool) -> Format:
    """Many images win over whatever lies beside them, and a README's pictures over nothing."""
    images = found.get(IMAGES, [])
    if len(images) > _MOST_ILLUSTRATIONS:
        return IMAGES
    first = min(kind.priority for kind in found)
    kinds = [kind for kind in FORMATS if kind in found and kind.priority == first]
    if images and has_readme and len(kinds) > 1:
        kinds.remove(IMAGES)
    if len(kinds) > 1:
        examples = " and ".join(f"{kind.name} ({found[kind][0].name})" for kind in kinds)
        example = "**/*" + os.path.splitext(found[kinds[0]][0].name)[1]
        raise ValueError(
            f"{path} holds {examples}; choose with a glob such as {os.path.join(path, example)!r}"
        )
    return kinds[0]


def _without_columns(files: list[File], images: Sequence[File]) -> list[File]:
    """`fields` has left out what only says more about the images. Other files may be lost samples."""

    def stem(file: File) -> str:
        return posixpath.splitext(posixpath.basename(file.name))[0]

    if not files or not images:
        return files
    stems = set(map(stem, images))
    return [file for file in files if stem(file) not in stems and format_of(file.name) is not ROWS]


def _count_unused(files: Sequence[File], images: Sequence[File], source: Source) -> None:
    captions = {caption_name(image.name) for image in images} if files else set()
    for file in sorted(files, key=lambda file: file.name):
        name, kind = posixpath.basename(file.name), format_of(file.name)
        ending = posixpath.splitext(name)[1].lower() or "other"
        if file.name in captions:
            advice = f"such as {file.name}; fields=['image', 'caption'] packs them"
            source.left_out.add(".txt caption(s)", advice)
        elif name in METADATA_NAMES:
            advice = f"name its columns in fields=, as in ['image', 'text'], or pack {file.where}"
            source.left_out.add(f"{name} file(s)", advice)
        elif file.size and not is_litter(name):
            if kind is ROWS or ending == ".txt":
                advice = f"if the labels are in {file.name}, pack that file"
            elif kind:
                advice = f"such as {file.name}; to pack those instead, name them with a glob"
            else:
                advice = f"such as {file.name}; to pack them too, pass an iterable of records"
            source.left_out.add(f"{ending} file(s)", advice)
