"""Folders as faults leave them."""

from tensoryard.format import manifest_number, mark, new_writer_id, part_name
from tensoryard.storage import open_storage


def killed_writer(path, size=4):
    storage, writer = open_storage(path), new_writer_id()
    mark(storage, writer)
    storage.write(part_name(writer, 0), [bytes(size)], size)


def lose_newest_manifest(path):
    storage = open_storage(path)
    storage.delete(max(filter(manifest_number, storage.names())))


def files_in(path):
    return sorted((file.name, file.size) for file in open_storage(path).walk())
