"""Files of rows are lists of images or tables of text. This tells which, unless the user does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from tensoryard.errors import CorruptError, SchemaError
from tensoryard.packing.sources._list_images import NoImageColumn
from tensoryard.packing.sources._list_layout import Layout
from tensoryard.packing.sources._lists import ListSource
from tensoryard.packing.sources._shards import ShardSource
from tensoryard.packing.sources._source import WANTED_PIECES, Choices, Described, Source
from tensoryard.packing.sources._text import TextShard
from tensoryard.packing.sources._text_files import COMPRESSIONS
from tensoryard.storage import File, Location, find

ROW_ENDINGS = (
    *(ending + more for ending in (".csv", ".tsv", ".jsonl", ".ndjson") for more in ("", *COMPRESSIONS)),
    *(".json" + more for more in COMPRESSIONS),
)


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
        files, folder = find(self.location)
        if folder:
            raise ValueError(f"{self.location} is a folder; give the list's file, and the folder as its root")
        source = ListSource(files, choices, Layout(self.image, self.label, self.root))
        source.format = "a list of images"
        return source


def rows_source(files: Sequence[File], choices: Choices) -> Source:
    wants_images = "image" in (choices.wanted or ())
    try:
        source: Source = ListSource(files, choices, Layout())
        source.format = "a list of images"
        return source
    except NoImageColumn as error:
        if files[0].name.lower().endswith(".txt"):
            raise SchemaError(f"{error}. To pack plain text, pass an iterable of its documents") from None
        if wants_images or not (choices.wanted or choices.has_map or TextShard(files[0]).holds_text()):
            raise SchemaError(*error.args) from None
    except FileNotFoundError:
        if wants_images or not (choices.wanted and files[0].size):
            raise
    except CorruptError:  # Among several files of text, a bad one is a bad input like any other.
        if wants_images or len(files) == 1:
            raise
        if not any(file.size and TextShard(file).holds_text() for file in files[-2:][::-1]):
            raise
    # With enough files, each worker reads its own.
    source = ShardSource(partial(TextShard, is_shared=len(files) < WANTED_PIECES), files, choices)
    source.format = "rows of text"
    return source
