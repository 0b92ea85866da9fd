"""Train a tiny language model on a mixture, kill it, and resume on more ranks with another mixture.

python examples/language_model.py FOLDER

That tokenises text which comes with Python, using GPT-2's tokenizer (pip install tokenizers), and starts this
file twice under torchrun. The second run ends by showing that no source has repeated a sequence.
"""

import argparse
import inspect
import os
import pydoc_data.topics
import signal
import subprocess
import sys
from collections import defaultdict
from importlib import metadata
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # If torch imports it later, the group outlives its end and may abort the exit.
from torch import nn

import tensoryard as ty

VOCABULARY, EOS, LENGTH, GLOBAL_BATCH = 50257, 50256, 32, 6
FIRST_WEIGHTS = {"manual": 0.5, "code": 0.3, "readmes": 0.2}
LATER_WEIGHTS = {"manual": 0.1, "code": 0.4, "readmes": 0.2, "docstrings": 0.3}


def texts():
    return {
        "manual": pydoc_data.topics.topics.values(),
        "code": [inspect.getsource(module) for module in (argparse, inspect, subprocess)],
        "readmes": [metadata.metadata(name).json["description"] for name in ("torch", "numpy", "rich")],
        "docstrings": [
            layer.__doc__ for _, layer in inspect.getmembers(nn, inspect.isclass) if layer.__doc__
        ],
    }


def prepare(folder):
    """A table for each source, with a paragraph in each record."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained("openai-community/gpt2")

    def tokenise(record):
        return {"tokens": tokenizer.encode(record["text"]).ids} if record["text"].strip() else None

    for name, pages in texts().items():
        paragraphs = [{"text": paragraph} for page in pages for paragraph in page.split("\n\n")][:1000]
        ty.pack(paragraphs, folder / name, {"tokens": ty.Array("uint16", (None,))}, map=tokenise)


class Model(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(LENGTH, width)
        self.layer = nn.TransformerEncoderLayer(width, 1, 4 * width, dropout=0, batch_first=True)
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, input_ids, position_ids, labels):
        document = (position_ids == 0).cumsum(1)
        visible = (
            document[:, :, None] == document[:, None, :]
        ).tril()  # Earlier tokens of the same document.
        hidden = self.layer(self.tokens(input_ids) + self.positions(position_ids), ~visible)
        return nn.functional.cross_entropy(self.head(hidden[:, :-1]).flatten(0, 1), labels[:, 1:].flatten())


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def samples_of_all_ranks(data, batch):
    ours = [f"{data.names[source]}/{number}" for source, number in zip(batch.source, batch.ids.tolist())]
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, ours)
    return [sample for samples in gathered for sample in samples]


def train(folder, weights, steps, save_every, die=False):
    """Train until step `steps`, from the newest checkpoint on. Return the ids that each source has given."""
    rows = {
        name: ty.sequences(ty.open(folder / name), LENGTH, method="best_fit", eos=EOS) for name in weights
    }
    data = ty.mix({name: (rows[name], weight) for name, weight in weights.items()}, size=1_000_000)
    loader = ty.Loader(data, GLOBAL_BATCH // dist.get_world_size(), order="random")
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Model())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    # "history" is only for the report below. The loader's own state is a few numbers for each source.
    state = {"model": model, "optimizer": optimizer, "loader": loader, "step": 0, "history": ""}
    checkpoints = ty.Checkpoints(folder / "checkpoints")
    checkpoints.restore(state)
    say(f"{dist.get_world_size()} ranks go on after step {state['step']}, with {weights}")

    for step, batch in zip(range(state["step"] + 1, steps + 1), loader):
        loss = model(batch["input_ids"], batch["position_ids"], batch["labels"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        state["step"] = step
        state["history"] += " " + " ".join(samples_of_all_ranks(data, batch))
        if step % save_every == 0:
            checkpoints.save(step, state)
            say(f"step {step}: loss {loss.item():.2f}")
    checkpoints.wait()
    if die:  # The steps since the last checkpoint are lost, and their samples will come again.
        say(f"killing the ranks after step {steps}, which torchrun will report as a failure")
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)

    given = defaultdict(list)
    for sample in state["history"].split():
        name, number = sample.split("/")
        given[name].append(int(number))
    for name, ids in given.items():
        say(f"{name:>10}: took {len(ids)} of {len(rows[name])} sequences, {len(ids) - len(set(ids))} twice")
    return dict(given)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder, for the tables and the checkpoints")
    parser.add_argument("run", nargs="?", choices=["first", "later"], help="be one rank of this run")
    options = parser.parse_args()
    if options.run is None:
        prepare(options.folder)
        for ranks, run in (2, "first"), (3, "later"):
            torchrun = [
                sys.executable,
                "-m",
                "torch.distributed.run",
                "--standalone",
                f"--nproc-per-node={ranks}",
            ]
            subprocess.run([*torchrun, __file__, options.folder, run], check=run == "later")
        return
    dist.init_process_group("gloo")
    if options.run == "first":
        train(options.folder, FIRST_WEIGHTS, steps=45, save_every=20, die=True)
    else:
        train(options.folder, LATER_WEIGHTS, steps=100, save_every=20)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
