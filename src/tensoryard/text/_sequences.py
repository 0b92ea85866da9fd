"""`ty.sequences`: a view of documents as rows of one length."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from tensoryard.fields import Schema, Strip, chosen_fields
from tensoryard.table import PACKED_SEQUENCES, Projected, Records, Table, in_chunks, reader_of
from tensoryard.text._documents import Documents
from tensoryard.text._packing import BestFit, Cut
from tensoryard.text._records import DROP_LABELS, NEGATIVE_MASK, Sequences, check_lengths, schema_of
from tensoryard.text._rows import Layout

MAX_LENGTH = 1 << 24
_METHODS, _TOO_LONG = ("cut", "best_fit"), ("cut", "truncate", "drop")
_IGNORED = -100
_USUAL_MASKS = ("assistant_masks", "completion_mask", "loss_mask")  # Of transformers, TRL and Megatron.
_DOCUMENTS_AT_A_TIME = 16  # Where whole ones are read.


def sequences(
    documents: Table,
    length: int,
    field: str = "tokens",
    method: Literal["cut", "best_fit"] | None = None,
    eos: int | None = None,
    mask: str | None = None,
    pad: int = 0,
    too_long: Literal["cut", "truncate", "drop"] | None = None,
) -> Table:
    """A view of documents, packed into sequences of `length` tokens. Every token comes exactly once.

    Its int64 fields are those that Hugging Face's causal models take: `input_ids`, `position_ids`, which
    restart at 0 with each document and each sequence, and `labels`, which are not shifted, and are -100 at
    position 0 and on padding. They are the documents' field `labels` if there is one, or else the tokens.
    A loader's batches also hold `use_cache=False`, without which those models attend across documents.

    Documents with labels or a mask, such as chats, stay whole unless `method` or `too_long` says otherwise.

    Args:
        documents: A table or a view, with a document in each record.
        length: The tokens in a sequence.
        field: A one-dimensional array of integers.
        method: "cut" joins the documents in order, and cuts. "best_fit" packs neighbours by best fit, and
            reads every document's length first. By default "cut", unless documents are to stay whole.
        eos: A token to append to each document. It is left out of the loss if the last token is.
        mask: A field as long as the tokens, whose zeros get the label -100.
        pad: The token that fills up a sequence.
        too_long: For a document longer than a sequence. "cut" spreads it over several, "drop" leaves it out,
            and "truncate" keeps its start, if that has a label. By default an error for documents with labels
            or a mask, and "cut" for others.

    Example:
        rows = ty.sequences(ty.open("corpus"), 4096, eos=50256)
        for batch in ty.Loader(rows, 8, order="random"):
            loss = model(**batch).loss
    """
    if not isinstance(documents, Table):
        raise TypeError(
            f"documents must be a table, not {type(documents).__name__}; open a path with ty.open, and "
            "to mix sources, make sequences of each and mix those"
        )
    if method not in (None, *_METHODS):
        raise ValueError(f"method must be one of {_METHODS}; got {method!r}")
    if too_long not in (None, *_TOO_LONG):
        raise ValueError(f"too_long must be one of {_TOO_LONG}; got {too_long!r}")
    if method == "cut" and too_long == "truncate":
        raise ValueError(
            "too_long='truncate' keeps a document in one sequence, so it needs method='best_fit'"
        )
    length = _integer("length", length, 1, MAX_LENGTH)
    eos, pad = None if eos is None else _integer("eos", eos), _integer("pad", pad)
    names = _field_names(documents.schema, field, mask)
    # Under names of our own, so that the sequences of several tables can be merged.
    stored = {role: _integers(documents.schema, role, name) for role, name in names.items()}
    ours = {role: strip._replace(name=role) for role, strip in stored.items()}
    layout = Layout(length, ours["tokens"], ours.get("labels"), ours.get("mask"), eos, pad)

    def projected(table: Table, *roles: str) -> Records:
        return Projected(
            reader_of(table).records, {ours[role]: stored[role] for role in roles if role in names}
        )

    def stream_of(table: Table) -> Documents:
        return Documents(projected(table, "tokens", "mask"), layout.tokens, eos is not None)

    for role in names.keys() - {"tokens"}:
        _check_total(projected(documents, "tokens", role), layout.tokens, ours[role], names)
    if mask is not None:
        _check_first_masks(documents, mask)

    has_targets, shortens = len(names) > 1, too_long in ("truncate", "drop")
    stream, truncated = stream_of(documents), False
    if shortens:
        long_ids = stream.longer_than(length)
        dropped = long_ids if too_long == "drop" else _without_labels(documents, long_ids, names, length)
        truncated = len(dropped) < len(long_ids)
        if len(dropped):
            documents = documents.select(np.delete(np.arange(len(documents)), dropped))
            stream = stream_of(documents)
    packing: Cut | BestFit
    if method == "cut" or (method is None and not has_targets and not shortens):
        packing = Cut.of(stream, length)
    else:
        packing = BestFit.of(stream, length, truncated)
        if has_targets and too_long is None:
            _check_whole(stream, packing, length)
    labels = projected(documents, "labels") if "labels" in names else None
    records = Sequences(stream, labels, packing, layout, truncated)
    return Table(records, schema_of(length), {**documents.metadata, PACKED_SEQUENCES: True})


def _field_names(schema: Schema, field: str, mask: str | None) -> dict[str, str]:
    """The field that has each role. A single number that is called "labels" is a document's class."""
    names = {"tokens": field} if mask is None else {"tokens": field, "mask": mask}
    if "labels" in schema and "labels" not in names.values() and schema["labels"].decoded_shape != ():
        names["labels"] = "labels"
    for name in _USUAL_MASKS if len(names) == 1 else ():
        if name in schema:
            raise ValueError(
                f"the documents have {name!r}, without which the prompts would be trained on too; pass "
                f"mask={name!r}, or documents.drop([{name!r}]) if that is meant"
            )
    return names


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
        hint = DROP_LABELS if role == "labels" else hint
        raise ValueError(f"the {role} must be a flat array of integers, and field {name!r} is {field}{hint}")
    return strip


def _check_total(records: Records, tokens: Strip, other: Strip, names: dict[str, str]) -> None:
    """Totals cost no reading, and show most wrong lengths at once. The others show when they are read."""
    strips, end = (other, tokens), np.array([len(records)])
    if len({int(records.bytes_before(strip, end)[0]) // strip.dtype.itemsize for strip in strips}) > 1:
        fields = f" (fields {names['tokens']!r} and {names[other.name]!r})"
        for ids in in_chunks(len(records)):
            entries, lengths = (
                records.cell_sizes(s, ids.start, ids.stop) // s.dtype.itemsize for s in strips
            )
            check_lengths(other.name, entries, lengths, np.arange(ids.start, ids.stop), fields)


def _check_first_masks(documents: Table, mask: str) -> None:
    """Labels that are passed as a mask show in the first documents. Others are checked as they are read."""
    if documents.schema[mask].strips(mask)[0].dtype.carrier.kind == "i":
        first = documents.take(range(min(len(documents), _DOCUMENTS_AT_A_TIME)), [mask])[mask]
        if any((flags < 0).any() for flags in first):
            raise ValueError(NEGATIVE_MASK)


def _without_labels(documents: Table, ids: np.ndarray, names: dict[str, str], length: int) -> np.ndarray:
    """Those of `ids` whose first `length` tokens are all left out of the loss, which would then be NaN."""
    targets = {name: _IGNORED if role == "labels" else 0 for role, name in names.items() if role != "tokens"}
    if not targets:
        return ids[:0]
    has_label = np.empty(len(ids), bool)
    for chunk in in_chunks(len(ids), _DOCUMENTS_AT_A_TIME):
        columns = documents.take(ids[chunk], list(targets))
        for row in range(chunk.stop - chunk.start):
            counted = [columns[name][row][1:length].long() != ignored for name, ignored in targets.items()]
            has_label[chunk.start + row] = np.all(counted, axis=0).any()
    return ids[~has_label]


def _check_whole(documents: Documents, packing: BestFit, length: int) -> None:
    ids = packing.long_documents
    lengths = documents.positions(ids + 1) - documents.positions(ids)
    if count := np.count_nonzero(lengths > length):
        raise ValueError(
            f"{count:,} of {len(documents):,} documents are longer than a sequence of {length:,} tokens (the "
            f"longest is document {ids[lengths.argmax()]}, with {lengths.max():,}), and cutting them would "
            "train on replies without their prompts; raise the length, or pass too_long='drop', 'truncate' "
            "or 'cut'"
        )
