"""Shows that the GPU tests can fail: takes out each wait for a GPU in turn, and expects a test to notice.

tests/cuda/standin/run PYTHON -m tests.cuda.without_waits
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
WAITS = {"synchronize", "wait_event", "wait_stream", "record_stream"}
TESTS = ["tests/cuda", "tests/transfer", "tests/loader", "tests/checkpoint", "tests/compat"]


def waits_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.Expr(ast.Call(ast.Attribute(owner, name))) if name in WAITS:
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
        wait.value = ast.Constant(None)
        return compile(ast.fix_missing_locations(tree), path, "exec")

    importlib.machinery.SourceFileLoader.get_code = get_changed_code


def is_missed(path, line):
    if (child := os.fork()) == 0:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        take_out(path, line)
        for tests in TESTS:  # One folder at a time, since the first usually does it.
            if outcome := pytest.main(["-x", "-m", "gpu and not nccl", "-p", "no:cacheprovider", tests]):
                os._exit(outcome)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == pytest.ExitCode.TESTS_FAILED


def main():
    verdicts = []
    for path in sorted(PACKAGE.rglob("*.py")):
        for wait in waits_in(ast.parse(path.read_text())):
            place = f"{path.relative_to(PACKAGE)}:{wait.lineno}"
            if place.startswith(tuple(sys.argv[1:] or [""])):
                verdicts.append(is_missed(path, wait.lineno))
                verdict = "a test fails" if verdicts[-1] else "NO TEST FAILS"
                print(f"{verdict} without {place}: {ast.unparse(wait)}", flush=True)
    sys.exit(not verdicts or not all(verdicts))


if __name__ == "__main__":
    main()
