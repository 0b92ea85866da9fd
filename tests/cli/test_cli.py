import json
import os
import pty
import subprocess
import sys

import PIL.Image
import pytest
from click.testing import CliRunner

import tensoryard as ty
from tensoryard.cli import main
from tensoryard.storage import open_storage
from tests.format.support import killed_writer
from tests.samples import image_folder, numbers


def run(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def facts(*arguments, code=0):
    return json.loads(run(*arguments, "--json", code=code).stdout)


@pytest.fixture
def photos(tmp_path):
    return image_folder(tmp_path / "photos", ["cat/1.jpg", "cat/2.jpg", "[red]\x1b[2Jdog/1.jpg"])


def test_pack_and_info(photos, location):
    assert facts("pack", photos, location, "--max-side", 32)["records"] == 3
    info = facts("info", location)
    assert info["schema"]["image"] == "Image(size=(24, 32), max_side=32)"
    assert info["metadata"]["classes"] == ["[red]\x1b[2Jdog", "cat"]
    assert "classes: [red]\\x1b[2Jdog, cat" in run("info", location).stdout


def test_raw_images_of_one_size_are_stacked(photos, location):
    run("pack", photos, location, "--encode", "raw")
    assert ty.open(location).take([0, 1])["image"].shape == (2, 3, 48, 64)


def test_pack_stops_at_a_bad_image_or_lists_it(photos, location):
    (photos / "cat/bad.jpg").write_text("no image")
    assert "cat/bad.jpg" in run("pack", photos, location, code=1).stderr
    result = run("pack", photos, location, "--on-error", "skip", "--json")
    assert (
        result.stderr.startswith("Warning: 1 input was")
        and len(json.loads(result.stdout)["metadata"]["skipped"]) == 1
    )


def test_verify_names_each_damaged_file(location, small_parts):
    numbers(7_000, location)
    assert facts("verify", location)["ok"]
    storage = open_storage(location)
    first, whole, third = sorted(name for name in storage.names() if name.endswith("safetensors"))
    storage.delete(first)
    storage.write(third, [storage.read(third)[::-1]], storage.size(third))
    message = run("verify", location, code=1).stderr
    assert first in message and third in message and whole not in message
    assert len(facts("verify", location, code=1)["damaged"]) == 2


def test_clean_deletes_what_a_killed_writer_left(location):
    killed_writer(location)
    assert facts("clean", location, "--dry-run")["deleted"] == facts("clean", location)["deleted"] != []
    assert facts("clean", location)["bytes"] == 0
    run("info", location, code=1)
    assert len(numbers(2, location)) == 2


def test_show_draws_the_images(photos, location, tmp_path):
    run("pack", photos, location)
    sheets = []
    for options in ([], ["--augment"]):
        run("show", location, "-o", tmp_path / "sheet.png", "--size", 64, *options)
        sheets.append(PIL.Image.open(tmp_path / "sheet.png").convert("RGB"))
    assert (
        sheets[0].crop((2, 10, 66, 58)).tobytes()
        == ty.open(location)[0]["image"].permute(1, 2, 0).numpy().tobytes()
    )
    assert sheets[0].tobytes() != sheets[1].tobytes()


def test_bench_reports_a_rate_and_the_kernels(photos, location):
    PIL.Image.new("RGB", (4, 4)).save(photos / "cat/3.bmp")
    run("pack", photos, location)
    result = facts("bench", location, "--seconds", 0.05, "--size", 16)
    assert result["samples_per_second"] > 0 and result["kernels"]["Pillow decode"] > 0
    assert sum("decode" in kernel for kernel in result["kernels"]) >= 2


@pytest.mark.parametrize("command", ["info", "verify", "show", "bench", "clean"])
def test_an_error_is_one_line(tmp_path, command):
    (tmp_path / "file").touch()
    for name in ("no\nthing", "file"):
        result = run(command, tmp_path / name, code=1)
        assert result.stdout == "" and result.stderr.count("\n") == 1 and str(tmp_path) in result.stderr


def test_a_terminal_gets_a_progress_bar(photos, tmp_path):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "tensoryard", "pack", photos, tmp_path / "table", "--json"]
    output = subprocess.check_output(command, stderr=terminal, env={**os.environ, "TERM": "xterm"})
    assert json.loads(output)["records"] == 3 and b"3/3" in os.read(screen, 1 << 16)
    os.close(screen), os.close(terminal)
