"""info, verify, clean and export on checkpoints."""

import torch
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tensoryard as ty
from tests.checkpoint.support import (
    GPT2,
    assert_same,
    data_parts,
    flipped,
    gpt2_folder,
    make_model,
    rewrite,
    state_at,
)
from tests.cli.test_cli import facts, run
from tests.format.support import killed_writer
from tests.launch import run_ranks


def test_info_verify_and_clean(location):
    checkpoints = ty.Checkpoints(location)
    for step in (1, 2):
        checkpoints.save(step, {"model": make_model(0), "\x1b[2J": step})
    checkpoints.wait()
    info = facts("info", location)
    assert info["steps"] == [1, 2] and info["latest"] == facts("info", f"{location}/step-00000002")
    assert info["latest"]["keys"] == {"model": {"tensors": 6, "bytes": 332}, "\x1b[2J": 2}
    assert "\x1b" not in run("info", location).stdout
    killed_writer(f"{location}/step-00000003")
    assert facts("clean", location)["bytes"] == 4 and checkpoints.latest() == 2
    assert facts("verify", location)["parts"] == 4
    rewrite(first := f"{location}/step-00000001", name := data_parts(first)[0]["name"], flipped(-20))
    assert name in run("verify", location, code=1).stderr


def test_info_hides_no_step(location):
    killed_writer(f"{location}/step-00000002")
    assert facts("info", location)["uncommitted_steps"] == [2]
    for path in (f"{location}/step-00000001", location):
        ty.save(state_at(1), path)
        info = facts("info", location)
        assert (info["steps"], info["uncommitted_steps"]) == ([1], [2])


def test_export(location, tmp_path):
    tied, big = torch.ones(3, dtype=torch.bfloat16), torch.arange(9_000_000, dtype=torch.int32).reshape(3, -1)
    tensors = {"a": tied, "b": tied, "big": big, "empty": torch.empty(0), "count": torch.tensor(4)}
    checkpoints = ty.Checkpoints(location)
    checkpoints.save(1, state_at(1))
    checkpoints.save(2, {"x/y": {"net": {**tensors, "more": [torch.ones(1), "text"]}}, "x": 1})
    checkpoints.wait()
    out = tmp_path / "new folder" / "out.safetensors"
    assert facts("export", location, out, "--key", "x/y/net")["left_out"] == ["more/1"]
    assert_same(sorted(load_file(out).items()), sorted({**tensors, "more.0": torch.ones(1)}.items()))
    run("export", f"{location}/step-00000001", out)
    assert sorted(load_file(out)) == list("abcd")
    assert "the keys there are x/y, x" in run("export", location, out, "--key", "model", code=1).stderr
    assert "no tensors" in run("export", location, out, "--key", "x", code=1).stderr
    assert "name a file" in run("export", location, tmp_path / "manifest-00000001.json", code=1).stderr
    rewrite(latest := f"{location}/step-00000002", name := data_parts(latest)[0]["name"], flipped(1 << 20))
    assert name in run("export", location, out, code=1).stderr
    assert [path.name for path in out.parent.iterdir()] == [out.name] and sorted(load_file(out)) == list(
        "abcd"
    )


def export_gpt2(rank, folder):
    from transformers import GPT2LMHeadModel

    model = GPT2LMHeadModel.from_pretrained(GPT2, local_files_only=True).eval()
    tokens = torch.tensor([[15496, 11, 616, 1438, 318]])
    expected = model(tokens).logits.detach()
    ty.save({"model": fully_shard(model, mesh=init_device_mesh("cpu", (2,)))}, folder / "sharded")
    if rank == 0:
        assert len({part["name"].split("-")[1] for part in data_parts(folder / "sharded")}) == 2
        run("export", folder / "sharded", folder / "hub" / "model.safetensors", "--key", "model")
        model.config.save_pretrained(folder / "hub")
        assert torch.equal(GPT2LMHeadModel.from_pretrained(folder / "hub").eval()(tokens).logits, expected)


def test_an_exported_gpt2_gives_the_same_logits(big_folder):
    gpt2_folder()
    run_ranks(export_gpt2, 2, big_folder)
