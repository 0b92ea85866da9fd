"""Telling the format of the files at a path, and accounting for those that it does not use."""

from __future__ import annotations

import dataclasses
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from heapq import nlargest
from itertools import chain, islice

from tensoryard.fields import field_for_file
from tensoryard.format import manifest_number, read_manifest
from tensoryard.packing.sources._coco_file import is_coco
from tensoryard.packing.sources._formats import FORMATS, IMAGES, MEDIA, PARQUET, ROWS, TARS, Format, format_of
from tensoryard.packing.sources._left_out import LeftOut, Unused, is_not_data
from tensoryard.packing.sources._media import usual_name
from tensoryard.packing.sources._shards import SHARDS_TO_SAMPLE
from tensoryard.packing.sources._sidecars import METADATA_NAMES, caption_name
from tensoryard.packing.sources._source import Choices, Source, Wrapped, spread
from tensoryard.packing.sources._splits import check_one_set
from tensoryard.packing.sources._table import TableSource
from tensoryard.runtime import for_each
from tensoryard.storage import File, Found, find, in_natural_order, is_hidden, open_storage, walk
from tensoryard.table import table_of

_MOST_ILLUSTRATIONS = 16  # Images beside shards that are taken for those of a README.
_OF_A_WRITER = re.compile(r"(.*/)?[0-9a-f]{32}-(.*\.safetensors|[a-z]+\.json|piece-\d+\.json)")
_PRIVATE_FOLDER = re.compile(r"(^|/)_[^/=]*/")  # As Spark's _temporary/, but not a partition.
_NEXT_STEPS = {
    (".zip", ".7z", ".rar"): "extract it, and pack the folder",
    (".json", ".txt"): "if it holds the records, pack that file",
    (".xls", ".xlsx", ".ods"): "save it as a CSV file, and pack that",
    (".h5", ".hdf5", ".mat", ".pt", ".pth", ".pkl", ".tfrecord", ".lmdb", ".mdb", ".arrow", ".xml"): (
        "open it with its own library, and pass ty.pack a dataset or an iterable of its records"
    ),
}


def source_at(path: str, choices: Choices) -> Source:
    most = choices.most_inputs
    files, folder, is_partial = (most and _sample_of_folder(path, most)) or find(path, most)
    tops = [file.name for file in files if "/" not in file.name]
    if folder:  # The table that this folder is being packed into is none of its inputs.
        files = [file for file in files if not _is_of_a_table(file.name)]
    # A class may well be called _background_.
    files = [f for f in files if not _PRIVATE_FOLDER.search(f.name) or format_of(f.name) in MEDIA]
    found = _by_format(files, is_named=not folder)
    if not found and folder and any(map(manifest_number, tops)):
        return TableSource(table_of(folder, read_manifest(folder)))
    if not found:
        raise ValueError(_why_not(path, files, tops))
    has_readme = "readme.md" in map(str.lower, tops)
    kind = _chosen(path, found, has_readme)
    inputs, is_media = found[kind], kind in MEDIA
    choices = dataclasses.replace(choices, is_whole_folder=bool(folder) and not is_partial)
    if folder and not is_media:
        inputs.sort(key=in_natural_order)
    if kind.check and (folder or files[0].name != posixpath.basename(path)):
        kind.check(inputs)
    if choices.is_whole_folder:
        _check_folder(path, kind, inputs, files, choices)
    if most and not is_media and kind.has_one_stem and len(inputs) > SHARDS_TO_SAMPLE:
        inputs, is_partial = [inputs[number] for number in spread(len(inputs), SHARDS_TO_SAMPLE)], True
    if is_partial and choices.infers_classes and not (folder and is_media):
        choices = dataclasses.replace(choices, classes="sorted")  # Whole classes may be missing from it.
    source = kind.source(inputs, choices)

    used = {file.name for file in chain(found[kind], source.about.files, found[IMAGES] if has_readme else ())}
    unused, media = [file for file in files if file.name not in used], inputs if is_media else found[IMAGES]
    if choices.fields:
        unused = _without_columns(unused, media)
    return Wrapped(
        source,
        unused=[*source.about.unused, *_counted(unused, media)],
        is_partial=source.about.is_partial or is_partial,
    )


def _check_folder(path: str, kind: Format, inputs: list[File], files: list[File], choices: Choices) -> None:
    """Refuse a folder of which `inputs` are not one whole dataset."""
    if kind not in MEDIA:
        check_one_set(path, inputs, kind.has_one_stem)
    if choices.wanted:
        return
    if kind is IMAGES:
        _refuse_coco(files)
    if posixpath.basename(inputs[0].name) in METADATA_NAMES:
        for file in files:
            if file.size and format_of(file.name) is not kind and not is_not_data(file.name):
                raise ValueError(
                    f"{inputs[0].name} would be packed without the files that it describes, such as "
                    f"{file.name}, which pack cannot read; pass an iterable of records with their bytes, or, "
                    "to pack the rows alone, name their columns with fields="
                )


def _by_format(files: list[File], is_named: bool) -> dict[Format, list[File]]:
    found: dict[Format, list[File]] = defaultdict(list)
    for file in files:
        if kind := format_of(file.name):
            found[kind].append(file)
    # img2dataset writes a Parquet file of each tar's captions and URLs beside it.
    tars = {posixpath.splitext(file.name)[0] for file in found.get(TARS, ())}
    if PARQUET in found and all(posixpath.splitext(file.name)[0] in tars for file in found[PARQUET]):
        del found[PARQUET]
    # In a folder, such a file might be anything.
    if files and not found and is_named and all(f.name.lower().endswith((".txt", ".json")) for f in files):
        found[ROWS] = files
    return found


def _refuse_coco(files: Sequence[File]) -> None:
    """Its images alone would pack without their objects. Of many JSON files, COCO's are the largest."""
    candidates = (file for file in files if file.name.lower().endswith(".json") and file.size)
    for file in nlargest(8, candidates, key=lambda file: file.size):
        if is_coco(file):
            raise ValueError(
                f"{file.name} describes the images in COCO's layout; pack {file.where!r}, or, for the images "
                "alone, pass fields=['image', 'path']"
            )


def _is_of_a_table(name: str) -> bool:
    return bool(_OF_A_WRITER.fullmatch(name) or manifest_number(posixpath.basename(name)))


def _sample_of_folder(path: str, most: int) -> Found | None:
    """For a folder with too many files to list in seconds, some from each of its sub-folders."""
    storage = open_storage(path)
    if storage.is_local and not os.path.isdir(path):
        return None
    first = list(islice(walk(storage), most))
    if len(first) < most:
        return None
    tops = [file for file in first if "/" not in file.name]
    if 2 * len(tops) > len(first):
        return Found(first, storage, is_partial=True)
    names = [name for name in storage.names() if not is_hidden(name) and not format_of(name)]

    def some_in(name: str) -> list[File]:
        with suppress(NotADirectoryError):
            return list(islice(walk(storage, name), max(2, most // len(names))))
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
    """Many images or other media win over any shards beside them, and a README's pictures over nothing."""
    first = min(kind.priority for kind in found)
    kinds = [kind for kind in FORMATS if kind in found and kind.priority == first]
    if any(len(found[kind]) > _MOST_ILLUSTRATIONS for kind in kinds if kind in MEDIA):
        kinds = [kind for kind in kinds if kind in MEDIA]
    if has_readme and len(kinds) > 1 and 0 < len(found.get(IMAGES, ())) <= _MOST_ILLUSTRATIONS:
        kinds.remove(IMAGES)
    if any(file.name.startswith("meta/episodes/") for file in found.get(PARQUET, ())):
        raise ValueError(f"{path} is a LeRobot dataset; pack it with ty.pack(ty.sources.LeRobot(path), ...)")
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


def _counted(files: Sequence[File], images: Sequence[File]) -> list[Unused]:
    left_out = LeftOut()
    field = field_for_file(images[0].name) if images else None
    main = usual_name(field) if field else "image"
    captions = {caption_name(image.name) for image in images} if files else set()
    for file in sorted(files, key=lambda file: file.name):
        name, kind = posixpath.basename(file.name), format_of(file.name)
        ending = posixpath.splitext(name)[1].lower() or "other"
        if file.name in captions:
            advice = f"such as {file.name}; fields=[{main!r}, 'caption'] packs them"
            left_out.add(".txt caption(s)", advice)
        elif name in METADATA_NAMES:
            advice = f"name its columns in fields=, as in [{main!r}, 'text'], or pack {file.where}"
            left_out.add(f"{name} file(s)", advice)
        elif file.size and not is_not_data(name):
            if kind is ROWS or ending == ".txt":
                advice = f"if the labels are in {file.name}, pack that file"
            elif kind:
                advice = f"such as {file.name}; to pack those instead, name them with a glob"
            else:
                advice = f"such as {file.name}; to pack them too, pass an iterable of records"
            left_out.add(f"{ending} file(s)", advice)
    return left_out.entries()
