"""Every guide's code runs: its ```python blocks, in order, as one program in a fresh process.

Lines of ```sh blocks that start with `tensoryard` run in their turn too. A fragment that cannot run is fenced
as ```py. The program starts in an empty folder. For docs/guides/some-page.md, tests/guides/some_page.py has:

    def prepare(folder): ...    # Makes the files that the guide assumes, as small as will do.
    def check(folder, names): ...    # Optional: asserts on the program's variables and files, on each rank.
    RANKS = 2    # Optional: as under torchrun, so the program may call init_process_group. By default 1.
    PEERS = ["timm"]    # Optional: packages of the second environment that the guide imports.

That module imports such packages only inside its functions.
"""

import importlib
import os
import re
import shlex
import socket
import sys
import types
from pathlib import Path

import pytest

from tensoryard.cli import main
from tests.launch import run_ranks

GUIDES = Path(__file__).parents[1] / "docs" / "guides"


def setup_of(guide):
    return importlib.import_module(f"tests.guides.{guide.stem.replace('-', '_')}")


def follow(rank, guide, folder, environment):
    os.chdir(folder)
    os.environ.update(environment)
    if "WORLD_SIZE" in environment:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    sys.path.insert(0, str(folder))
    program = sys.modules["__main__"] = types.ModuleType("__main__")
    blocks = re.findall(r"^```(python|sh)\n(.*?)^```", guide.read_text(), re.MULTILINE | re.DOTALL)
    assert any(language == "python" for language, _ in blocks), "a guide has a program"
    for language, code in blocks:
        if language == "python":
            exec(compile(code, guide.name, "exec"), vars(program))
        elif rank == 0:
            for line in code.replace("\\\n", " ").splitlines():
                if line.startswith("tensoryard "):
                    assert not main(shlex.split(line, comments=True)[1:], standalone_mode=False)
    if check := getattr(setup_of(guide), "check", None):
        check(folder, vars(program))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def as_parameter(guide):
    return pytest.param(guide, id=guide.stem, marks=[pytest.mark.peers] * hasattr(setup_of(guide), "PEERS"))


@pytest.mark.parametrize("guide", [as_parameter(guide) for guide in sorted(GUIDES.glob("*.md"))])
def test_a_guide_runs(guide, tmp_path):
    setup = setup_of(guide)
    for package in getattr(setup, "PEERS", []):
        pytest.importorskip(package)
    setup.prepare(tmp_path)
    ranks, environment = getattr(setup, "RANKS", 1), {"HF_HUB_OFFLINE": "1"}
    if hasattr(setup, "RANKS"):
        environment.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
        environment.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    run_ranks(follow, ranks, guide, tmp_path, environment, with_group=False)
