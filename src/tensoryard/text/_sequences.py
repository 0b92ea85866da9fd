"""`ty.sequences`: a view of documents as rows of one length."""

from __future__ import annotations

import json
from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from tensoryard._native import text
from tensoryard.errors import MismatchError
from tensoryard.fields import Array, Schema, Strip, chosen_fields, strips_of
from tensoryard.format import Blocks, Spans
from tensoryard.table import (
    Chained,
    Locations,
    Projected,
    Records,
    Stored,
    Summary,
    Table,
    ids_of,
    in_chunks,
    reader_of,
)
from tensoryard.text._documents import Documents
from tensoryard.text._packing import PACKING_VERSION, BestFit, Cut
from tensoryard.text._rows import Layout, Rows, RowSpans

MAX_LENGTH = 1 << 24
_METHODS: dict[str, Any] = {"cut": Cut, "best_fit": BestFit}
_TOKENS_AT_A_TIME = 1 << 24  # When reading ahead.


def sequences(
    documents: Table,
    length: int,
    field: str = "tokens",
    method: Literal["cut", "best_fit"] = "cut",
    eos: int | None = None,
    mask: str | None = None,
    pad: int = 0,
) -> Table:
    """A view of documents, packed into sequences of `length` tokens. Every token comes exactly once.

    Its int64 fields are those that Hugging Face's causal models take: `input_ids`, `position_ids`, which
    restart at 0 with each document and each sequence, and `labels`, which are not shifted, and are -100 at
    position 0 and on padding.

    Args:
        documents: A table or a view, with a document in each record.
        length: The tokens in a sequence.
        field: A one-dimensional array of integers.
        method: "cut" joins the documents in order, and cuts. "best_fit" cuts only those longer than a
            sequence, and packs neighbours by best fit; it reads every document's length first.
        eos: A token to append to each document.
        mask: A field as long as the tokens, whose zeros get the label -100. The eos follows the last token.
        pad: The token that fills up a sequence.

    Example:
        rows = ty.sequences(ty.open("corpus"), 4096, eos=50256)
        for batch in ty.Loader(rows, 8, order="random"):
            loss = model(**batch, use_cache=False).loss
    """
    if not isinstance(documents, Table):
        raise TypeError(
            f"documents must be a table, not {type(documents).__name__}; open a path with ty.open, and "
            "to mix sources, make sequences of each and mix those"
        )
    if method not in _METHODS:
        raise ValueError(f"method must be one of {tuple(_METHODS)}; got {method!r}")
    length = _integer("length", length, 1, MAX_LENGTH)
    eos, pad = None if eos is None else _integer("eos", eos), _integer("pad", pad)
    reader = reader_of(documents)
    # Under names of our own, so that the sequences of several tables can be merged.
    names = {"tokens": field} if mask is None else {"tokens": field, "mask": mask}
    stored = {role: _integers(reader.schema, role, name) for role, name in names.items()}
    ours = {role: strip._replace(name=role) for role, strip in stored.items()}
    records = Projected(reader.records, {ours[role]: stored[role] for role in names})
    layout = Layout(length, ours["tokens"], ours.get("mask"), eos, pad)

    stream = Documents(records, layout.tokens, eos is not None)
    _check_mask_total(records, layout, mask, field)
    packed = Sequences(stream, _METHODS[method].of(stream, length), layout)
    return Table(packed, _schema(length), documents.metadata)


class _Pieces(NamedTuple):
    borders: np.ndarray
    counts: np.ndarray
    stored: np.ndarray
    tokens: Locations
    mask: Locations | None


class Sequences(Records):
    def __init__(self, documents: Documents, packing: Cut | BestFit, layout: Layout) -> None:
        self._documents, self._packing, self._layout = documents, packing, layout
        self.strips = strips_of(_schema(layout.length))

    def __len__(self) -> int:
        return int(self._packing.rows_before[-1])

    @property
    def least_run(self) -> int:
        return self._packing.least_run

    def find(self, strips: Sequence[Strip], ids: np.ndarray, blocks: Blocks | None = None) -> list[Spans]:
        pieces = self._pieces(ids, blocks, ahead=False)
        mask = None if pieces.mask is None else pieces.mask.read(blocks)
        rows = Rows(
            self._layout, pieces.borders, pieces.counts, pieces.stored, pieces.tokens.read(blocks), mask
        )
        return [RowSpans(rows, strip.name, slice(0, len(ids))) for strip in strips]

    def hold(self, strips: Sequence[Strip], ranges: np.ndarray, blocks: Blocks) -> None:
        ids = ids_of(ranges)
        for some in in_chunks(len(ids), _TOKENS_AT_A_TIME // self._layout.length):
            pieces = self._pieces(ids[some], blocks, ahead=True)
            pieces.tokens.hold(blocks)
            if pieces.mask is not None:
                pieces.mask.hold(blocks)

    def _pieces(self, ids: np.ndarray, blocks: Blocks | None, ahead: bool) -> _Pieces:
        """Only what the rows take of each document is read, since one may be a whole book."""
        layout, records = self._layout, self._documents.records
        contents = self._packing.contents(self._documents, ids, layout.length)
        tokens = records.locations(layout.tokens, contents.documents, blocks, ahead)
        lengths = tokens.sizes // layout.tokens.dtype.itemsize
        borders = np.concatenate([[0], np.cumsum(contents.counts)])
        firsts, counts = np.empty((2, len(lengths)), np.int64)
        text.trim(borders, contents.skips, lengths + self._documents.extra, layout.length, firsts, counts)
        firsts = np.minimum(firsts, lengths)
        stored = np.minimum(counts, lengths - firsts)

        def narrowed(cells: Locations, strip: Strip) -> Locations:
            return cells.narrowed(firsts * strip.dtype.itemsize, stored * strip.dtype.itemsize)

        mask = None
        if layout.mask is not None:
            mask = records.locations(layout.mask, contents.documents, blocks, ahead)
            _check_mask(mask.sizes // layout.mask.dtype.itemsize, lengths, contents.documents)
            mask = narrowed(mask, layout.mask)
        return _Pieces(borders, counts, stored, narrowed(tokens, layout.tokens), mask)

    def locations(self, strip: Strip, ids: np.ndarray, blocks: Blocks | None, ahead: bool) -> Locations:
        raise ValueError(_COMPUTED)

    def bytes_before(self, strip: Strip, ids: np.ndarray) -> np.ndarray:
        raise ValueError(_COMPUTED)

    def summary(self) -> Summary:
        layout, documents = self._layout, self._documents
        recipe = [PACKING_VERSION, type(self._packing).__name__, layout.length, layout.eos]
        digest = xxh3_64_intdigest(json.dumps(recipe).encode(), seed=documents.records.summary().digest)
        # What is read for the rows, and not what they expand to: each strip, and an offset for each cell.
        end = np.array([len(documents)])
        read = sum(
            int(documents.records.bytes_before(s, end)[0]) + 8 * len(documents)
            for s in documents.records.strips
        )
        return Summary(len(self), read, digest)

    def sources(self) -> list[Stored]:
        return self._documents.records.sources()

    @property
    def kind(self) -> Hashable:
        return type(self._packing).__name__, self._layout

    @classmethod
    def merged(cls, pieces: Sequence[Sequences]) -> Records:
        first = pieces[0]
        records = Chained([piece._documents.records for piece in pieces])
        packing = first._packing.merged([piece._packing for piece in pieces])  # type: ignore[misc]
        return Sequences(
            Documents(records, first._layout.tokens, first._documents.extra), packing, first._layout
        )


_COMPUTED = "these records are sequences already; make sequences of the documents, or store these by ty.pack"


def _schema(length: int) -> Schema:
    return dict.fromkeys(["input_ids", "labels", "position_ids"], Array("int64", (length,)))


def _integer(name: str, value: Any, least: int = -(1 << 63), most: int = (1 << 63) - 1) -> int:
    if not hasattr(value, "__index__") or isinstance(value, bool) or not least <= value <= most:
        limits = f" from {least} to {most:,}" if least >= 0 else " of 64 bits"
        raise ValueError(f"{name} must be an integer{limits}; got {value!r}")
    return value.__index__()


def _integers(schema: Schema, role: str, name: str) -> Strip:
    field = chosen_fields(schema, [name])[name]
    strip = field.strips(name)[0]
    kinds = "biu" if role == "mask" else "iu"
    if (
        len(field.decoded_shape or ()) != 1
        or not strip.dtype.in_numpy
        or strip.dtype.carrier.kind not in kinds
    ):
        hint = "; tokenise text while packing it, with ty.pack(map=)" if field.decoded_shape is None else ""
        raise ValueError(f"the {role} must be a flat array of integers, and field {name!r} is {field}{hint}")
    return strip


def _check_mask(mask_lengths: np.ndarray, lengths: np.ndarray, ids: np.ndarray, names: str = "") -> None:
    if len(wrong := np.flatnonzero(mask_lengths != lengths)):
        row = wrong[0]
        raise MismatchError(
            f"document {ids[row]} has {lengths[row]} tokens, and its mask {mask_lengths[row]} entries{names}"
            "; a mask needs one for each token, and none for the eos that is added"
        )


def _check_mask_total(records: Records, layout: Layout, mask: str | None, field: str) -> None:
    """Totals cost no reading, and show most wrong masks at once. The others show when they are read."""
    if layout.mask is None:
        return
    strips, end = (layout.mask, layout.tokens), np.array([len(records)])
    if len({int(records.bytes_before(strip, end)[0]) // strip.dtype.itemsize for strip in strips}) > 1:
        for ids in in_chunks(len(records)):
            ours, tokens = (records.cell_sizes(s, ids.start, ids.stop) // s.dtype.itemsize for s in strips)
            _check_mask(ours, tokens, np.arange(ids.start, ids.stop), f" (fields {field!r} and {mask!r})")
