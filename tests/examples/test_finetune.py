"""From a Hugging Face folder, through a stop and a resume, to a published one."""

import os
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tensoryard as ty
from tests.checkpoint.huggingface.models import class_of, tensors_of
from tests.checkpoint.support import data_parts, full, gpt2_folder
from tests.guides.fine_tuning import prepare
from tests.launch import run_ranks

pytestmark = pytest.mark.peers
EXAMPLE = str(Path(__file__).parents[2] / "examples" / "finetune.py")
GUIDE = Path(__file__).parents[2] / "docs" / "guides" / "fine-tuning.md"
TUNED = ["LlamaForCausalLM", "Gemma3ForCausalLM", "Qwen3MoeForCausalLM"]


def follow_guide(rank, folder):
    program = re.search(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)[1]
    for name in TUNED:
        os.chdir(folder / name)
        with mock.patch.object(dist, "init_process_group"), mock.patch.object(dist, "destroy_process_group"):
            for steps in (1, 2):  # The second job resumes, and never sees the base.
                short = program.replace("= 20, 6", f"= {steps}, 6").replace("step % 10", "step % 1")
                exec(short, names := {})
                dist.barrier()
        model, tokens = names["model"].eval(), torch.arange(3, 20)[None]
        base, tuned = (
            class_of(name).from_pretrained(each, dtype=torch.float32) for each in ("base", "tuned")
        )
        trained = tensors_of(model)
        changed = {key for key, value in tensors_of(base).items() if not value.equal(trained[key])}
        assert changed and all(key.startswith("model.layers.1.") for key in changed)
        with torch.no_grad():
            for parameter in model.parameters():  # As the export has rounded them.
                parameter.to_local().copy_(parameter.to_local().bfloat16())
            assert torch.equal(tuned(tokens).logits, model(tokens).logits)
        assert tuned.generation_config.max_length == 7


def test_the_guide_publishes_models_whose_logits_are_the_trained_ones(tmp_path):
    for name in TUNED:
        prepare(tmp_path / name, name)
    run_ranks(follow_guide, 2, tmp_path, timeout=230)


def resume(rank, words):
    from transformers import GPT2LMHeadModel

    example = runpy.run_path(EXAMPLE)
    args = example["parse_arguments"](words)
    weights = full(example["finetune"](args).state_dict())
    if rank == 0:
        tokens = torch.tensor([[15496, 11, 616, 1438, 318]])
        model = GPT2LMHeadModel.from_pretrained(args.weights)
        changed = {
            name for name, value in model.state_dict().items() if not torch.equal(value, weights[name])
        }
        assert changed == {name for name in weights if name.startswith("transformer.h.11.")}
        model.load_state_dict(weights)
        published = GPT2LMHeadModel.from_pretrained(args.out)
        assert published.dtype == torch.bfloat16
        assert torch.equal(published(tokens).logits, model.bfloat16()(tokens).logits)


@pytest.mark.timeout(900)
def test_gpt2_is_tuned_preempted_resumed_and_published(big_folder):
    with ty.TableWriter(big_folder / "documents", {"tokens": ty.Array("int32", (None,))}) as writer:
        writer.put_batch({"tokens": list(torch.arange(900).reshape(30, 30))})
    words = [gpt2_folder(), *(str(big_folder / name) for name in ("documents", "run", "out")), "--length=4"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    environment["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = "300"  # A busy machine may need more than 30 s.
    command = [*torchrun, "--nproc-per-node=2", EXAMPLE, *words, "--save-every=1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as job:
        started = any(line.startswith("step 2:") for line in job.stdout)
        job.send_signal(signal.SIGTERM)  # As a scheduler would: to torchrun, which passes it on.
        rest = job.stdout.read()
    step = ty.Checkpoints(big_folder / "run").latest()
    assert started and f"stopped after step {step}\n" in rest and not (big_folder / "out").exists()
    parts = data_parts(big_folder / "run" / f"step-{step:08d}")
    written = sum(part["data_size"] for part in parts if part["name"].count("-") == 2)
    assert written < 0.25 * sum(part["data_size"] for part in parts)
    run_ranks(resume, 3, [*words, f"--steps={step + 1}"], timeout=600)
    assert ty.Checkpoints(big_folder / "run").steps() == [step, step + 1]
