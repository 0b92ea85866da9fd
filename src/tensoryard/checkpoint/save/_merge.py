"""All ranks' descriptions as one set of arrays, and the distinct values in them.

A *copy* is one entry of one rank: its copy of a value, or its shard. Copies are numbered key by key, and
under each by rank. There can be millions, so no loop here runs over them.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import count, pairwise
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from tensoryard.checkpoint._grouping import first_equals, stable_order, starts_of, starts_of_runs
from tensoryard.checkpoint._index import key_of, to_json
from tensoryard.checkpoint._layout import MAPPINGS, ROOT
from tensoryard.checkpoint.save._describe import Description, Form, Structure
from tensoryard.errors import MismatchError
from tensoryard.format import counted_from, decode, path_text


class Merged:
    """The entries of all ranks, under one tree of keys. Making it refuses replicas that differ.

    If two ranks save {"w": a DTensor, "seed": their own}, the keys are the state, "w" and "seed". Copies 0
    and 1 are the two dicts, 2 and 3 the shards, and 4 and 5 the seeds. The distinct values are [0, 1],
    [2, 3], [4] and [5].
    """

    def __init__(self, descriptions: Sequence[Description]) -> None:
        structures = [Structure(*decode(description.structure)) for description in descriptions]

        # For each footprint of each rank.
        form_lines, self._footprint_forms = _numbered_lines(s.forms for s in structures)
        self._region_counts = _from_buffers((s.region_counts for s in structures), np.int64)
        self._region_hashes = _from_buffers((s.region_hashes for s in structures), np.uint64)
        self._forms = [Form(*form) for form in _parsed(form_lines)]
        widths = np.array([2 * len(form.shape) for form in self._forms])[self._footprint_forms]
        self._first_boxes = starts_of(widths * self._region_counts)
        self._boxes = _from_buffers((s.boxes for s in structures), np.int64)

        # For each entry of each rank.
        paths, self.keys_by_rank = _numbered_lines(s.paths for s in structures)
        self.tree = _tree(paths)  # For each key, its parent's number and the key itself.
        order = stable_order(self.keys_by_rank)

        # For each copy.
        entry_counts = np.array([len(description.fingerprints) for description in descriptions])
        first_footprints = starts_of(np.array([len(s.region_counts) // 8 for s in structures]))
        self.keys = self.keys_by_rank[order]
        self.ranks = np.repeat(np.arange(len(structures), dtype=np.int32), entry_counts)[order]
        self.entries = (order - starts_of(entry_counts)[self.ranks]).astype(np.int32)  # Among its rank's.
        self.details = _from_buffers((s.details for s in structures), np.int32)[order]
        self.footprints = first_footprints[self.ranks]
        self.footprints += _from_buffers((s.footprints for s in structures), np.int32)[order]
        self._fingerprints = np.concatenate([description.fingerprints for description in descriptions])[order]
        self._check_replicas()

    def form(self, copy: int) -> Form:
        return self._forms[self._footprint_forms[self.footprints[copy]]]

    def regions(self, copies: np.ndarray, ndim: int) -> tuple[np.ndarray, np.ndarray]:
        """All the boxes that some copies of one tensor hold, after the rank that holds each."""
        footprints = self.footprints[copies]
        counts = self._region_counts[footprints]
        numbers = self._boxes[counted_from(self._first_boxes[footprints], 2 * ndim * counts)]
        return np.repeat(self.ranks[copies], counts), numbers.reshape(counts.sum(), 2, ndim)

    def name(self, key: int) -> str:
        keys = []
        while key > ROOT:
            key, last = self.tree[key]
            keys.append(last)
        return path_text(reversed(keys)) if keys else "state"

    def distinct_values(self) -> list[np.ndarray]:
        """The copies of each distinct value: key by key, and under one key from the lowest rank's on."""
        # The shards of one DTensor differ, and are one value nonetheless.
        is_sharded = self._by_copy([form.mesh is not None for form in self._forms], bool)
        hashes = self._by_copy([_hash(_content(form), form.mesh) for form in self._forms], np.uint64)
        np.bitwise_xor(hashes, self._fingerprints, out=hashes, where=~is_sharded)
        firsts = first_equals(self.keys, hashes)
        has_several = np.bincount(self.keys[firsts == np.arange(len(firsts))]) > 1
        self._join_equal_dtensors(np.flatnonzero(is_sharded & has_several[self.keys]), firsts)
        order = np.argsort(firsts, kind="stable")
        bounds = [*starts_of_runs(firsts[order]).tolist(), len(order)]
        return [order[start:stop] for start, stop in pairwise(bounds)]

    def _join_equal_dtensors(self, copies: np.ndarray, firsts: np.ndarray) -> None:
        """DTensors on separate meshes are one value if all their shards are equal. Changes `firsts`."""
        regions = self._region_hashes[self.footprints[copies]]
        originals = first_equals(self.keys[copies], firsts[copies].astype(np.uint64) ^ regions)
        is_counted = originals == np.arange(len(copies))  # Replicas inside a mesh count once.
        # A DTensor's hash is a sum, since the order of its ranks means nothing. The product ties each shard's
        # values to its regions, and odd factors lose no bits.
        shard_hashes = (regions | 1) * (self._fingerprints[copies] | 1)
        hashes = np.zeros(len(firsts), np.uint64)
        np.add.at(hashes, firsts[copies[is_counted]], shard_hashes[is_counted])
        contents = self._by_copy([_hash(_content(form)) for form in self._forms], np.uint64, copies)
        firsts[copies] = copies[first_equals(self.keys[copies], contents ^ hashes[firsts[copies]])]

    def _check_replicas(self) -> None:
        copies = np.flatnonzero(self._by_copy([form.replicas is not None for form in self._forms], bool))
        sets = self._by_copy([_hash(form.mesh, form.replicas) for form in self._forms], np.uint64, copies)
        originals = copies[
            first_equals(self.keys[copies], sets ^ self._region_hashes[self.footprints[copies]])
        ]
        differs = self._fingerprints[copies] != self._fingerprints[originals]
        if differs.any():
            raise self._diverged(originals[differs][0], copies[differs][0])

    def _diverged(self, original: int, copy: int) -> MismatchError:
        own = (
            "the module inside DistributedDataParallel" if self.form(copy).mesh is None else "its to_local()"
        )
        name, ranks = self.name(self.keys[copy]), self.ranks
        return MismatchError(
            f"cannot save {name!r}: ranks {ranks[original]} and {ranks[copy]} "
            "should hold replicas of it, but their values differ, as after unequal seeds or gradients that "
            f"were not reduced; if each rank's own is meant, save {own}, and pass rank= to load or export one"
        )

    def _by_copy(
        self, by_form: Sequence[int], dtype: type, copies: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        return np.array(by_form, dtype)[self._footprint_forms][self.footprints[copies]]


def _content(form: Form) -> tuple[Any, ...]:
    """Equal for equal values. A module's description may differ between ranks; the first one's counts."""
    return form.kind, None if form.kind in MAPPINGS else form.detail, form.dtype, form.shape


def _hash(*values: Any) -> int:
    return xxh3_64_intdigest(to_json(values))


def _from_buffers(buffers: Iterable[bytes], dtype: type) -> np.ndarray:
    return np.frombuffer(b"".join(buffers), dtype)


def _numbered_lines(texts: Iterable[bytes]) -> tuple[dict[bytes, int], np.ndarray]:
    """The distinct lines, numbered in the order in which they first come, and the number of every line."""
    numbers: dict[bytes, int] = defaultdict(count().__next__)  # Lets `map` number lines with no Python call.
    numbers_of = cache(lambda text: np.fromiter(map(numbers.__getitem__, text.split(b"\n")), np.int32))
    return numbers, np.concatenate([numbers_of(text) for text in texts])


def _parsed(texts: Iterable[bytes]) -> list[Any]:
    return json.loads(b"[%b]" % b",".join(texts))


def _tree(paths: dict[bytes, int]) -> list[tuple[int, Any]]:
    parents, _, keys = zip(*(path.rpartition(b"\t") for path in paths))
    return [(paths.get(parent, -1), key_of(tree)) for parent, tree in zip(parents, _parsed(keys))]
