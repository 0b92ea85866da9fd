import errno
import importlib.util
import os
import signal
import sys
import tempfile
import threading
import time
from functools import cache, partial
from pathlib import Path

import pytest
from click.testing import CliRunner

import tensoryard as ty
from tensoryard.cli import main
from tensoryard.format._manifest import read_manifest
from tensoryard.format._part import PART_BYTES
from tensoryard.storage import open_storage
from tests.namespace import require_isolation
from tests.packing.support import columns
from tests.packing.test_pack import contents
from tests.packing.test_resume import ALL, SCHEMA, Numbers, assert_tidy, interrupted, parts_in, values
from tests.samples import encoded, image_folder, picture
from tests.storage.s3.server import bucket
from tests.support import require

__all__ = ["bucket"]
on_ray = partial(ty.pack, engine="ray")


@pytest.fixture(scope="module")
def ray():
    require(importlib.util.find_spec("ray"), "pip install ray")
    require_isolation()
    with tempfile.TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # Without it, Ray asks which cloud this is.
        for name in [name for name in os.environ if name.startswith(("AWS_", "RAY_"))]:
            patch.delenv(name)
        for name in ("USAGE_STATS_ENABLED", "ENABLE_WINDOWS_OR_OSX_CLUSTER", "ENABLE_UV_RUN_RUNTIME_ENV"):
            patch.setenv("RAY_" + name, "0")
        patch.setenv("RAY_memory_monitor_refresh_ms", "0")
        patch.setenv("RAY_TMPDIR", home)
        patch.setenv("HOME", home)
        patch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
        on_terminate = signal.getsignal(signal.SIGTERM)
        import ray

        ray.init(address="local", include_dashboard=False, num_cpus=2, object_store_memory=100 << 20)
        try:
            yield ray
        finally:
            ray.shutdown()
            signal.signal(signal.SIGTERM, on_terminate)


@pytest.fixture
def photos(tmp_path):
    return image_folder(tmp_path / "photos", [f"{i % 3}/{i}.jpg" for i in range(50)])


def test_both_engines_give_the_same_table(ray, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The workers are elsewhere.
    for number, make in enumerate(
        [lambda: "photos", Numbers, lambda: ((encoded(picture(4, 4, i)), i) for i in range(100))]
    ):
        schema = {"image": ty.Image(), "label": ty.Array("int64")} if number == 2 else None
        expected = contents(ty.pack(make(), None, schema, workers=0))
        assert contents(on_ray(make(), f"table{number}", schema)) == expected
        assert contents(on_ray(make(), None, schema, workers=1)) == expected
        assert_tidy(f"table{number}")


def test_map_runs_on_the_cluster(ray, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a bc"}\n{"text": ""}\n')

    def tokenise(record):
        return {"tokens": [*record["text"].encode()], "process": os.getpid()} if record["text"] else None

    for source in tmp_path / "a.jsonl", iter([{"text": "a bc"}, {"text": ""}]):
        (record,) = on_ray(source, None, map=tokenise)
        assert bytes(record["tokens"].tolist()) == b"a bc" and record["process"] != os.getpid()


def test_the_command_line_uses_the_cluster(ray, photos, tmp_path):
    result = CliRunner().invoke(main, ["pack", str(photos), str(tmp_path / "table"), "--engine", "ray"])
    assert result.exit_code == 0 and len(ty.open(tmp_path / "table")) == 50


def test_an_index_is_made_on_ray(ray, tmp_path):
    photos = image_folder(tmp_path / "photos", [f"{i % 2}/{i}.jpg" for i in range(40)])
    indexed = on_ray(photos, tmp_path / "index", copy=False)
    assert all("in_place" in part for part in read_manifest(open_storage(tmp_path / "index")).parts)
    assert columns(indexed) == columns(ty.pack(photos, None, workers=0))


def test_a_local_pack_is_resumed_on_ray(ray, tmp_path):
    interrupted(tmp_path)
    finished = parts_in(tmp_path)
    assert values(on_ray(Numbers(), tmp_path, SCHEMA, mode="resume", version=1)) == ALL
    assert parts_in(tmp_path)[:4] == finished


def test_workers_reach_s3_with_the_drivers_settings_and_then_forget_them(ray, bucket):
    table = on_ray(Numbers(), bucket + "/a")
    assert values(table) == values(on_ray(table, bucket + "/b")) == ALL
    assert_tidy(bucket + "/b")
    assert ray.get(ray.remote(lambda: os.environ.get("AWS_SECRET_ACCESS_KEY")).remote()) is None


def test_folders_that_the_workers_do_not_share_are_refused(ray, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # So /proc/self/cwd is one folder here, and another in the workers.
    with pytest.raises(ty.Error, match="cannot see the pack in /proc/self/cwd/table"):
        on_ray(Numbers(), "/proc/self/cwd/table", workers=1)
    with pytest.raises(ty.Error, match="cannot see /proc/self/cwd/photos"):
        on_ray("/proc/self/cwd/photos", "table", workers=1, on_error="skip")
    assert os.listdir("table") == []


def test_failures_reach_the_caller_as_they_are(ray, tmp_path):
    with pytest.raises(KeyError, match="mine"):
        on_ray(Numbers(95, lambda: {}["mine"]), tmp_path, SCHEMA, workers=1)
    with pytest.raises(TypeError, match="cannot be pickled"):
        on_ray(Numbers(action=threading.Lock()), tmp_path)
    assert os.listdir(tmp_path) == []
    with pytest.warns(UserWarning, match="Ray is not used"):
        assert values(on_ray(iter(ALL), None)) == ALL


def test_a_killed_worker_is_replaced(ray, tmp_path):
    def die_once():
        if not (tmp_path / "died").exists():
            (tmp_path / "died").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)

    class Wide(Numbers):  # Its worker dies with one part of the piece stored, which is then left over.
        def __getitem__(self, index):
            sys.modules["tensoryard.table._part_writer"].PART_BYTES = 40 if 32 <= index < 47 else PART_BYTES
            return super().__getitem__(index)

    assert values(on_ray(Wide(40, die_once), tmp_path / "table", SCHEMA)) == ALL
    assert int((tmp_path / "died").read_text()) != os.getpid()
    assert read_manifest(open_storage(tmp_path / "table")).number == 1
    assert_tidy(tmp_path / "table")


def test_a_failure_ends_the_other_tasks_and_keeps_finished_pieces(ray, tmp_path, monkeypatch):
    cancel, asked = ray.cancel, set()

    def drop_the_first(reference, **options):  # As Ray does now and then.
        if reference in asked:
            cancel(reference, **options)
        asked.add(reference)

    monkeypatch.setattr(ray, "cancel", drop_the_first)

    class Stuck(Numbers):
        def __getitem__(self, index):
            if index == 16:
                raise OSError(errno.EIO, "gone")
            return index if index < 32 else time.sleep(600)

    with pytest.raises(OSError, match="gone"):
        on_ray(Stuck(), tmp_path, SCHEMA, workers=2)
    assert len(parts_in(tmp_path)) == 1
    assert ray.get(ray.remote(num_cpus=2)(lambda: "all free").remote(), timeout=120) == "all free"


def test_the_command_line_starts_no_cluster(ray, photos, tmp_path, monkeypatch):
    ray.shutdown()
    monkeypatch.setattr("ray._private.services.find_gcs_addresses", cache(set))  # Not another run's.
    result = CliRunner().invoke(main, ["pack", str(photos), str(tmp_path / "table"), "--engine", "ray"])
    assert result.exit_code == 1 and "found no Ray cluster" in result.stderr and not ray.is_initialized()


def test_bad_arguments_and_a_missing_ray_are_named(monkeypatch):
    with pytest.raises(ValueError, match="engine must be one of"):
        ty.pack(ALL, None, engine="spark")
    with pytest.raises(ValueError, match="from 1 up"):
        on_ray(ALL, None, workers=0)
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "tensoryard.packing.engines._ray", raising=False)
    with pytest.raises(ImportError, match="pip install ray"):
        on_ray(ALL, None)
