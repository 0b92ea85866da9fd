"""Fine-tune a language model from its Hugging Face folder with FSDP2, survive preemption, and publish it.

    hf download openai-community/gpt2 --include "*config.json" model.safetensors --local-dir gpt2
    torchrun --nproc-per-node 2 examples/finetune.py gpt2 documents.ty runs/gpt2 gpt2-tuned

documents.ty is a table with a field `tokens`. Stop the job with SIGTERM, and run the command again on any
number of ranks that divides the global batch: it goes on where it stood.
"""

import argparse
import os
import signal

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

import tensoryard as ty


def parse_arguments(words=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("weights", help="the model's Hugging Face folder")
    parser.add_argument("documents", help="a table with a field `tokens`")
    parser.add_argument("run", help="the folder for checkpoints")
    parser.add_argument("out", help="the folder for the tuned model")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--global-batch", type=int, default=6)
    parser.add_argument("--length", type=int, default=128)
    return parser.parse_args(words)


def sharded_model(config, device):
    """It has no memory until it is loaded, so no rank holds all of it. Only its last block is trained."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).requires_grad_(False)
    blocks = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    blocks[-1].requires_grad_(True)
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def report(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def finetune(args, device="cpu"):
    config = AutoConfig.from_pretrained(args.weights)
    model = sharded_model(config, device)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)
    sequences = ty.sequences(ty.open(args.documents), args.length, eos=config.eos_token_id)
    loader = ty.Loader(sequences, args.global_batch // dist.get_world_size(), order="random", device=device)
    state = {"model": model, "optim": optimizer, "loader": loader, "rng": ty.RandomState()}
    checkpoints = ty.Checkpoints(args.run, keep=2, incremental=True, signals=[signal.SIGTERM])
    step = checkpoints.restore(state)
    if step is None:
        ty.load(args.weights, into=model, cast=True)
        step = 0
    report(f"starting after step {step} on {dist.get_world_size()} ranks")

    stop = False
    while step < args.steps and not stop:
        for batch in loader:
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            report(f"step {step}: loss {loss.item():.3f}")
            stop = checkpoints.stop_requested(step)
            if stop or step == args.steps or step % args.save_every == 0:
                checkpoints.save(step, state, metrics={"loss": loss})
            if stop or step == args.steps:
                break
    checkpoints.wait()

    if stop:
        report(f"stopped after step {step}")
    elif dist.get_rank() == 0:
        ty.export(args.run, args.out, key="model", dtype="bfloat16")
        report(f"exported {args.out}")
    return model


if __name__ == "__main__":
    arguments, device_type = parse_arguments(), "cuda" if torch.cuda.is_available() else "cpu"
    if device_type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device_type == "cuda" else "gloo")
    finetune(arguments, device_type)
    dist.destroy_process_group()
