"""Files of rows are lists of images or tables of text. This tells which, unless the user does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from tensoryard.errors import SchemaError
from tensoryard.fields import FILE_ENDINGS, field_for_file
from tensoryard.packing.sources._coco import CocoSource
from tensoryard.packing.sources._coco_file import is_coco
from tensoryard.packing.sources._list_images import NoImageColumn
from tensoryard.packing.sources._list_layout import ListLayout, open_image_list
from tensoryard.packing.sources._lists import ListSource
from tensoryard.packing.sources._media import Finder, usual_name
from tensoryard.packing.sources._shards import ShardSource
from tensoryard.packing.sources._source import WANTED_PIECES, Choices, Described, Source
from tensoryard.packing.sources._text import TextShard
from tensoryard.packing.sources._text_files import COMPRESSIONS
from tensoryard.storage import File, Location, find

ROW_ENDINGS = (
    *(ending + more for ending in (".csv", ".tsv", ".jsonl", ".ndjson") for more in ("", *COMPRESSIONS)),
    *(".json" + more for more in COMPRESSIONS),
)
_MEDIA_FIELDS = {usual_name(field) for field in map(field_for_file, FILE_ENDINGS) if field}


@dataclass(frozen=True)
class List(Described):
    """A list of images, as a source for `ty.pack`, where its path alone would not be understood.

    `path` is a CSV or JSON Lines file, lines like "a.jpg 4", or a glob of such files. `image` and `label`
    are columns, by name or by position from 0. `root` is the folder of the images; a relative one is looked
    for beside the list, and then in the working folder. What is left out is inferred as usual.

        ty.pack(ty.sources.List("val.txt", image=0, label=1, root="images"), "val.ty")
    """

    path: Location
    image: str | int | None = None
    label: str | int | None = None
    root: Location | None = None

    def __post_init__(self) -> None:
        for name, column in ("image", self.image), ("label", self.label):
            if column is not None and type(column) not in (str, int):
                raise TypeError(f"{name} is a column's name or its position; got {column!r}")

    def open(self, choices: Choices) -> Source:
        files, folder, _ = find(self.location)
        if folder:
            raise ValueError(f"{self.location} is a folder; give the list's file, and the folder as its root")
        return ListSource(files, choices, ListLayout(self.image, self.label, self.root))


def rows_source(files: Sequence[File], choices: Choices) -> Source:
    first = next((file for file in files if file.size), files[0])
    if len(files) == 1 and first.name.lower().endswith(".json") and is_coco(first, choices.encoding):
        return CocoSource(first, choices)
    if not _is_text(first, choices):
        return ListSource(files, choices, ListLayout())
    # With enough files, each worker reads its own.
    open_shard = partial(TextShard, encoding=choices.encoding, is_shared=len(files) < WANTED_PIECES)
    return ShardSource("rows of text", open_shard, files, choices)


def _is_text(file: File, choices: Choices) -> bool:
    """It raises for what may be a list whose files were not found, or cannot be packed."""
    if not _MEDIA_FIELDS.isdisjoint(choices.wanted or ()):
        return False
    text, is_txt = TextShard(file, choices.encoding), file.name.lower().endswith(".txt")
    if (choices.has_map or choices.fields) and not is_txt and text.holds_text() and not text.names_media():
        return True  # Its ids may well be the names of some images nearby.
    try:
        open_image_list(file, Finder(), ListLayout(), choices.encoding)
    except NoImageColumn as error:
        if is_txt:
            raise SchemaError(f"{error}. To pack plain text, pass an iterable of its documents") from None
        if choices.wanted or choices.has_map:
            return True
        text.refuse_other_files()
        if text.holds_text():
            return True
        raise SchemaError(f"{error}. Its first row is {text.first_row()!r:.200}") from None
    except FileNotFoundError:
        if choices.wanted and file.size:  # A column of images, such as their URLs, is not among those.
            return True
        raise
    return False
