"""Turning whole records into cells, with the checks and changes that concern several fields at once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

from tensoryard.errors import DecodeError, SchemaError
from tensoryard.fields._annotation import Annotation, ObjectAnnotation
from tensoryard.fields._array import Array
from tensoryard.fields._boxes import Boxes, Keypoints
from tensoryard.fields._field import Cells, Field, about_value, naming
from tensoryard.fields._image import EncodedImage, Image
from tensoryard.fields._links import images_followed, required, rows_with_boxes
from tensoryard.fields._mask import Mask
from tensoryard.fields._nested import Optional
from tensoryard.fields._schema import Schema
from tensoryard.storage import Buffer


class RecordEncoder:
    """Annotations are checked against their image and shrink with it, and counts must agree.

    The constructor refuses a schema in which that cannot be done. An error's message starts with
    "field 'name'", for the caller to put the record's place before.
    """

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._encoders = [(name, field.encoder()) for name, field in schema.items()]
        self._image_of = _checked_images(schema)
        self._rows_with = _checked_rows(schema)
        self._arrays_like_boxes = _arrays_like_boxes(schema)
        self._images = list(dict.fromkeys(self._image_of.values()))
        if self._arrays_like_boxes:
            self._images = list(dict.fromkeys(self._images + _shrinking(schema)))
        rows = [name for boxes, names in self._rows_with.items() if names for name in (boxes, *names)]
        # For each field of keypoints, how many an object has had so far.
        self._points = {name: 0 for name, field in schema.items() if isinstance(field.leaf, Keypoints)}
        # The fields that cannot be encoded, or copied from another table, one by one.
        self.linked = frozenset([*self._images, *self._image_of, *rows, *self._points])

    def encode(self, record: Mapping[str, Any]) -> list[Buffer]:
        """The cells of all fields, in the schema's order."""
        cells: list[Buffer] = []
        linked = self._linked_cells(record) if self.linked else None
        for name, encode in self._encoders:
            try:
                cells += linked[name] if linked and name in linked else encode(record[name])
            except (SchemaError, DecodeError) as error:
                raise about_value(error, record[name], f"field {name!r}") from None
        return cells

    def encode_columns(self, columns: Sequence[Any]) -> list[Cells]:
        """As `encode`, for a column of each field. All have the same length, which is not 0."""
        by_name, rows = dict(zip(self._schema, columns)), []
        for values in zip(*(by_name[name] for name in self.linked)):
            try:
                rows.append(self._linked_cells(dict(zip(self.linked, values))))
            except (SchemaError, DecodeError) as error:
                raise type(error)(f"row {len(rows)}, {error}") from None
        cells: list[Cells] = []
        for name, field in self._schema.items():
            with naming(f"field {name!r}"):
                if name in self.linked:
                    cells += zip(*(row[name] for row in rows))
                else:
                    cells += field.encode_column(by_name[name])
        return cells

    def _linked_cells(self, record: Mapping[str, Any]) -> dict[str, Sequence[Buffer]]:
        images: dict[str, EncodedImage] = {}
        cells: dict[str, Sequence[Buffer]] = {}
        for name in [*self._images, *(n for n in self._schema if n in self.linked and n not in self._images)]:
            field, value = self._schema[name], record[name]
            try:
                if value is None and isinstance(field, Optional):
                    cells[name] = field.cells_from_inner(None)
                    continue
                if name in self._images:
                    images[name] = cast(Image, field.leaf).encoded(value)
                    own = images[name].cells
                    self._refuse_shrinking_beside_arrays(images[name])
                elif image := images.get(self._image_of.get(name, "")):
                    own = cast(Annotation, field.leaf).cells_on(value, image.given, image.stored)
                else:
                    own = required(field).to_cells(value)
            except (SchemaError, DecodeError) as error:
                raise about_value(error, value, f"field {name!r}") from None
            cells[name] = field.cells_from_inner(own) if isinstance(field, Optional) else own
        self._check_counts(record, cells)
        self._check_points(cells)
        return cells

    def _refuse_shrinking_beside_arrays(self, image: EncodedImage) -> None:
        if self._arrays_like_boxes and image.given != image.stored:
            name = self._arrays_like_boxes[0]
            raise SchemaError(
                f"max_side shrinks the image, and would leave {name!r}, which is {self._schema[name]}, as it "
                "is; make that ty.Boxes(), or give it the shape (None, None) if it holds no boxes"
            )

    def _check_points(self, cells: Mapping[str, Sequence[Buffer]]) -> None:
        for name, before in self._points.items():
            points = cast(Keypoints, self._schema[name].leaf).points_each(cells[name])
            if points and before not in (0, points):
                raise SchemaError(
                    f"field {name!r}: its objects have {points} points, and earlier ones {before}; give all "
                    "as many, with the visibility 0 for those that an object lacks"
                )
            self._points[name] = points or before

    def _check_counts(self, record: Mapping[str, Any], cells: Mapping[str, Sequence[Buffer]]) -> None:
        def count(name: str) -> int | None:
            if isinstance(leaf := self._schema[name].leaf, ObjectAnnotation):
                return leaf.count(cells[name])
            if not isinstance(record[name], str | bytes | Mapping):
                with suppress(TypeError):
                    return len(record[name])
            return None

        for boxes, names in self._rows_with.items():
            for name in names:
                if record[name] is None or record[boxes] is None or count(name) == count(boxes):
                    continue
                rows = "a single value" if count(name) is None else f"{count(name)} rows"
                raise SchemaError(
                    f"field {name!r}: it has {rows}, and {boxes!r} has {count(boxes)} boxes; each box needs "
                    "one row"
                )


def _shrinking(schema: Schema) -> list[str]:
    fields = {name: required(field) for name, field in schema.items()}
    return [name for name, field in fields.items() if isinstance(field, Image) and field.max_side]


def _arrays_like_boxes(schema: Schema) -> list[str]:
    """The plain arrays that have the shape of boxes."""
    arrays = {name: field.leaf for name, field in schema.items() if type(field.leaf) is Array}
    return [name for name, array in arrays.items() if array.decoded_shape == (None, 4)]


def _checked_images(schema: Schema) -> dict[str, str]:
    """The image of each annotation that has one. A table may hold annotations alone, to be joined later."""
    all_images = [name for name, field in schema.items() if isinstance(field.leaf, Image)]
    image_of = {}
    for name, images in images_followed(schema).items() if all_images else ():
        field = cast(Annotation, schema[name].leaf)
        if not images:
            raise SchemaError(f"field {name!r} is {field}, and the image fields are {all_images}")
        if len(images) == 1 and isinstance(required(schema[images[0]]), Image):
            image_of[name] = images[0]
        elif not isinstance(field, Mask) or any(_has_max_side(schema[image]) for image in images):
            # Writing a mask needs its image only for max_side.
            remedy = f"say which with image={images[0]!r}" if len(images) > 1 else "give each a record"
            raise SchemaError(f"field {name!r} belongs to one image, and {images} hold several; {remedy}")
    return image_of


def _has_max_side(field: Field) -> bool:
    return cast(Image, field.leaf).max_side is not None


def _checked_rows(schema: Schema) -> dict[str, list[str]]:
    for name, field in schema.items():
        for label in field.leaf.labels if isinstance(field.leaf, Boxes) else ():
            if label not in schema or label == name:
                raise SchemaError(
                    f"field {name!r} is {field}, and there is no other field {label!r}; the fields are "
                    f"{list(schema)}"
                )
    return rows_with_boxes(schema)
