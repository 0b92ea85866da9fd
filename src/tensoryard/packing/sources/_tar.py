"""WebDataset shards: tars in which neighbouring members with one key make a sample."""

from __future__ import annotations

import bz2
import gzip
import lzma
import re
import tarfile
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from typing import Any, BinaryIO, NamedTuple

from tensoryard.errors import CorruptError, SchemaError
from tensoryard.fields import Array, Bytes, Field, Image, Json, Schema, Text, naming
from tensoryard.packing.sources._arrays import parsed_npy
from tensoryard.packing.sources._images import is_image_name
from tensoryard.packing.sources._infer import SAMPLE_RECORDS, infer_schema
from tensoryard.packing.sources._remarks import LeftOut, doubt, is_litter
from tensoryard.packing.sources._shards import ChecksumError, CutError, Shard, check_fields, reading
from tensoryard.packing.sources._sink import Sink
from tensoryard.packing.sources._source import PIECE_BYTES, Choices
from tensoryard.packing.sources._values import SCHEMA_ARGUMENT, parsed_json, without_nan
from tensoryard.storage import is_hidden

TAR_ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
KEY_FIELD = "__key__"
MOST_SAMPLE_BYTES = 512 << 20
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh9": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_FIELDS: dict[str, Field] = dict.fromkeys(("txt", "text", "transcript", "caption"), Text())
_FIELDS |= dict.fromkeys(("json", "jsn"), Json())
_INTEGER_ENDINGS = ("cls", "cls2", "class", "count", "index", "inx", "id")
_MEMBER_NAME = re.compile(r"(?:\./)*(?!__[^/]*__(?:/|$))((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)
_GROUPING = (
    "a sample's files must follow one another (tar --sort=name) and share their name up to its first dot"
)
_README = re.compile(r"(.*/)?(README|LICENSE)\.(md|txt)")
_READ_BYTES = 1 << 20


class _Sample(NamedTuple):
    key: str
    start: int  # In the tar.
    members: list[tuple[str, bytes | None]]  # Each field's name and content; None for a link.
    size: int  # Above MOST_SAMPLE_BYTES, `members` only names the one that passed the limit.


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


def _decompressor(file: BinaryIO) -> Callable[..., Any] | None:
    start = file.read(10)
    file.seek(0)
    start = b"BZh9" if re.match(rb"BZh[1-9]1AY&SY", start) else start
    return next((opener for magic, opener in _DECOMPRESSORS.items() if start.startswith(magic)), None)


class TarShard(Shard):
    def _members(self, span: range, contents: bool, left_out: LeftOut) -> Iterator[_Sample]:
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
                        is_read = contents and header.isfile() and header.size <= MOST_SAMPLE_BYTES
                        data = _content(archive, header) if is_read else None
                        yield _Sample(match[1], header.offset, [(match[2].lower(), data)], header.size)
                    elif header.size and not is_litter(header.name):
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
    ) -> Generator[_Sample, None, None]:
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
                if sample.size > MOST_SAMPLE_BYTES:  # At once: to pass over it can take long.
                    yield sample._replace(members=[(member.members[0][0], None)])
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
                    if sample.size > MOST_SAMPLE_BYTES:
                        if guesses:
                            break
                        if choices.skips:
                            continue
                        raise SchemaError(f"sample {sample.key!r}: {_too_large(sample)}")
                    if sample.key in keys:
                        raise SchemaError(f"the files of sample {sample.key!r} lie apart; {_GROUPING}")
                    keys.add(sample.key)
                    guesses.append({name: _guess(name, data or b"") for name, data in sample.members})
                    if (size := size + sample.size) > PIECE_BYTES:
                        break
        except CorruptError:
            if not guesses:  # Otherwise packing reports it.
                raise
        fields = infer_schema(guesses) if guesses else {}
        if fields and not choices.wanted:
            _doubt_layout(fields, guesses, keys)
        return {**fields, KEY_FIELD: Text()} if KEY_FIELD in (choices.wanted or ()) else fields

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
        with self.file.open() as file:
            return _decompressor(file) is not None

    def read(self, span: range, sink: Sink, all_fields: bool) -> None:
        with closing(self._samples(span, needed=sink.schema, left_out=sink.left_out)) as samples:
            for sample in samples:
                record = partial(_record, sample, sink.schema, all_fields)
                sink.put(f"{self.name}, sample {sample.key!r}", record)


def _doubt_layout(fields: Schema, samples: list[dict[str, Any]], keys: set[str]) -> None:
    """The signs of a tar that is not in WebDataset's layout."""
    fullest = max(samples, key=len)
    ending, count = Counter(map(_ending, fullest)).most_common(1)[0]
    if count > max(2, min(len(samples), 32)):
        doubt(
            "files whose names agree up to the first dot make one record, so the tar gives records of "
            f"{count} .{ending} fields, such as {list(fullest)[:3]}; if each file is a sample, extract it "
            "and pack the folder, and else name the fields with fields="
        )
    elif all(f".{name}".endswith((*TAR_ENDINGS, ".zip")) for name in fields):
        doubt(
            "the tar holds archives, and each would be one record of bytes; extract it, extract each of "
            "those into a folder of its name, and pack the folder above them"
        )
    elif list(fields.values()) == [Image()] and all("/" in key for key in keys):
        doubt(
            "the tar holds only images, so there is no label; if its folders are classes, extract it and "
            f"pack the folder, or keep the names by adding {KEY_FIELD!r} to fields="
        )


def _too_large(sample: _Sample) -> str:
    return (
        f"with {sample.key}.{sample.members[0][0]} it has {sample.size:,} bytes, and the limit for a sample "
        f"is {MOST_SAMPLE_BYTES >> 20} MiB; if it is no sample, extract the tar and pack what it holds"
    )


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


def _ending(name: str) -> str:
    return name.rpartition(".")[2]


def _is_same_image(name: str, other: str) -> bool:
    are_images = all(is_image_name(f"member.{one}") for one in (name, other))
    return are_images and name.rpartition(".")[0] == other.rpartition(".")[0]


def _integer(name: str, data: bytes) -> int | None:
    """The class 007 is 7, but the id 007 is not the id 7."""
    pattern = rb"0|-?[1-9]\d{0,19}" if _ending(name) == "id" else rb"[-+]?\d{1,20}"
    return int(data) if re.fullmatch(pattern, data.strip()) else None


def _guess(name: str, data: bytes) -> Field | None:
    if is_image_name(f"member.{name}"):
        return Image()
    if _ending(name) in _INTEGER_ENDINGS:
        number = _integer(name, data)
        return Array("int64") if number is not None and abs(number) < 10**18 else Text()
    if _ending(name) == "npy":
        with suppress(SchemaError, CorruptError):
            return Array((array := parsed_npy(data)).dtype, array.shape)
        return None
    return _FIELDS.get(_ending(name), Bytes())


def _record(sample: _Sample, schema: Schema, all_fields: bool) -> dict[str, Any]:
    if sample.size > MOST_SAMPLE_BYTES:
        raise SchemaError(_too_large(sample))
    members = dict(sample.members)
    if len(members) < len(sample.members):
        raise SchemaError(f"it has a file twice, among {[name for name, _ in sample.members]}")
    for name in schema.keys() - members.keys():  # A .png among .jpg files goes into their field.
        others = [other for other in members if other not in schema and _is_same_image(name, other)]
        if len(others) == 1:
            members[name] = members.pop(others[0])
    if KEY_FIELD in schema:
        members[KEY_FIELD] = sample.key.encode(errors="surrogateescape")
    try:
        check_fields(members, schema, all_fields)
    except SchemaError as error:
        raise SchemaError(f"{error}; {_GROUPING}") from None
    record = {}
    for name, field in schema.items():
        with naming(f"field {name!r}"):
            record[name] = _value(name, members[name], field)
    return record


def _value(name: str, data: bytes | None, field: Field) -> Any:
    if data is None:
        raise SchemaError("it is a link or a device; make the tar with --dereference --hard-dereference")
    if _ending(name) == "npy" and not isinstance(field, Bytes):
        return parsed_npy(data)
    if field.takes_files or isinstance(field, Bytes):
        return data
    if isinstance(field, Text):
        try:
            return data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise SchemaError(f"it is not UTF-8 ({error}); make the field ty.Bytes() to keep it") from None
    if (number := _integer(name, data)) is not None:  # JSON has no leading zeros.
        return number
    if isinstance(field, Json):
        return without_nan(parsed_json(data))
    if _ending(name) not in _INTEGER_ENDINGS:
        return parsed_json(data)
    if field != Array("int64"):  # Inference gives no other, so the user may mean fractions or lists.
        with suppress(SchemaError):
            return parsed_json(data)
    cause = f"{data[:40]!r} is not a plain integer" if data.strip() else "it is empty"
    raise SchemaError(f"{cause}; correct it, or make the field ty.Text() with {SCHEMA_ARGUMENT}")
