"""The signs that the sub-folders of an image folder are not its classes."""

from __future__ import annotations

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice

from tensoryard.packing.sources._classes import FEWEST_ROWS_TO_JUDGE, doubt_classes, doubt_shift, splits_among
from tensoryard.packing.sources._images import is_image_name
from tensoryard.packing.sources._pairs import show_the_same
from tensoryard.packing.sources._remarks import doubt, is_litter
from tensoryard.packing.sources._values import is_other_split, split_of
from tensoryard.storage import File, Storage, is_hidden, open_storage, walk

_ROLE = re.compile(
    r"(jpeg)?(images?|imgs?)|masks?|annotations?|labels?|targets?|segmentations?\w*|depths?|gt|ground_?truth",
    re.IGNORECASE,
)
_CHUNK = re.compile(r"(part|chunk|batch|shard|fold|images?|imgs?)[-_ ]?[0-9]+", re.IGNORECASE)
_LAST_WORD = re.compile(r"(.*[^/])[-_. ]([A-Za-z]+)", re.DOTALL)
_MOST_ROLES = 8
_FILES_TO_PAIR = 2000
_IF_MEANT = "if the folders are the classes, name them with classes="


def check_class_folders(files: Sequence[File], classes: Mapping[str, int], is_whole_folder: bool) -> None:
    """Refuse a folder of splits, and warn of the first other sign. A glob is only warned of."""
    storage = files[0].storage
    paths: dict[str, dict[str, File]] = defaultdict(dict)
    for file in files:
        name, _, path = file.name.partition("/")
        paths[name][path] = file
    root, some = storage.where(), list(classes)[:5]
    if splits := splits_among(classes):
        train = min(splits, key=lambda name: split_of(name) != "train")
        cause = f"the folders {splits} in {root} are splits, not classes; pack each, as in"
        cause = f"{cause} {storage.where(train)!r}; {_IF_MEANT}"
        if is_whole_folder and sum(any("/" in path for path in paths[name]) for name in splits) > 1:
            raise ValueError(cause)
        doubt(cause)
    elif len(classes) == 1:
        doubt(
            f"{root} has only the class {some[0]!r}, so every label is 0; pack {storage.where(some[0])!r} "
            "if the dataset starts there, or name all the classes with classes="
        )
    elif sign := _not_classes(paths):
        doubt(
            f"the folders {some} in {root} became classes, but {sign}. Pack one of them, as in "
            f"{storage.where(some[0])!r}, or a list with a column for each file of a sample, such as image "
            f"and mask; {_IF_MEANT}"
        )
    else:
        doubt_classes(root, classes)
    if is_whole_folder:
        _doubt_missing_classes(storage, classes)


def doubt_companions(files: Sequence[File]) -> None:
    """Warn if many images belong to another one in their folder, as 0_mask.png or 0.png does to 0.jpg."""
    by_sample = defaultdict(list)
    for file in files[:_FILES_TO_PAIR]:
        stem = posixpath.splitext(file.name)[0]
        by_sample[stem].append(file.name)
        if match := _LAST_WORD.fullmatch(stem):
            by_sample[match[1]].append(file.name)

    def are_companions(names: list[str]) -> bool:
        stems = [posixpath.splitext(name)[0] for name in names]
        roles = [bool((match := _LAST_WORD.fullmatch(stem)) and _ROLE.fullmatch(match[2])) for stem in stems]
        return len(set(stems)) < len(stems) or len(set(roles)) > 1

    groups = [
        names for names in by_sample.values() if 1 < len(names) <= _MOST_ROLES and are_companions(names)
    ]
    if 2 * sum(map(len, groups)) > min(len(files), _FILES_TO_PAIR):
        doubt(
            f"{groups[0]} in {files[0].storage.where()} seem to be files of one sample, as do most others, "
            "but each becomes a record; pack a list with a column for each, such as image and mask, or "
            "choose with a glob"
        )


def _not_classes(paths: Mapping[str, Mapping[str, File]]) -> str | None:
    folders = {name: {p.partition("/")[0] for p in within if "/" in p} for name, within in paths.items()}
    inner = Counter(chain.from_iterable(folders.values()))
    shared = sorted(name for name, count in inner.items() if count > 1 and 2 * count > len(paths))
    if len(shared) > 1:
        return f"they have the same folders inside, {shared[:5]}"
    if all(map(_CHUNK.fullmatch, paths)):
        return "their names only count them"
    if len(paths) <= _MOST_ROLES and _are_parallel(paths):
        return "they seem to hold different files of the same samples"
    if len(paths) >= FEWEST_ROWS_TO_JUDGE and all(len(within) == 1 for within in paths.values()):
        stems = {name: posixpath.splitext(min(within))[0] for name, within in paths.items()}
        if all(name == stem for name, stem in stems.items()) or len(set(stems.values())) == 1:
            return "each holds one sample"
    if nested := next((name for name in folders if len(folders[name]) > 1), None):
        return f"the classes may lie deeper, since {nested!r} has the folders {sorted(folders[nested])[:5]}"
    return None


def _are_parallel(paths: Mapping[str, Mapping[str, File]]) -> bool:
    """Classes often repeat names such as 0.jpg, so equal names count only with a second sign."""
    roles = [name for name in paths if any(map(_ROLE.fullmatch, [name, *re.split(r"[-_ ]", name)]))]
    if any(re.fullmatch("(jpeg)?(images|imgs?)", name, re.IGNORECASE) for name in roles):
        return True
    stems = [{posixpath.splitext(p)[0]: file for p, file in within.items()} for within in paths.values()]
    shortest = [min(some, key=lambda stem: (len(stem), stem)) for some in stems]
    bare = min(shortest, key=len)
    suffixes = [stem[len(bare) :] if stem.startswith(bare) else "" for stem in shortest]  # As x2 in 0x2.png.
    first, *others = ({stem.removesuffix(suffix) for stem in some} for some, suffix in zip(stems, suffixes))
    paired = all(10 * len(first & other) >= 9 * max(len(first), len(other)) for other in others)
    endings = [{posixpath.splitext(path)[1].lower() for path in within} for within in paths.values()]
    has_suffix = len(first) > 1 and any(suffix and not suffix.isdigit() for suffix in suffixes)
    is_named_so = has_suffix or any(map(_ROLE.fullmatch, paths)) or not set.intersection(*endings)
    return paired and (is_named_so or show_the_same(stems))


def _doubt_missing_classes(storage: Storage, classes: Mapping[str, int]) -> None:
    root = storage.where()
    if empty := [name for name in _folders_in(storage) if name not in classes and _is_empty(storage, name)]:
        return doubt(
            f"the folders {empty[:5]} in {root} are empty, so they are no classes and get no labels; if "
            "another split has them, name all the classes with classes="
        )
    with suppress(OSError):  # Another user's folder may be closed to us.
        for beside in _other_splits(root):
            theirs = [one for one in _folders_in(beside) if one in classes or _has_images(beside, one)]
            doubt_shift(root, classes, beside.where(), theirs)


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
        return sorted(name for name in storage.names() if not is_hidden(name) and not is_image_name(name))
    return []


def _is_empty(storage: Storage, name: str) -> bool:
    """Only a disk has empty folders. One with a README is no class that lost its images."""
    with suppress(OSError):
        names = storage.subfolder(name).names() if storage.is_local else ["?"]
        return all(is_hidden(one) or (is_litter(one) and "readme" not in one.lower()) for one in names)
    return False


def _has_images(storage: Storage, name: str) -> bool:
    with suppress(NotADirectoryError):
        return any(is_image_name(file.name) for file in islice(walk(storage.subfolder(name)), 100))
    return False
