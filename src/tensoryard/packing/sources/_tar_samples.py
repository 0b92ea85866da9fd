"""What the files of a WebDataset sample mean: their fields and values."""

from __future__ import annotations

import re
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

from tensoryard.errors import CorruptError, SchemaError
from tensoryard.fields import Array, Bytes, Field, Image, Json, Schema, Text, naming
from tensoryard.packing.sources._arrays import parsed_npy
from tensoryard.packing.sources._images import is_image_name
from tensoryard.packing.sources._remarks import doubt
from tensoryard.packing.sources._shards import check_fields
from tensoryard.packing.sources._values import SCHEMA_ARGUMENT, parsed_json, without_nan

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


def doubt_layout(tar_name: str, fields: Schema, samples: list[dict[str, Any]], keys: set[str]) -> None:
    """The signs of a tar that is not in WebDataset's layout."""
    own_start = tar_name.rpartition("/")[2].partition(".")[0] + "_"  # As n01_7.JPEG in ImageNet's n01.tar.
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
    elif list(fields.values()) == [Image()] and all("/" in key or key.startswith(own_start) for key in keys):
        doubt(
            "the tar holds only images, so there is no label; if it is a class or holds classes, extract it "
            f"and pack the class folders, or keep the names by adding {KEY_FIELD!r} to fields="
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


def _is_same_image(name: str, other: str) -> bool:
    are_images = all(is_image_name(f"member.{one}") for one in (name, other))
    return are_images and name.rpartition(".")[0] == other.rpartition(".")[0]


def _integer(name: str, data: bytes) -> int | None:
    """The class 007 is 7, but the id 007 is not the id 7."""
    pattern = rb"0|-?[1-9]\d{0,19}" if _ending(name) == "id" else rb"[-+]?\d{1,20}"
    return int(data) if re.fullmatch(pattern, data.strip()) else None


def member_field(name: str, data: bytes) -> Field | None:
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


def sample_record(sample: Sample, schema: Schema, all_fields: bool) -> dict[str, Any]:
    if sample.is_too_large:
        raise SchemaError(too_large_text(sample))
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
        raise SchemaError(f"{error}; {GROUPING}") from None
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
