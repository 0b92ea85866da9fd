"""What the files of a WebDataset sample mean: their fields and values."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from tensoryard.errors import CorruptError, SchemaError
from tensoryard.fields import (
    Array,
    Bytes,
    Field,
    Json,
    Optional,
    Schema,
    Text,
    field_for_file,
    naming,
    required,
)
from tensoryard.packing.sources._arrays import parsed_npy
from tensoryard.packing.sources._infer import UNKNOWN, infer_schema
from tensoryard.packing.sources._sink import Reading
from tensoryard.packing.sources._text_files import decoded
from tensoryard.packing.sources._values import (
    SCHEMA_ARGUMENT,
    check_fields,
    parsed_json,
    takes_files,
    without_nan,
)

TAR_ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
KEY_FIELD = "__key__"
MOST_SAMPLE_BYTES = 512 << 20
_MOST_EXPANSION = 100  # A sample may be larger still, up to so many times its tar's size.
_FIELDS: dict[str, Field] = dict.fromkeys(("txt", "text", "transcript", "caption"), Text())
_FIELDS |= dict.fromkeys(("json", "jsn"), Json())
_INTEGER_ENDINGS = ("cls", "cls2", "class", "count", "index", "inx", "id")
GROUPING = (
    "a sample's files must follow one another (tar --sort=name) and share their name up to its first dot"
)


class Sample(NamedTuple):
    key: str
    start: int  # In the tar.
    members: list[tuple[str, bytes | None]]  # Each field's name and content; None for a link.
    size: int
    is_too_large: bool = False  # Then `members` only names the one that passed the limit.


def check_layout(fields: Schema, samples: Sequence[Mapping[str, Field]], keys: Collection[str]) -> None:
    """Refuse a tar whose first samples show that it is not in WebDataset's layout."""
    fullest = max(samples, key=len)
    numbered = Counter(_ending(name) for name in fullest if re.search(r"[0-9].*\.", name))
    ending, count = max(numbered.items(), key=lambda item: item[1], default=("", 0))
    folders = sorted({key.rpartition("/")[0] for key in keys})
    if count > max(2, min(len(samples), 32)):
        raise SchemaError(
            "files whose names agree up to the first dot make one record, so the tar gives records of "
            f"{count} .{ending} fields, such as {list(fullest)[:3]}; if each file is a sample, extract it "
            "and pack the folder, and else name the fields with fields="
        )
    if all(f".{name}".endswith((*TAR_ENDINGS, ".zip")) for name in fields):
        raise SchemaError(
            "the tar holds archives; extract it, extract each of those into a folder of its name, and pack "
            "the folder above them. To store each archive as bytes, name its field with fields="
        )
    if len(fields) == 1 and all(map(takes_files, fields.values())) and len(folders) > 1:
        raise SchemaError(
            f"the tar holds only images, in folders such as {folders[:3]}, and would give no label; extract "
            f"it and pack the class folders, or pass fields={[*fields, KEY_FIELD]} to keep the names"
        )


def sample_limit(tar_bytes: int) -> int:
    """A small compressed file must not fill the memory, but a long video is a sample like any other."""
    return max(MOST_SAMPLE_BYTES, _MOST_EXPANSION * tar_bytes)


def too_large_text(sample: Sample) -> str:
    return (
        f"with {sample.key}.{sample.members[0][0]} it has {sample.size:,} bytes, and the limit for a sample "
        f"is {MOST_SAMPLE_BYTES >> 20} MiB, or {_MOST_EXPANSION} times its tar's size if that is more; if it "
        "really is so large, decompress the tar"
    )


def _ending(name: str) -> str:
    return name.rpartition(".")[2]


@lru_cache(1024)
def _role(name: str) -> tuple[str, Field | None]:
    """What "jpg" and "png" have in common, or "left.jpg" and "left.png"."""
    field = field_for_file(f"member.{name}")
    return name.rpartition(".")[0] if field else name, field


def merged_members(samples: Sequence[Mapping[str, Field | None]]) -> Schema:
    """The fields of these samples. A .png in place of a .jpg goes into the field of the commoner."""
    names = [name for name, _ in Counter(name for sample in samples for name in sample).most_common()]
    roles = {name: _role(name) for name in names}
    commonest = {roles[name]: name for name in reversed(names)}
    for sample in samples:
        for role, count in Counter(roles[name] for name in sample).items():
            if count > 1:  # A .png beside a .jpg is a field of its own.
                commonest.pop(role, None)
    return infer_schema({commonest.get(roles[n], n): field for n, field in s.items()} for s in samples)


def _integer(name: str, data: bytes) -> int | None:
    """The class 007 is 7, but the id 007 is not the id 7."""
    pattern = rb"0|-?[1-9]\d{0,19}" if _ending(name) == "id" else rb"[-+]?\d{1,20}"
    return int(data) if re.fullmatch(pattern, data.strip()) else None


def member_field(name: str, data: bytes) -> Field:
    if field := field_for_file(f"member.{name}"):
        return field
    if _ending(name) in _INTEGER_ENDINGS:
        number = _integer(name, data)
        return Array("int64") if number is not None and abs(number) < 10**18 else Text()
    if _ending(name) == "npy":
        with suppress(SchemaError, CorruptError):
            return Array((array := parsed_npy(data)).dtype, array.shape)
        return UNKNOWN
    return _FIELDS.get(_ending(name), Bytes())


def sample_record(sample: Sample, reading: Reading, encoding: str | None) -> dict[str, Any]:
    if sample.is_too_large:
        raise SchemaError(too_large_text(sample))
    members, schema = dict(sample.members), reading.schema
    if len(members) < len(sample.members):
        raise SchemaError(f"it has a file twice, among {[name for name, _ in sample.members]}")
    for name in schema.keys() - members.keys():  # A .png among .jpg files goes into their field.
        others = [other for other in members if other not in schema and _role(name) == _role(other)]
        if len(others) == 1:
            members[name] = members.pop(others[0])
    if KEY_FIELD in schema:
        members[KEY_FIELD] = b""
    if reading.as_is and reading.all_fields:
        schema = {name: schema.get(name) or member_field(name, data or b"") for name, data in members.items()}
    elif not reading.as_is and members.keys() != schema.keys():
        needed = [name for name, field in schema.items() if not isinstance(field, Optional)]
        if needed and members.keys().isdisjoint(schema):
            raise SchemaError(
                f"field {needed[0]!r} is missing; fields are called by their files' endings, and these are "
                f"{list(members)}"
            )
        try:
            check_fields(members, schema, reading.all_fields)
        except SchemaError as error:
            raise SchemaError(f"{error}; {GROUPING}") from None
    record: dict[str, Any] = {}
    for name, field in schema.items():
        if name == KEY_FIELD:
            record[name] = sample.key
        elif name in members:
            with naming(f"field {name!r}"):
                record[name] = _value(name, members[name], required(field), encoding)
    return record


def _value(name: str, data: bytes | None, field: Field, encoding: str | None) -> Any:
    if data is None:
        raise SchemaError("it is a link or a device; make the tar with --dereference --hard-dereference")
    if _ending(name) == "npy" and not isinstance(field, Bytes):
        return parsed_npy(data)
    if takes_files(field) or isinstance(field, Bytes):
        return data
    if isinstance(field, Text):
        return decoded(data, encoding)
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
