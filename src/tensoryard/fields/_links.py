"""Which fields of a schema belong together: an image with its annotations, and boxes with their labels."""

from __future__ import annotations

from collections.abc import Mapping

from tensoryard.fields._annotation import Annotation, ObjectAnnotation
from tensoryard.fields._boxes import Boxes
from tensoryard.fields._field import Field
from tensoryard.fields._image import Image
from tensoryard.fields._nested import Optional


def required(field: Field) -> Field:
    """The field without its `Optional`, if it has one."""
    return field.field if isinstance(field, Optional) else field


def images_followed(schema: Mapping[str, Field]) -> dict[str, list[str]]:
    """For each annotation, the image fields that it may belong to.

    That is the one that it names, if the schema has it, and otherwise all: it follows if there is just one.
    """
    images = [name for name, field in schema.items() if isinstance(field.leaf, Image)]
    followed = {}
    for name, field in schema.items():
        if isinstance(leaf := field.leaf, Annotation):
            followed[name] = images if leaf.image is None else [each for each in images if each == leaf.image]
    return followed


def rows_with_boxes(schema: Mapping[str, Field]) -> dict[str, list[str]]:
    """For each field of boxes, the fields that have a row for each box.

    Those are its `labels` and, if no other boxes lie on its image, that image's keypoints and instance masks.
    """
    objects = {
        name: images
        for name, images in images_followed(schema).items()
        if isinstance(schema[name].leaf, ObjectAnnotation)
    }
    rows = {}
    for name, images in objects.items():
        if isinstance(boxes := schema[name].leaf, Boxes):
            others = [other for other in objects if other != name and objects[other] == images]
            if any(isinstance(schema[other].leaf, Boxes) for other in others):
                others = []
            rows[name] = [each for each in dict.fromkeys([*boxes.labels, *others]) if each in schema]
    return rows


def renamed(schema: Mapping[str, Field], names: Mapping[str, str]) -> dict[str, Field]:
    """The fields in `names` under their new names, by which annotations then refer to them."""
    result = {}
    for old, new in names.items():
        field, leaf = schema[old], schema[old].leaf
        result[new] = field.with_leaf(leaf.renamed(names)) if isinstance(leaf, Annotation) else field
    return result
