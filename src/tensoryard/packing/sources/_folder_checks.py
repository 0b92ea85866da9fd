"""Refusing an image folder whose sub-folders are not its classes, or whose files are not its samples."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice

from tensoryard.errors import SchemaError
from tensoryard.packing.sources._classes import (
    FEWEST_ROWS_TO_JUDGE,
    IF_MEANT,
    check_class_names,
    check_same_numbers,
    splits_among,
)
from tensoryard.packing.sources._left_out import is_not_data
from tensoryard.packing.sources._media import is_media_name
from tensoryard.packing.sources._values import is_other_split, split_of
from tensoryard.storage import File, Storage, is_hidden, open_storage, walk

_ANNOTATION = r"masks?|annotations?|labels?|targets?|seg(mentation\w*)?|depths?|gt|ground_?truth"
_IMAGES = re.compile(r"(.*[-_ ])?(jpeg)?(images|imgs?)", re.IGNORECASE)
_ROLE = re.compile(
    _ANNOTATION + "|image|inputs?|outputs?|hr|lr|high|low|clean|noisy|sharp|blur", re.IGNORECASE
)
_COMPANION = re.compile(rf"[-_. ]({_ANNOTATION})$", re.IGNORECASE)
_LAST_WORD = re.compile(r"[-_. ][A-Za-z]+$")
_CHUNK = re.compile(r"(part|chunk|batch|shard|fold|images?|imgs?)[-_ ]?[0-9]+", re.IGNORECASE)
_NEGATION = re.compile(r"(no|non|not|un|without)[-_ ]?mask", re.IGNORECASE)  # Then mask/ is a class.
_MOST_ROLES = 8
_AS_A_LIST = "pack a list with a column for each file of a sample, such as image and mask"


def check_class_folders(
    files: Sequence[File], classes: Mapping[str, int], main: str, is_whole_folder: bool
) -> None:
    storage = files[0].storage
    paths: dict[str, list[str]] = defaultdict(list)
    for file in files:
        name, _, path = file.name.partition("/")
        paths[name].append(path)
    if splits := splits_among(classes):
        train = min(splits, key=lambda name: split_of(name) != "train")
        cause = f"are splits, not classes; pack each, as in {storage.where(train)!r}"
    elif len(classes) == 1:
        cause = f"give only one class; pack {storage.where(min(classes))!r} if the dataset starts there"
    else:
        cause = _not_classes(paths)
    if cause:
        raise SchemaError(
            f"the folders {list(classes)[:5]} in {storage.where()} {cause}; to pack no label, pass "
            f"fields=[{main!r}, 'path']; {IF_MEANT}"
        )
    check_class_names(storage.where(), classes)
    if is_whole_folder:
        _check_none_is_missing(storage, classes)


def _not_classes(paths: Mapping[str, Sequence[str]]) -> str:
    """Why folders that hold these paths are no classes, if their names show that."""
    if len(paths) <= _MOST_ROLES and _are_roles(paths):
        return f"hold different files of the same samples; {_AS_A_LIST}"
    if all(map(_CHUNK.fullmatch, paths)):
        return "are only numbered"
    for name, within in paths.items():
        if len(inner := {path.partition("/")[0] for path in within if "/" in path}) > 1:
            return (
                f"hold several folders, as {name!r} does {sorted(inner)[:5]}; pack the one above the classes"
            )
    are_numerals = all(map(str.isdigit, paths))  # Those are asked about as numbers.
    if (
        len(paths) >= FEWEST_ROWS_TO_JUDGE
        and not are_numerals
        and {len(some) for some in paths.values()} == {1}
    ):
        stems = [_stem(within[0]) for within in paths.values()]
        if stems == list(paths) or len(set(stems)) == 1:
            return "each hold one sample"
    return ""


def _are_roles(paths: Mapping[str, Sequence[str]]) -> bool:
    """Classes often repeat names such as 0.jpg, so equal names count only with a second sign."""
    if any(map(_IMAGES.fullmatch, paths)) or {"hr", "lr"} <= set(re.split("[-_ ]", " ".join(paths).lower())):
        return True
    first, *others = ({_COMPANION.sub("", _stem(path)) for path in within} for within in paths.values())
    if not all(10 * len(first & other) >= 9 * max(len(first), len(other)) for other in others):
        return False
    endings = [{posixpath.splitext(path)[1].lower() for path in within} for within in paths.values()]
    has_role = any(map(_ROLE.fullmatch, paths)) and not any(map(_NEGATION.match, paths))
    return has_role or not set.intersection(*endings)


def check_no_companions(files: Sequence[File]) -> None:
    """Refuse images that belong to others in their folder, as 0_mask.png or 0.png does to 0.jpg."""
    by_stem = {_stem(file.name): file.name for file in files}
    pair: list[str] = []
    if 4 * (len(files) - len(by_stem)) > len(files):  # Most have a twin.
        pair = next([f.name, by_stem[_stem(f.name)]] for f in files if by_stem[_stem(f.name)] != f.name)
    elif companions := dict.fromkeys(stem for stem in by_stem if _COMPANION.search(stem[-24:])):
        samples = {_LAST_WORD.sub("", stem): name for stem, name in by_stem.items() if stem not in companions}
        for stem in companions:
            sample = _COMPANION.sub("", stem)
            if other := by_stem.get(sample) or samples.get(sample):
                pair = [other, by_stem[stem]]
                break
    if pair:
        raise SchemaError(
            f"{pair} in {files[0].storage.where()} are files of one sample, but each would be a record; "
            f"{_AS_A_LIST}, or choose with a glob, such as {files[0].storage.where('**')!r} for all"
        )


def _stem(path: str) -> str:
    return path.rpartition(".")[0]


def empty_folders(storage: Storage, classes: Collection[str]) -> list[str]:
    return [name for name in _folders_in(storage) if name not in classes and _is_empty(storage, name)]


def _check_none_is_missing(storage: Storage, classes: Mapping[str, int]) -> None:
    root = storage.where()
    if empty := empty_folders(storage, classes):
        raise SchemaError(
            f"the folders {empty[:5]} in {root} are empty; remove them, or name all the classes with "
            f"classes=; {IF_MEANT}, which numbers the empty ones too"
        )
    with suppress(OSError):  # Another user's folder may be closed to us.
        for beside in _other_splits(root):
            theirs = [one for one in _folders_in(beside) if one in classes or _has_images(beside, one)]
            check_same_numbers(root, classes, beside.where(), theirs)


def _other_splits(root: str) -> Iterator[Storage]:
    """As train/ is to val/, train/images/ to val/images/, or train/train/ to val/val/."""
    parent, last = posixpath.split(root)
    for (above, name), inner in ((parent, last), ""), (posixpath.split(parent), last):
        if split_of(name) and not above.endswith("/"):
            for other in _folders_in(storage := open_storage(above)):
                if is_other_split(name, other):
                    yield storage.subfolder(posixpath.join(other, inner.replace(name, other)).rstrip("/"))


def _folders_in(storage: Storage) -> list[str]:
    """The names that may be those of folders."""
    with suppress(NotADirectoryError):
        return sorted(name for name in storage.names() if not is_hidden(name) and not is_media_name(name))
    return []


def _is_empty(storage: Storage, name: str) -> bool:
    """Only a disk has empty folders. One with a README is no class that lost its images."""
    with suppress(OSError):
        names = storage.subfolder(name).names() if storage.is_local else ["?"]
        return all(is_hidden(one) or (is_not_data(one) and "readme" not in one.lower()) for one in names)
    return False


def _has_images(storage: Storage, name: str) -> bool:
    with suppress(NotADirectoryError):
        return any(is_media_name(file.name) for file in islice(walk(storage.subfolder(name)), 100))
    return False
