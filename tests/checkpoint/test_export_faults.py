"""An export that is killed, or meets a full disk, leaves the earlier model or the new one."""

import errno
import json
import os
from itertools import count

import pytest
import torch
from safetensors.torch import save_file

import tensoryard as ty
from tensoryard.storage import open_storage


class Killed(BaseException):
    pass


def source(folder, value, config):
    folder.mkdir()
    save_file({name: torch.full((4,), value) for name in "abc"}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("fault", [Killed(), OSError(errno.ENOSPC, "No space")], ids=["killed", "full"])
@pytest.mark.parametrize("configs", [(0, 0), (0, 1)], ids=["same config", "other config"])
@pytest.mark.parametrize("sizes", [(16, 16), (16, 32), (99, 16), (16, 99), (99, 99)], ids=str)
def test_a_fault_at_any_call(tmp_path, monkeypatch, sizes, configs, fault):
    models = [source(tmp_path / str(n), float(n), {"width": config}) for n, config in enumerate(configs)]
    out, outcomes = tmp_path / "out", set()
    storage = type(open_storage(out))
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for fatal in count():
        expected = ty.export(models[0], out, max_shard_size=sizes[0]).files
        assert sorted(os.listdir(out)) == sorted(expected)  # What the last fault left is gone.
        calls = count()

        def failing(real):
            def call(self, name, *args):
                # Nothing works after a kill, but a full disk can still delete.
                if next(calls) >= fatal and (isinstance(fault, Killed) or real is not delete):  # noqa: B023
                    if isinstance(fault, Killed) and real is not delete:  # noqa: B023
                        (out / f"{name}.0123abcd.tmp").write_bytes(b"cut")
                    raise fault
                real(self, name, *args)

            return call

        with monkeypatch.context() as patch:
            delete = storage.delete
            for method in ("write", "copy", "delete"):
                patch.setattr(storage, method, failing(getattr(storage, method)))
            try:
                ty.export(models[1], out, max_shard_size=sizes[1])
                break
            except type(fault):
                pass
        (value,) = torch.cat([ty.load(out)[key] for key in "abc"]).unique().int().tolist()
        assert json.loads((out / "config.json").read_text())["width"] == configs[value]
        if value == 0 and isinstance(fault, OSError):
            assert sorted(os.listdir(out)) == sorted(expected)
        outcomes.add(value)
    assert 0 in outcomes and ty.load(out)["c"][0] == 1


def test_an_export_replaces_another_where_files_cannot_be_linked(location, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EOPNOTSUPP, "No links")

    for value in range(3):
        if value == 2:
            monkeypatch.setattr(type(open_storage(location)), "copy", refuse)
        model = source(tmp_path / f"source-{value}", float(value), {})
        files = ty.export(model, out := f"{location}/out", max_shard_size=16).files
        assert sorted(open_storage(out).names()) == sorted(files) and ty.load(out)["c"][0] == value
