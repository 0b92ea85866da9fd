"""Files of bare tokens. In Megatron's an .idx marks the documents, and in nanoGPT's a token ends each."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensoryard.errors import CorruptError, SchemaError
from tensoryard.fields import Array, Ragged, Schema, naming
from tensoryard.packing.sources._shards import Shard, ShardSource
from tensoryard.packing.sources._sink import Sink
from tensoryard.packing.sources._source import BATCH_BYTES, Choices, Described, Source, even_spans
from tensoryard.packing.sources._splits import check_one_set
from tensoryard.packing.sources._token_files import TokenFile, check_dtype, check_tokens
from tensoryard.storage import File, Location, file_in, find, in_natural_order

TOKEN_ENDINGS = (".bin", ".idx")
_INDEX_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, dtype, sequences, document boundaries.
_INDEX_DTYPES = dict(enumerate(["u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2"], 1))


@dataclass(frozen=True)
class Tokens(Described):
    """Files of token ids, as a source for `ty.pack`. It gives the field `tokens`, a document a record.

    `path` is a `.bin` file, a folder or a glob. With Megatron's `.idx` beside it, nothing more is needed,
    and `eos` is appended to the documents that lack it. Without, as from nanoGPT, `dtype` is that of the
    tokens, and each `eos` ends a document and stays in it. It begins one instead where the files have it
    first, as llm.c's do. The header of llm.c or of NumPy tells the dtype.

        ty.pack(ty.sources.Tokens("train.bin", dtype="uint16", eos=50256), "train.ty")
    """

    path: Location
    dtype: Any = None
    eos: int | None = None

    def __post_init__(self) -> None:
        if self.dtype is not None:
            name = str(Array(self.dtype).dtype).removeprefix("torch.")
            if "int" not in name:
                raise ValueError(f"dtype must be an integer type, such as 'uint16'; got {self.dtype!r}")
            object.__setattr__(self, "dtype", name)
        if self.eos is not None and not isinstance(self.eos, int | np.integer):
            raise TypeError(f"eos is the id of a token; got {self.eos!r}")

    def open(self, choices: Choices) -> Source:
        path = self.location
        try:
            files, folder, _ = find(path)
        except FileNotFoundError as error:
            try:
                files, folder, _ = find(path + ".idx")  # Megatron names a dataset by its files' stem.
            except FileNotFoundError:
                raise error from None
        if folder:
            files = sorted((f for f in files if f.name.endswith(TOKEN_ENDINGS)), key=in_natural_order)
            if not files:
                raise ValueError(f"{path} holds no .bin files")
            check_one_set(path, files)
        return token_source(files, choices, self.dtype, self.eos)


def token_source(
    files: Sequence[File], choices: Choices, dtype: Any = None, eos: int | None = None
) -> Source:
    known = {file.name: file for file in files}
    indexes: dict[File, File | None] = {}
    for file in files:
        stem, ending = os.path.splitext(file.name)
        data_name = stem + ".bin" if ending == ".idx" else file.name
        data = known.get(data_name) or file_in(file.storage, data_name)
        index = known.get(stem + ".idx") or file_in(file.storage, stem + ".idx")
        indexes[data] = index if index.size or index.version or index.name in known else None
    all_files = [*indexes, *filter(None, indexes.values())]
    given = None if dtype is None else np.dtype(dtype)
    bare = [file for file, index in indexes.items() if not index]
    eos_leads = _eos_leads(bare, given, eos)

    def open_shard(file: File) -> Shard:
        if index := indexes[file]:
            return _IndexedShard(file, index, given, eos)
        return _DelimitedShard(TokenFile(file, given, eos), eos_leads)

    return ShardSource("tokens", open_shard, list(indexes), choices, all_files)


def _eos_leads(files: Sequence[File], dtype: np.dtype | None, eos: int | None) -> bool:
    """The first good file tells for all, since the others may begin in the middle of a document."""
    for file in files:
        try:
            tokens = TokenFile(file, dtype, eos)
        except (CorruptError, SchemaError, FileNotFoundError):
            continue  # Opening it as a shard reports that.
        with naming(file.name):
            check_tokens(tokens)
        return tokens.eos_leads()
    return False


class _TokenShard(Shard):
    columns = ("tokens",)

    def __init__(self, file: File, stored: np.dtype, eos: int | None) -> None:
        super().__init__(file)
        self._dtype, self._eos = stored, eos

    def fields(self, choices: Choices) -> Schema:
        return {"tokens": Array(self._dtype, (None,))}

    def reads_columns(self, schema: Schema) -> bool:
        return True


class _IndexedShard(_TokenShard):
    count: int

    def __init__(self, file: File, index: File, dtype: np.dtype | None, eos: int | None) -> None:
        self._index = index
        start = index.read(0, min(index.size, _INDEX_HEADER.size)).tobytes()
        if len(start) < _INDEX_HEADER.size or not start.startswith(b"MMIDIDX\0\0"):
            raise CorruptError(
                f"{index.name} is cut, or no index of Megatron's: it starts with {start[:9]!r}"
            )
        _, version, code, self._sequences, boundaries = _INDEX_HEADER.unpack(start)
        if version != 1 or code not in _INDEX_DTYPES:
            raise CorruptError(f"{index.name} has version {version} and dtype {code}; we know 1, and 1 to 8")
        super().__init__(file, np.dtype(_INDEX_DTYPES[code]), eos)
        check_dtype(self._dtype, dtype, eos)
        self.count = boundaries - 1
        self._offsets_at = _INDEX_HEADER.size + 4 * self._sequences
        self._boundaries_at = self._offsets_at + 8 * self._sequences
        size = self._boundaries_at + 8 * boundaries
        if index.size not in (size, size + self._sequences) or not boundaries:  # Modes may follow.
            raise CorruptError(f"{index.name} is cut or damaged: it has {index.size} bytes, and needs {size}")
        if [self._boundaries(n, n)[0] for n in (0, self.count)] != [0, self._sequences]:
            raise CorruptError(f"{index.name} is damaged: its documents do not cover its sequences")
        ends = [self._offsets(0, min(1, self._sequences))[0]]
        ends.append(self._offsets(max(0, self._sequences - 1), self._sequences)[-1])
        if ends != [0, file.size]:
            raise CorruptError(
                f"it has {file.size} bytes, and {index.name} is for bytes {ends[0]} to {ends[1]}; one of "
                "them is cut, or from another dataset"
            )

    def _boundaries(self, first: int, last: int) -> np.ndarray:
        return self._index.read(self._boundaries_at + 8 * first, 8 * (last - first + 1)).view("<i8")

    def _offsets(self, start: int, stop: int) -> np.ndarray:
        """Where these sequences begin in the file, and where the last ends."""
        if start == stop:
            return np.zeros(1, np.int64)
        after = min(stop + 1, self._sequences)  # One more shows a gap between two batches.
        lengths = self._index.read(_INDEX_HEADER.size + 4 * start, 4 * (stop - start)).view("<i4")
        starts = self._index.read(self._offsets_at + 8 * start, 8 * (after - start)).view("<i8")
        offsets = starts[0] + np.append(0, np.cumsum(lengths, dtype=np.int64)) * self._dtype.itemsize
        if starts[0] < 0 or lengths.min() < 0 or (offsets[: len(starts)] != starts).any():
            raise CorruptError(f"{self._index.name} is damaged: sequences from {start} on do not adjoin")
        return offsets

    def spans(self, schema: Schema, piece_bytes: int) -> Iterator[range]:
        return even_spans(self.count, self.file.size, piece_bytes)

    def read(self, span: range, sink: Sink) -> None:
        boundaries = self._boundaries(span.start, span.stop)
        if boundaries[0] < 0 or boundaries[-1] > self._sequences or (np.diff(boundaries) < 0).any():
            raise CorruptError(f"{self._index.name} is damaged: its documents are out of order")
        offsets = self._offsets(int(boundaries[0]), int(boundaries[-1]))[boundaries - boundaries[0]]
        first = 0
        while first < len(span):
            stop = max(first + 1, int(offsets.searchsorted(offsets[first] + BATCH_BYTES, "right")) - 1)
            tokens = self.file.read(int(offsets[first]), int(offsets[stop] - offsets[first]))
            starts = (offsets[first : stop + 1] - offsets[first]) // self._dtype.itemsize
            documents = self._with_eos(tokens.view(self._dtype), starts)
            sink.put_columns(f"{self.name}, document", span[first:stop], {"tokens": documents})
            first = stop

    def _with_eos(self, tokens: np.ndarray, starts: np.ndarray) -> Ragged:
        if self._eos is None:
            return Ragged(tokens, starts)
        lacking = np.diff(starts) == 0
        lacking[~lacking] = tokens[starts[1:][~lacking] - 1] != self._eos
        added = np.append(0, np.cumsum(lacking))
        return Ragged(np.insert(tokens, starts[1:][lacking], self._eos), starts + added)


class _DelimitedShard(_TokenShard):
    """A span has the documents that begin in it."""

    def __init__(self, tokens: TokenFile, eos_leads: bool) -> None:
        super().__init__(tokens.file, tokens.dtype, tokens.eos)
        self._tokens = tokens
        self._shift = 0 if eos_leads else 1  # From an eos to the start of a document.

    def spans(self, schema: Schema, piece_bytes: int) -> Iterator[range]:
        return even_spans(self._tokens.length, self.file.size, piece_bytes)

    def read(self, span: range, sink: Sink) -> None:
        first = max(span.start - self._shift, 0)
        tokens = self._tokens.read(first, span.stop)
        starts = np.flatnonzero(tokens[: len(tokens) - self._shift] == self._eos) + self._shift
        if span.start == 0:
            starts = np.union1d(0, starts)
        if not len(starts):
            return
        end = self._tokens.next_eos(span.stop - self._shift) + self._shift
        if (end := min(end, self._tokens.length)) > span.stop:
            tokens = np.concatenate([tokens, self._tokens.read(span.stop, end)])
        documents = Ragged(tokens[starts[0] :], np.append(starts, len(tokens)) - starts[0])
        place = f"{self.name}, from token {first + starts[0]} on, document"
        sink.put_columns(place, range(len(starts)), {"tokens": documents})
