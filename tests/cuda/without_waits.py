"""Shows that the GPU tests can fail: takes out each wait and event in turn, and expects a test to notice.

tests/cuda/standin/run PYTHON -m tests.cuda.without_waits [FILE...]

It means something only if the tests pass as the code is, so `make test-cuda` runs them first.
"""

import ast
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch  # noqa: F401  # Imported once, for all the forks.

PACKAGE = Path(importlib.util.find_spec("tensoryard").origin).parent
WAITS = {"synchronize", "wait_event", "wait_stream", "record_stream", "record_event", "order_caller_after"}

ORDERING, PINNING = "tests/cuda/test_ordering.py", "tests/cuda/test_pinning.py"
# The tests that guard each file's waits, the quickest first. A file that is not here has none.
GUARDS = {
    "checkpoint/_shards.py": [f"{ORDERING}::test_a_save_sees_queued_work_and_nothing_later"],
    "transfer/_copy.py": [
        f"{ORDERING}::test_a_read_waits_for_queued_work_that_fills_the_table",
        "tests/transfer/test_transfers.py::test_transfers_match_plain_indexing",
    ],
    "transfer/_queues.py": [
        f"{ORDERING}::test_a_range_that_is_copied_directly_waits_for_queued_work",
        f"{ORDERING}::test_a_read_is_used_after_it_has_arrived",
        f"{ORDERING}::test_an_uploads_memory_is_not_used_again_while_queued_work_reads_it",
    ],
    "transfer/_staging.py": [
        f"{PINNING}::test_a_tensor_comes_down_in_pieces",
        f"{PINNING}::test_a_snapshot_is_pinned_in_segments_that_a_driver_accepts",
        f"{PINNING}::test_a_buffer_is_filled_again_only_after_its_upload",
        f"{ORDERING}::test_a_save_sees_queued_work_and_nothing_later",
    ],
    "transfer/_stream.py": [
        f"{ORDERING}::test_a_range_that_is_copied_directly_waits_for_queued_work",
        f"{ORDERING}::test_a_read_is_used_after_it_has_arrived",
    ],
    "transfer/_upload.py": [
        f"{ORDERING}::test_an_upload_is_used_after_it_has_arrived_and_keeps_its_source_until_then"
    ],
}


def waits_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Attribute(owner, name)) if name in WAITS:
                if ast.unparse(owner) not in ("self", "self._stream"):  # These wait for our own threads.
                    yield node


def take_out(path, line):
    """Make later imports of the file at `path` skip the wait on this line."""
    get_code = importlib.machinery.SourceFileLoader.get_code

    def get_changed_code(loader, name):
        if Path(loader.path) != path:
            return get_code(loader, name)
        tree = ast.parse(path.read_text())
        (wait,) = (wait for wait in waits_in(tree) if wait.lineno == line)
        # The arguments are still made. So `record_event` returns an event that nothing has recorded.
        wait.func = ast.parse("lambda first=None, *rest: first", mode="eval").body
        return compile(ast.fix_missing_locations(tree), path, "exec")

    importlib.machinery.SourceFileLoader.get_code = get_changed_code


def is_noticed(path, line):
    guards = GUARDS.get(str(path.relative_to(PACKAGE)))
    if not guards:
        return False
    if (child := os.fork()) == 0:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        take_out(path, line)
        os._exit(pytest.main(["-x", "-m", "gpu", "--tb=no", "-p", "no:cacheprovider", *guards]))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == pytest.ExitCode.TESTS_FAILED


def main():
    verdicts = []
    for path in sorted(PACKAGE.rglob("*.py")):
        for wait in waits_in(ast.parse(path.read_text())):
            place = f"{path.relative_to(PACKAGE)}:{wait.lineno}"
            if place.startswith(tuple(sys.argv[1:] or [""])):
                verdicts.append(is_noticed(path, wait.lineno))
                verdict = "a test fails" if verdicts[-1] else "NO TEST FAILS"
                print(f"{verdict} without {place}: {ast.unparse(wait)}", flush=True)
    sys.exit(not verdicts or not all(verdicts))


if __name__ == "__main__":
    main()
