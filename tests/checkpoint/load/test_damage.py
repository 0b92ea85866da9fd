"""Changed bytes, and what a load reads."""

import json

import pytest
import torch

import tensoryard as ty
from tensoryard.checkpoint import Chunk, ChunkTable, Reads, _index, read_index
from tensoryard.checkpoint.save import _chunk_writer, _draft, _save
from tensoryard.format._manifest import manifest_name, read_manifest
from tensoryard.storage import LocalFolder, open_storage
from tests.checkpoint.support import assert_same, data_parts, flipped, rewrite, state_at


@pytest.fixture(params=["mapped", "by ranges"])
def either_way(request, monkeypatch):
    if request.param == "by ranges":
        monkeypatch.setattr(LocalFolder, "map", lambda *_: None)


@pytest.fixture
def tiny_parts(monkeypatch):
    monkeypatch.setattr(_chunk_writer, "PART_BYTES", 50_000)


def test_a_flipped_byte_anywhere_names_its_file(location, either_way):
    ty.save(state_at(1), location)
    storage = open_storage(location)
    for name in storage.names():
        size = storage.size(name)
        for position in (0, 9, size // 3, size // 2, size - 9, size - 1):
            rewrite(location, name, flipped(position))
            for into in (None, state := state_at(1)):
                with pytest.raises(ty.CorruptError, match=name):
                    ty.load(location, into=into)
            assert_same(state, state_at(1))  # No damaged byte got there.
            rewrite(location, name, flipped(position))
    assert_same(ty.load(location), state_at(1))


@pytest.mark.parametrize("damage", ["cut", "swapped", "missing"])
def test_a_damaged_file_is_named(location, either_way, tiny_parts, damage):
    ty.save(state_at(1), location)
    storage, (first, second, *_) = open_storage(location), (part["name"] for part in data_parts(location))
    if damage == "cut":
        rewrite(location, second, lambda data: data[:-1])
    elif damage == "missing":
        storage.delete(second)
    else:
        contents = storage.read(first), storage.read(second)
        rewrite(location, first, lambda _: contents[1]), rewrite(location, second, lambda _: contents[0])
    with pytest.raises(ty.CorruptError, match=second):
        ty.load(location, into={"b": torch.zeros(5000, dtype=torch.int64)}, strict=False)


def test_a_damaged_manifest_is_no_reason_to_step_back_or_to_delete(location):
    ty.save(state_at(1), location), ty.save(state_at(2), location)
    storage = open_storage(location)
    rewrite(location, manifest_name(read_manifest(storage).number), lambda data: data[:-5])
    names = set(storage.names())
    for call in (lambda: ty.load(location), lambda: ty.save(state_at(3), location)):
        with pytest.raises(ty.CorruptError, match="manifest"):
            call()
    assert set(storage.names()) == names


def test_only_overlapping_chunks_are_read(location, tiny_parts, monkeypatch):
    monkeypatch.setattr(_save, "CHUNK_BYTES", 40_000)
    ty.save(whole := torch.arange(40_000.0).reshape(400, 100), location)
    storage, parts = open_storage(location), data_parts(location)
    for part in (parts[0], parts[3]):
        storage.delete(part["name"])
    manifest = read_manifest(storage)
    reads = Reads(read_index(storage, manifest.content, manifest.parts))
    reads.add_box(0, (100, 30), middle := torch.zeros(200, 7))
    reads.run()
    assert torch.equal(middle, whole[100:300, 30:37])


@pytest.mark.parametrize("lie", ["start", "part", "box", "parent", "holders", "tensor", "list"])
def test_an_index_that_lies_is_refused(location, monkeypatch, lie):
    def write_index(storage, name, layout, chunks, places, hashes):
        if lie in ("start", "part"):
            places[0, int(lie == "start")] = 1 << 40
        elif lie == "box":
            chunks = ChunkTable.of([Chunk(0, (1,), (3,))])
        return _index.write_index(storage, name, layout, chunks, places)

    def to_json(document):
        entries = (document := json.loads(json.dumps(document)))["entries"]
        if lie == "parent":
            entries[1][0] = 1
        elif lie == "list":
            entries[0][2][0][1:] = "list", 5
        elif lie in ("holders", "tensor"):
            entries[1][2][0][0 if lie == "holders" else 2] = 7
        return json.dumps(document).encode()

    monkeypatch.setattr(_draft, "write_index", write_index)
    monkeypatch.setattr(_index, "to_json", to_json)
    ty.save({"w": torch.ones(3)}, location)
    with pytest.raises(ty.CorruptError):
        ty.load(location)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_reader_follows_a_checkpoint_that_is_replaced_under_it(location, monkeypatch, in_place):
    ty.save(state_at(1), location)

    def run(reads, real=Reads.run):
        monkeypatch.setattr(Reads, "run", real)
        ty.save(state_at(2), location)
        real(reads)

    monkeypatch.setattr(Reads, "run", run)
    result = ty.load(location, into=(state := state_at(0) if in_place else None))
    assert_same(state or result, state_at(2))
