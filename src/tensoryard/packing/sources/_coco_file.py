"""The JSON file of a dataset in COCO's layout: its images, their objects, and the categories."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensoryard.errors import SchemaError
from tensoryard.fields import as_numpy
from tensoryard.packing.sources._text_files import decoded
from tensoryard.storage import File

_MOST_CLASS_ID = 1 << 16  # Beyond it, a list of names by id would be mostly gaps.
_START_BYTES = 1 << 20
_IMAGE_LIST = re.compile(r'"(images|annotations|categories)"\s*:\s*\[\s*\{')
_WHOLE_NUMBERS = ("id", "image_id", "category_id", "height", "width")
_SIDE = re.compile("left|right|(?<![a-z])[lr]")  # As in left_eye, l_eye, leye and eye_l.
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}

Pairs = tuple[tuple[int, int], ...]


def is_coco(file: File, encoding: str | None = None) -> bool:
    """Whether the start of a file shows that it is one JSON object with COCO's lists."""
    with file.open() as stream:
        start = stream.read(_START_BYTES).decode(encoding or "utf-8", "ignore").lstrip("\ufeff \t\r\n")
    if not start.startswith("{") or not _IMAGE_LIST.search(start):
        return False
    try:
        whole, end = json.JSONDecoder().raw_decode(start)
    except (ValueError, RecursionError):  # The object goes on, so the file is not lines of records.
        return True
    return not start[end:].strip() and all(name in whole for name in ("images", "categories"))


@dataclass(frozen=True)
class CocoFile:
    images: list[dict[str, Any]]
    objects: dict[Any, list[dict[str, Any]]]  # By the image's id.
    categories: dict[int, dict[str, Any]]  # By id.
    crowds_left_out: int
    has_masks: bool
    has_integer_ids: bool
    points: int  # The most keypoints of any object.

    def metadata(self) -> dict[str, Any]:
        """`classes` has the name of each id at its place, and "" where no category has that id."""
        names = {number: str(category.get("name") or number) for number, category in self.categories.items()}
        if not names or min(names) < 0 or max(names) > _MOST_CLASS_ID:
            return {"categories": {str(number): name for number, name in names.items()}}
        return {"classes": [names.get(number, "") for number in range(max(names) + 1)]}

    def label_of(self, annotation: Mapping[str, Any]) -> int:
        label = annotation.get("category_id")
        if type(label) is not int or label not in self.categories:
            raise SchemaError(f"its category_id {label!r:.40} is not among the categories")
        return label

    def keypoints_of(self, annotation: Mapping[str, Any]) -> np.ndarray:
        """An object with fewer points than others has none placed in the rest."""
        numbers, points = as_numpy(annotation.get("keypoints") or []), np.zeros(3 * self.points)
        if numbers.ndim != 1 or len(numbers) % 3:
            raise SchemaError(f"its keypoints must be x, y, visibility, x, y...; got {numbers.shape} numbers")
        points[: len(numbers)] = numbers
        return points.reshape(-1, 3)

    def flip_pairs(self) -> set[Pairs | None]:
        """Those of each category that names its points. One field can serve them only if they are equal."""
        skeletons = (category.get("keypoints") for category in self.categories.values())
        return {_pairs_among(names) for names in skeletons if isinstance(names, list) and names}


def _pairs_among(given: list[Any]) -> Pairs | None:
    """The points whose names differ only by their side. None for mere numbers, or a side without its twin."""
    names, pairs = [str(name).lower() for name in given], []
    if len(names) > 1 and all(map(str.isdigit, names)):
        return None
    for number, name in enumerate(names):
        twins = [
            name[: side.start()] + _OTHER_SIDE[side[0]] + name[side.end() :] for side in _SIDE.finditer(name)
        ]
        twin = next((names.index(twin) for twin in twins if names.count(twin) == 1), None)
        if twin is None and ("left" in name or "right" in name):
            return None
        if twin is not None and number < twin:
            pairs.append((number, twin))
    return tuple(pairs)


def read_coco(file: File, encoding: str | None, crowds: bool) -> CocoFile:
    with file.open() as stream:
        text = decoded(stream.read(), encoding)
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SchemaError(f"it is not JSON ({error})") from None
    images = _entries(whole, "images", id=int | str, file_name=str)
    categories = _entries(whole, "categories", id=int)
    # The file of a test set has no annotations.
    annotations = _entries(whole, "annotations", image_id=int | str) if "annotations" in whole else []
    if not images:
        raise SchemaError("it lists no images")
    objects: dict[Any, list[dict[str, Any]]] = {}
    for image in images:
        if image["id"] in objects:
            raise SchemaError(
                f"two images have the id {image['id']!r}, so their objects cannot be told apart"
            )
        objects[image["id"]] = []
    kept = [each for each in annotations if crowds or not each.get("iscrowd")]
    for each in kept:
        if each["image_id"] not in objects:
            raise SchemaError(
                f"annotation {each.get('id')} is on the image {each['image_id']!r}, which it does not list"
            )
        objects[each["image_id"]].append(each)
    keypoints = (each.get("keypoints") for each in annotations)
    return CocoFile(
        images,
        objects,
        {category["id"]: category for category in categories},
        crowds_left_out=len(annotations) - len(kept),
        has_masks=any(each.get("segmentation") for each in kept),
        has_integer_ids=all(isinstance(image["id"], int) for image in images),
        points=max((len(each) // 3 for each in keypoints if isinstance(each, list)), default=0),
    )


def _entries(whole: Any, name: str, **keys: Any) -> list[dict[str, Any]]:
    """One of the file's lists, each of whose entries has these keys, of these types."""
    entries = whole.get(name) if isinstance(whole, dict) else None
    if not isinstance(entries, list):
        raise SchemaError(f"it is not in COCO's layout, since it is no JSON object with a list of {name!r}")
    for number, entry in enumerate(entries):
        for key in _WHOLE_NUMBERS if isinstance(entry, dict) else ():
            if type(value := entry.get(key)) is float and value.is_integer():  # As pandas writes them.
                entry[key] = int(value)
        for key, kind in keys.items():
            if not isinstance(entry, dict) or not isinstance(entry.get(key), kind):
                raise SchemaError(f"entry {number} of {name!r} lacks a valid {key!r}: {entry!r:.80}")
    return entries
