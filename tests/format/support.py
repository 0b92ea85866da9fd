"""Faults, and folders as they leave them."""

import errno
import itertools
import warnings
from contextlib import ExitStack, contextmanager
from unittest import mock

from tensoryard.format import manifest_number, mark, new_writer_id, part_name
from tensoryard.storage import LocalFolder, S3Folder, open_storage


def killed_writer(path, size=4):
    storage, writer = open_storage(path), new_writer_id()
    mark(storage, writer)
    storage.write(part_name(writer, 0), [bytes(size)], size)


def lose_newest_manifest(path):
    storage = open_storage(path)
    storage.delete(max(filter(manifest_number, storage.names())))


def files_in(path):
    return sorted((file.name, file.size) for file in open_storage(path).walk())


@contextmanager
def faulty(at, mode):
    """Fail the storage call number `at`: before its effect, after it, or with every later call, as if killed.

    Yields a list that is empty as long as nothing has failed.
    """
    calls, failed = itertools.count(), []

    def wrap(real):
        def method(*arguments):
            number = next(calls)
            if number == at or (number > at and mode == "killed"):
                failed.append(number)
                if mode == "after":
                    real(*arguments)
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*arguments)

        return method

    names = ("names", "size", "read", "write", "create", "delete", "copy")
    with ExitStack() as stack:
        for kind, own in (LocalFolder, "touch"), (S3Folder, "names_from"):  # The other's only calls these.
            for name in *names, own:
                stack.enter_context(mock.patch.object(kind, name, wrap(getattr(kind, name))))
        stack.enter_context(mock.patch("os.fsync"))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "saved, but old files remain")
        yield failed
