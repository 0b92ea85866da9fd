"""A pack's plan: what was asked for, and all that its first run decides and a resumed one must keep."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass
from typing import Any

from xxhash import xxh3_128_hexdigest

from tensoryard.fields import SAMPLE_IDS, Array, Schema, schema_from_json, schema_to_json
from tensoryard.packing._options import PackOptions
from tensoryard.packing.sources import Described, Source, Unused
from tensoryard.storage import is_url


def digest_of(value: Any) -> str:
    return xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


@dataclass(frozen=True)
class Request:
    """All that decides a pack's records, as JSON values."""

    source: str  # A digest.
    schema: list[dict[str, Any]] | None  # As the user gave it.
    options: dict[str, Any]
    origin: str  # The source in words, for messages.

    @property
    def digest(self) -> str:
        """Tables store it, so it must stay the same for the same request in every release."""
        return digest_of({"source": self.source, "schema": self.schema, "options": self.options})


@dataclass(frozen=True)
class Plan:
    request: Request
    mode: str  # "create", "append" or "overwrite".
    schema: Schema
    is_inferred: bool
    keeps_ids: bool
    seed: int
    earlier: list[str]  # The writers of the packs with this request that the table had already.
    unused: list[Unused]  # What the table that is appended to has no place for.

    @property
    def written_schema(self) -> Schema:
        """With the hidden field of sample ids, if the table gets them."""
        return {**self.schema, SAMPLE_IDS.name: Array("int64")} if self.keeps_ids else self.schema

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "request": asdict(self.request), "schema": schema_to_json(self.schema)}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Plan:
        parsed = {
            "request": Request(**stored["request"]),
            "schema": schema_from_json(stored["schema"]),
            "unused": [Unused(*entry) for entry in stored["unused"]],
        }
        return cls(**{**stored, **parsed})


def request_of(given: Any, source: Source, options: PackOptions) -> Request:
    known, origin = [source.fingerprint(), source.about.metadata], f"a {type(given).__name__}"
    if isinstance(given, Described):
        known.append({name: str(value) for name, value in vars(given).items() if name != "path"})
        given = given.path
    if isinstance(given, str | os.PathLike):  # Shards of two datasets often have the same names and sizes.
        path = os.path.expanduser(os.fsdecode(given))
        origin = path.rstrip("/") if is_url(path) else os.path.realpath(path)
        known.append(origin)
    if source.about.inputs is not None:
        origin += f" ({source.about.inputs:,} inputs)"
    schema = None if options.schema is None else schema_to_json(dict(options.schema))
    return Request(digest_of(known), schema, options.deciding(), origin)
