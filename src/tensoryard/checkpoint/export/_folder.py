"""Writing a Hugging Face folder so that, after a kill or a full disk, it holds the old model or the new one.

Shards have fixed names, so new ones cannot be written beside the old. They first get drafts' names, one
atomic write turns the folder to those, and only then do they take their own.
"""

from __future__ import annotations

import json
import re
import uuid
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from tensoryard.checkpoint.huggingface import ADAPTER_CONFIG, CONFIG, EXPLICIT_WEIGHTS, json_in
from tensoryard.errors import CorruptError
from tensoryard.storage import Buffer, Storage

_DRAFT = r"draft-[0-9a-f]{8}-"
_UNFINISHED = r"\.[0-9a-f]{8}\.tmp"  # What a killed write leaves on a disk.
_MODEL_CARD = "README.md"


class WeightFile(NamedTuple):
    tensors: list[str]
    chunks: Iterable[Buffer]
    size: int


def shards_of(sizes: list[int], most_bytes: int) -> list[list[int]]:
    """The places of each shard's tensors, as `save_pretrained` deals them. A larger one gets its own."""
    shards: list[list[int]] = []
    filling, room = list[int](), most_bytes
    for place, size in enumerate(sizes):
        if size > most_bytes:
            shards.append([place])
            continue
        if size > room:
            shards.append(filling)
            filling, room = [], most_bytes
        filling.append(place)
        room -= size
    return [*shards, filling] if filling else shards


def write_file(storage: Storage, name: str, file: WeightFile) -> None:
    _delete(storage, re.escape(name) + _UNFINISHED)
    storage.write(name, file.chunks, file.size)


def write_folder(
    storage: Storage, stem: str, shards: list[WeightFile], metadata: dict[str, int], others: dict[str, Any]
) -> list[str]:
    """Return the files' names. `others` are text, or what a JSON file holds."""
    if stem == "model" and ADAPTER_CONFIG in storage.names():
        raise FileExistsError(
            f"{storage.where(ADAPTER_CONFIG)} would make from_pretrained put that adapter on this model; "
            "export to another folder, or delete the adapter's files"
        )
    return _Folder(storage, stem, shards, metadata, others).write()


class _Folder:
    def __init__(
        self,
        storage: Storage,
        stem: str,
        shards: list[WeightFile],
        metadata: dict[str, int],
        others: dict[str, Any],
    ) -> None:
        self._storage, self._metadata, self._others = storage, metadata, dict(others)
        self._single, self._index = f"{stem}.safetensors", f"{stem}.safetensors.index.json"
        self._pattern = rf"{stem}(-[0-9]{{5,}}-of-[0-9]{{5,}})?\.safetensors(\.index\.json)?"
        numbered = [f"{stem}-{n + 1:05d}-of-{len(shards):05d}.safetensors" for n in range(len(shards))]
        self._shards = dict(zip([self._single] if len(shards) == 1 else numbered, shards))
        self._is_sharded = len(shards) > 1

    def write(self) -> list[str]:
        self._delete_unused()  # What a killed export left.
        try:
            self._write()
        except BaseException:
            with suppress(OSError):
                self._delete_unused()
            raise
        self._delete_unused()
        return [*self._shards, *([self._index] if self._is_sharded else []), *self._others]

    def _write(self) -> None:
        storage, old_weights, present = self._storage, self._weights_in_use(), self._storage.names()
        if _MODEL_CARD in present:  # Its owner may have written in it.
            self._others.pop(_MODEL_CARD, None)
        if EXPLICIT_WEIGHTS in (config := self._config()):  # Readers would go on taking those.
            del config[EXPLICIT_WEIGHTS]
            self._others.setdefault(CONFIG, config)
        changed = [
            n for n, value in self._others.items() if n not in present or storage.read(n) != _text(value)
        ]
        replaced = [name for name in changed if name in present]
        if old_weights and CONFIG in replaced:
            draft = self._write_drafts()
            self._turn_by_config(draft)
            self._name_drafts(draft)
        elif self._is_sharded and not old_weights.isdisjoint(self._shards):
            draft = self._write_drafts()
            self._point_at(draft)
            self._name_drafts(draft)
        elif ADAPTER_CONFIG in replaced:  # It cannot change with the weights, so it is absent meanwhile.
            draft = self._write_drafts()
            storage.delete(ADAPTER_CONFIG)
            self._name_drafts(draft)
        else:
            self._write_shards("")
        self._point_at("")
        for name in sorted(changed, key=lambda name: name == CONFIG):
            self._put(name, self._others[name])

    def _write_shards(self, draft: str) -> None:
        for name, file in self._shards.items():
            self._storage.write(draft + name, file.chunks, file.size)

    def _write_drafts(self) -> str:
        self._write_shards(draft := f"draft-{uuid.uuid4().hex[:8]}-")
        return draft

    def _turn_by_config(self, draft: str) -> None:
        """The new configuration names the new weights, so both come into force at once."""
        if self._is_sharded:
            self._put(draft + self._index, self._listing(draft))
        weights = draft + (self._index if self._is_sharded else self._single)
        self._put(CONFIG, self._others[CONFIG] | {EXPLICIT_WEIGHTS: weights})

    def _name_drafts(self, draft: str) -> None:
        for name, file in self._shards.items():
            try:
                self._storage.copy(name, self._storage, draft + name)
            except OSError:  # No hard links here, or more than S3 copies at once.
                self._storage.write(name, file.chunks, file.size)

    def _point_at(self, draft: str) -> None:
        if self._is_sharded:
            self._put(self._index, self._listing(draft))
            self._storage.delete(self._single)  # Which readers prefer.

    def _listing(self, draft: str) -> dict[str, Any]:
        weight_map = {tensor: draft + name for name, file in self._shards.items() for tensor in file.tensors}
        return {"metadata": self._metadata, "weight_map": weight_map}

    def _put(self, name: str, value: Any) -> None:
        self._storage.write(name, [text := _text(value)], len(text))

    def _weights_in_use(self) -> set[str]:
        """The files that a reader would take now."""
        present = self._storage.names()
        explicit = self._config().get(EXPLICIT_WEIGHTS)
        first = next((name for name in (explicit, self._single, self._index) if name in present), None)
        if first is None:
            return set()
        return {first, *(self._json(first).get("weight_map", {}).values() if first.endswith(".json") else ())}

    def _config(self) -> dict[str, Any]:
        """It is the model's, and says nothing of an adapter beside that."""
        return self._json(CONFIG) if self._single == "model.safetensors" else {}

    def _json(self, name: str) -> dict[str, Any]:
        try:
            return json_in(self._storage, name)
        except (FileNotFoundError, CorruptError):  # No reader would get further.
            return {}

    def _delete_unused(self) -> None:
        weights = f"({_DRAFT})?{self._pattern}"
        _delete(self._storage, weights, keep=self._weights_in_use())
        _delete(self._storage, f"({'|'.join([weights, *map(re.escape, self._others)])}){_UNFINISHED}")


def _text(value: Any) -> bytes:
    return (value if isinstance(value, str) else json.dumps(value, indent=2, sort_keys=True) + "\n").encode()


def _delete(storage: Storage, pattern: str, keep: Iterable[str] = ()) -> None:
    for name in set(storage.names()).difference(keep):
        if re.fullmatch(pattern, name):
            storage.delete(name)
