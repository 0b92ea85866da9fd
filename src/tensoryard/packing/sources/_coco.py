"""Images with their objects, from a JSON file in COCO's layout."""

from __future__ import annotations

import io
import os
import posixpath
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tensoryard.errors import SchemaError
from tensoryard.fields import (
    Array,
    Boxes,
    Image,
    InstanceMasks,
    Keypoints,
    Schema,
    Text,
    as_numpy,
    naming,
    renamed,
)
from tensoryard.image import open_image, orientation_of
from tensoryard.packing.sources._coco_file import CocoFile, read_coco
from tensoryard.packing.sources._coco_masks import mask_of
from tensoryard.packing.sources._left_out import Unused
from tensoryard.packing.sources._media import Finder, is_media_name, media_at_each
from tensoryard.packing.sources._sink import Sink
from tensoryard.packing.sources._source import About, Choices, Described, Source, ranges_by_size
from tensoryard.packing.sources._values import check_fields
from tensoryard.storage import File, Location, find, is_url, joined, open_storage, walk


@dataclass(frozen=True)
class Coco(Described):
    """A record for each image of a JSON file in COCO's layout, with its objects.

    The fields are image, boxes (left, top, right, bottom), labels, iscrowd and image_id, with masks and
    keypoints if the file has them. Labels are the categories' own ids, so 0 stays free for the background.
    EXIF orientations are ignored, as they were when COCO was labelled.

    Args:
        path: The JSON file.
        images: The folder that its file names start from. By default, the one near it that has the images.
        crowds: Keep the regions that are marked as crowds, which training usually leaves out.

    Example:
        ty.pack(ty.sources.Coco("annotations/instances_train2017.json", "train2017"), "coco-train")
    """

    path: Location
    images: Location | None = None
    crowds: bool = False

    def open(self, choices: Choices) -> Source:
        files = find(self.location).files
        if len(files) != 1:
            raise ValueError(f"Coco takes one JSON file, and {self.location} stands for {len(files)} files")
        folder = None if self.images is None else os.path.expanduser(os.fsdecode(self.images))
        return CocoSource(files[0], choices, folder, self.crowds)


class CocoSource(Source):
    def __init__(self, file: File, choices: Choices, folder: str | None = None, crowds: bool = False) -> None:
        if choices.classes is not None:
            raise ValueError(
                "COCO's labels are its category ids, so it takes no classes; change them with map"
            )
        with naming(file.name):
            self._coco = coco = read_coco(file, choices.encoding, crowds)
        self._finder, self._wanted = Finder(), choices.wanted
        self._folder = folder or _folder_near(file, coco, self._finder)
        storage = open_storage(self._folder)
        found = {each.name: each for each in walk(storage) if is_media_name(each.name)}
        names = [image["file_name"].replace("\\", "/").removeprefix("./") for image in coco.images]
        self._sizes = [found[name].size if name in found else 0 for name in names]
        others = len(found.keys() - set(names))
        self.about = About(
            "COCO",
            inputs=len(coco.images),
            files=[file, *(found[name] for name in names if name in found)],
            metadata=coco.metadata(),
            details={"images": self._folder, "crowds left out": coco.crowds_left_out},
            unused=[Unused("image(s)", f"{file.name} does not list them", others)] if others else (),
            is_typed=True,
            is_fork_safe=storage.is_fork_safe,
        )

    def infer_schema(self) -> Schema:
        coco, numbers = self._coco, Array("int64", (None,))
        schema: Schema = {"image": Image(exif=False), "boxes": Boxes(labels=("labels", "iscrowd"))}
        schema["labels"] = numbers
        if coco.has_masks:
            schema["masks"] = InstanceMasks()
        if coco.points:
            schema["keypoints"] = self._keypoints()
        schema["iscrowd"] = numbers
        schema["image_id"] = Array("int64") if coco.has_integer_ids else Text()
        if "original_size" in (self._wanted or ()):
            schema["original_size"] = Array("int64", (2,))
        # The boxes must not name labels that the user leaves out.
        return schema | renamed(schema, {name: name for name in self._wanted or () if name in schema})

    def _keypoints(self) -> Keypoints:
        pairs = self._coco.flip_pairs()
        is_clear = len(pairs) <= 1 and None not in pairs
        if not is_clear and self._wanted is None:
            raise SchemaError(
                "the categories' names for their keypoints do not tell which change places in a mirror; give "
                "'keypoints' the type ty.Keypoints(flip_pairs=[...]) in schema=, or leave it out with fields="
            )
        return Keypoints(next(iter(pairs), None) if is_clear else None)

    def pieces(self, schema: Schema) -> Iterable[range]:
        check_fields(self.infer_schema(), schema)
        return ranges_by_size(self._sizes)

    def read(self, piece: range, sink: Sink) -> None:
        images = [self._coco.images[number] for number in piece]
        places, paths = [], []
        for image in images:
            place = f"image {image['id']} ({image['file_name']})"
            try:
                paths.append(self._finder.locate([self._folder], image["file_name"]))
                places.append((place, image))
            except (FileNotFoundError, SchemaError) as error:
                sink.reject(place, error)
        for (place, image), path, get_file in zip(places, paths, media_at_each(paths)):
            sink.put(place, partial(self._record, image, get_file, sink.schema), path)

    def _record(
        self, image: Mapping[str, Any], get_file: Callable[[], Any], schema: Schema
    ) -> dict[str, Any]:
        coco, objects = self._coco, self._coco.objects[image["id"]]
        size: tuple[Any, Any] = image.get("height"), image.get("width")
        record: dict[str, Any] = {"image_id": image["id"] if coco.has_integer_ids else str(image["id"])}
        if "image" in schema:
            record["image"] = get_file()
            size = _checked_size(record["image"], size, schema["image"].leaf)
        record["original_size"] = size
        if "masks" in schema and not all(type(side) is int and side > 0 for side in size):
            raise SchemaError(f"its masks need a height and a width; got {size}")
        readers: dict[str, Callable[[Any], Any]] = {
            "boxes": _corners,
            "labels": coco.label_of,
            "iscrowd": lambda each: each.get("iscrowd") or 0,
            "masks": lambda each: mask_of(each.get("segmentation"), *size),
            "keypoints": coco.keypoints_of,
        }
        shapes = {"boxes": (4,), "masks": size, "keypoints": (coco.points, 3)}
        for name in filter(schema.__contains__, readers):
            rows: list[Any] = []
            for each in objects:
                with naming(f"annotation {each.get('id', len(rows))}"):
                    rows.append(readers[name](each))
            record[name] = np.stack(rows) if rows else np.zeros((0, *shapes.get(name, ())), np.int64)
        if isinstance(boxes := schema["boxes"].leaf if "boxes" in schema else None, Boxes):
            record["boxes"] = boxes.from_corners(record["boxes"], size[::-1])
        return {name: record.get(name) for name in schema}


def _corners(annotation: Mapping[str, Any]) -> np.ndarray:
    box = annotation.get("bbox")
    if not isinstance(box, list) or len(box) != 4 or (numbers := as_numpy(box)).ndim != 1 or min(box[2:]) < 0:
        raise SchemaError(f"its bbox must be [left, top, width, height]; got {box!r:.60}")
    return np.concatenate([numbers[:2], numbers[:2] + numbers[2:]])


def _checked_size(file: str | bytes, listed: tuple[Any, Any], field: Any) -> tuple[int, int]:
    """The objects were drawn on an image of the listed size."""
    with open(file, "rb") if isinstance(file, str) else io.BytesIO(file) as stream:
        image = open_image(stream)
        is_turned = orientation_of(image) >= 5 if isinstance(field, Image) and field.exif else False
    size = (image.width, image.height) if is_turned else (image.height, image.width)
    if listed not in (size, (None, None)):
        remedy = (
            "it was labelled the other way up, so declare the field with the other value of ty.Image(exif=)"
            if listed == size[::-1]
            else "use the images that were labelled"
        )
        raise SchemaError(f"its (height, width) is {size}, and the JSON says {listed}; {remedy}")
    return size


def _folder_near(file: File, coco: CocoFile, finder: Finder) -> str:
    """Of the usual places, the one that has the first image."""
    here = posixpath.dirname(file.where if is_url(file.where) else os.path.abspath(file.where))
    split = posixpath.splitext(posixpath.basename(file.name))[0].rpartition("_")[2]
    usual = [split, "images", f"images/{split}", "data"]
    above = posixpath.dirname(here)
    places = dict.fromkeys([here, above, *(joined(top, name) for top in (here, above) for name in usual)])
    first = coco.images[0]["file_name"]
    found = {tuple(paths): place for place in places if (paths := finder.matches(place, first))}
    if len(found) != 1:
        where = f"is in {' and in '.join(found.values())}" if found else "is in no usual folder near it"
        raise FileNotFoundError(
            f"the image {first!r} of {file.name} {where}; name the folder, as in "
            "ty.sources.Coco(path, images=...) (--images)"
        )
    return found.popitem()[1]
