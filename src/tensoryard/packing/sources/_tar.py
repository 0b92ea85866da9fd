"""WebDataset shards: tars in which neighbouring members with one key make a sample."""

from __future__ import annotations

import bz2
import gzip
import lzma
import re
import tarfile
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from typing import Any, BinaryIO

from tensoryard.errors import CorruptError, SchemaError
from tensoryard.fields import Field, Schema, Text
from tensoryard.packing.sources._infer import SAMPLE_RECORDS
from tensoryard.packing.sources._left_out import LeftOut, is_not_data
from tensoryard.packing.sources._shards import ChecksumError, CutError, Shard, ShardSource, reading
from tensoryard.packing.sources._sink import Sink
from tensoryard.packing.sources._source import PIECE_BYTES, Choices, Source
from tensoryard.packing.sources._splits import SplitsInKeys
from tensoryard.packing.sources._tar_samples import (
    GROUPING,
    KEY_FIELD,
    Sample,
    check_layout,
    member_field,
    merged_members,
    sample_limit,
    sample_record,
    too_large_text,
)
from tensoryard.storage import File, is_hidden
from tensoryard.table import Located

_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh9": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_MEMBER_NAME = re.compile(r"(?:\./)*(?!__[^/]*__(?:/|$))((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)
_README = re.compile(r"(.*/)?(README|LICENSE)\.(md|txt)")
_READ_BYTES = 1 << 20
_MOST_ATTRIBUTE_BYTES = 16 << 20


class _Header(tarfile.TarInfo):
    """tarfile takes a cut or damaged header for the end of the archive, and says nothing."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        try:
            header = super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            archive.met_end_mark = True
            raise
        except tarfile.InvalidHeaderError:  # type: ignore[attr-defined]
            raise CutError(f"this is not a tar, or it is damaged at byte {archive.offset}") from None
        except tarfile.HeaderError:
            if not getattr(archive, "met_end_mark", False):
                raise CutError(f"the tar is cut, or is no tar: it ends near byte {archive.offset}") from None
            raise
        archive.met_end_mark = False
        return header

    def _proc_member(self, archive: Any) -> Any:
        """tarfile reads a long name or other attributes whole, whatever size they claim."""
        if self.type in b"LKxXg" and self.size > _MOST_ATTRIBUTE_BYTES:
            raise CutError(f"a header at byte {self.offset} has {self.size:,} bytes; the limit is 16 MiB")
        return super()._proc_member(archive)  # type: ignore[misc]


def _decompressor(file: BinaryIO) -> Callable[..., Any] | None:
    start = file.read(10)
    file.seek(0)
    start = b"BZh9" if re.match(rb"BZh[1-9]1AY&SY", start) else start
    return next((opener for magic, opener in _DECOMPRESSORS.items() if start.startswith(magic)), None)


def tar_source(files: Sequence[File], choices: Choices) -> Source:
    return ShardSource(
        "WebDataset shards",
        partial(TarShard, encoding=choices.encoding, in_place=choices.in_place),
        files,
        choices,
    )


class TarShard(Shard):
    def __init__(self, file: File, encoding: str | None, in_place: bool) -> None:
        super().__init__(file)
        self._encoding, self._in_place = encoding, in_place
        if in_place and self._is_compressed():
            raise ValueError(
                f"{file.name} is compressed, so its files cannot stay in place; decompress it, or copy"
            )

    def _members(self, span: range, contents: bool, left_out: LeftOut) -> Iterator[Sample]:
        """Each member as a sample of its own."""
        with self.file.open() as file, reading("tar"):
            decompressor = _decompressor(file)
            stream = decompressor(file) if decompressor else file
            stream.seek(span.start)
            try:
                # Zeros are passed over, since tars may be joined with cat.
                archive: Any = tarfile.TarFile(fileobj=stream, tarinfo=_Header, ignore_zeros=True)
                while (header := archive.next()) and (decompressor or header.offset < span.stop):
                    archive.members.clear()
                    match = _MEMBER_NAME.fullmatch(header.name)
                    if header.isdir() or is_hidden(header.name) or _README.fullmatch(header.name):
                        continue
                    if match:
                        is_read = contents and header.isfile() and header.size <= sample_limit(self.file.size)
                        data = _content(archive, header) if is_read else None
                        if data and self._in_place and header.sparse is None:
                            data = Located.at(data, self.file.where, header.offset_data, self.file.size)
                        yield Sample(match[1], header.offset, [(match[2].lower(), data)], header.size)
                    elif header.size and not is_not_data(header.name):
                        advice = f"such as {header.name}; a sample's files are named key.ending"
                        left_out.add("tar member(s) of no sample", advice)
            except (EOFError, tarfile.ReadError) as error:
                raise CutError(f"the tar is cut ({error})") from None
            except CutError:
                while decompressor and stream.read(_READ_BYTES):  # Damage may have begun earlier.
                    pass
                raise

    def _samples(
        self,
        span: range,
        contents: bool = True,
        needed: Collection[str] = (),
        left_out: LeftOut | None = None,
    ) -> Generator[Sample, None, None]:
        """The last sample before a cut counts if it has the `needed` members."""
        sample = too_large = None
        try:
            for member in self._members(span, contents, left_out or LeftOut()):
                if member.key == too_large:
                    continue
                if sample and sample.key == member.key:
                    sample.members.extend(member.members)
                    sample = sample._replace(size=sample.size + member.size)
                else:
                    if sample:
                        yield sample
                    sample = member
                if sample.size > sample_limit(self.file.size):  # At once: to pass over it can take long.
                    yield sample._replace(members=[(member.members[0][0], None)], is_too_large=True)
                    sample, too_large = None, member.key
        except CutError as error:
            if sample and needed and {KEY_FIELD, *dict(sample.members)}.issuperset(needed):
                yield sample
            raise CutError(f"{error}, at or after sample {sample.key!r}" if sample else error) from None
        except CorruptError as error:
            raise ChecksumError(error) from None
        if sample:
            yield sample

    def fields(self, choices: Choices) -> Schema:
        keys: set[str] = set()
        guesses: list[dict[str, Any]] = []
        size = 0
        try:
            with closing(self._samples(range(self.file.size))) as samples:
                for sample in islice(samples, SAMPLE_RECORDS):
                    if sample.is_too_large:
                        if guesses:
                            break
                        if choices.skips:
                            continue
                        raise SchemaError(f"sample {sample.key!r}: {too_large_text(sample)}")
                    if sample.key in keys:
                        raise SchemaError(f"the files of sample {sample.key!r} lie apart; {GROUPING}")
                    keys.add(sample.key)
                    guesses.append({name: member_field(name, data or b"") for name, data in sample.members})
                    if (size := size + sample.size) > PIECE_BYTES:
                        break
        except CorruptError:
            if not guesses:  # Otherwise packing reports it.
                raise
        fields = merged_members(guesses) if guesses else {}
        if fields and not choices.wanted:
            check_layout(fields, guesses, keys)
        return {**fields, KEY_FIELD: Text()} if KEY_FIELD in (choices.wanted or ()) else fields

    def merged(self, fields: Sequence[Mapping[str, Field | None]]) -> Schema:
        return merged_members(fields)

    def spans(self, schema: Schema, piece_bytes: int) -> Iterator[range]:
        """A plain tar is cut between samples, while workers already pack the first pieces."""
        start = 0
        if self.file.size > 4 * piece_bytes and not self.file.storage.is_remote and not self._is_compressed():
            with suppress(CorruptError):  # Reading the last piece reports it.
                for sample in self._samples(range(self.file.size), contents=False):
                    if sample.start - start >= piece_bytes:
                        yield range(start, sample.start)
                        start = sample.start
        yield range(start, self.file.size)

    def _is_compressed(self) -> bool:
        with self.file.open(small_reads=True) as file:
            return _decompressor(file) is not None

    def read(self, span: range, sink: Sink) -> None:
        splits = SplitsInKeys()
        if span.start:  # A split may end just where a piece does.
            with closing(self._samples(range(span.start), contents=False)) as samples:
                for sample in islice(samples, 1):
                    splits.clash(sample.key)
        with closing(self._samples(span, needed=sink.schema, left_out=sink.left_out)) as samples:
            for sample in samples:
                if KEY_FIELD not in sink.schema and (other := splits.clash(sample.key)):
                    raise ValueError(
                        f"{self.name} holds more than one split, as in {other!r} and {sample.key!r}; extract "
                        f"it and pack each, or add {KEY_FIELD!r} to fields= and choose by it with map="
                    )
                record = partial(sample_record, sample, sink.reading, self._encoding)
                sink.put(f"{self.name}, sample {sample.key!r}", record)


def _content(archive: tarfile.TarFile, header: tarfile.TarInfo) -> bytes:
    """Read in steps, so that a header cannot make us allocate what the file does not hold."""
    if header.sparse is not None:
        return archive.extractfile(header).read()  # type: ignore[union-attr]
    chunks, left = [], header.size
    archive.fileobj.seek(header.offset_data)
    while left > 0 and (chunk := archive.fileobj.read(min(left, PIECE_BYTES))):
        chunks.append(chunk)
        left -= len(chunk)
    if left:
        raise CutError(f"the tar is cut: {header.name!r} lacks {left} bytes")
    return b"".join(chunks)
