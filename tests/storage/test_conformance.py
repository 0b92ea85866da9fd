"""What every Storage promises. The S3 tests run these again, on a bucket."""

import pytest

from tensoryard.storage import open_storage, walk


def put(storage, name, data):
    storage.write(name, [data], len(data))


def test_stat_and_walk_agree(location):
    for storage in open_storage(location), open_storage(None):
        put(storage, "file", b"one")
        first = storage.stat("file")
        assert first[:2] == ("file", 3) and list(storage.walk()) == [first]
        put(storage, "other", b"two")
        assert storage.stat("file") == first
        with pytest.raises(FileNotFoundError):
            storage.stat("absent")
        assert [storage.is_local, storage.is_remote, storage.in_ram].count(True) == 1


def test_a_walk_goes_into_sub_folders_and_passes_hidden_ones(location):
    root = open_storage(location)
    for folder, name in ("a", "1"), ("a/b", "2"), ("a/.git", "3"), ("ab", ".4"), ("ab", "5"):
        put(root.subfolder(folder), name, b"xy")
    assert sorted((file.name, file.size) for file in walk(root)) == [("a/1", 2), ("a/b/2", 2), ("ab/5", 2)]
    assert sorted(file.name for file in walk(root, "a")) == ["a/1", "a/b/2"]


def test_a_copy_outlives_its_original(location):
    old, new = (open_storage(location).subfolder(name) for name in ("old", "new"))
    put(old, "file", b"content")
    new.copy("copy", old, "file")
    old.delete("file")
    assert (new.names(), new.read("copy")) == (["copy"], b"content")
    with pytest.raises(FileNotFoundError):
        new.copy("second", old, "file")
