"""The manual's links lead somewhere, and `help()` is enough for every public name."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tensoryard as ty

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^) ]+)\)", prose_of(page)):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert not broken


def test_the_readme_links_to_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)}" not in readme] == []


def test_nothing_says_to_install_the_project_by_its_name():
    files = [*PAGES, *(ROOT / "src").rglob("*.py")]
    assert [file.name for file in files if re.search(r"install ['\"]?tensoryard", file.read_text())] == []


@pytest.mark.parametrize("module", ["tensoryard", "tensoryard.transforms", "tensoryard.sources"])
def test_public_names_explain_their_arguments_and_show_an_example(module):
    module, lacking = getattr(ty, module.partition(".")[2], ty), {}
    for name in module.__all__:
        value = getattr(module, name)
        if isinstance(value, type) and issubclass(value, Exception):
            continue
        text = value.__doc__ or ""
        made_by_us = name in ("Table", "Batch", "Store")
        arguments = [] if made_by_us else inspect.signature(value).parameters
        missing = [argument for argument in arguments if not re.search(rf"\b{argument}\b", text)]
        if not re.search(rf"\b{name}\(|>>>|^    +\S.*[=(]", inspect.cleandoc(text), re.MULTILINE):
            missing.append("an example")
        if missing:
            lacking[name] = missing
    assert not lacking, str(lacking)


def test_the_commands_help_does_not_wait_for_torch():
    command = [sys.executable, "-X", "importtime", "-m", "tensoryard", "--help"]
    ended = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "pack " in ended.stdout and " click" in ended.stderr
    assert " torch" not in ended.stderr and " numpy" not in ended.stderr
