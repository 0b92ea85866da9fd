"""Train a small network on any number of ranks, resume it after a kill, and evaluate it exactly.

torchrun --standalone --nproc-per-node 2 examples/train.py TRAIN_TABLE TEST_TABLE CHECKPOINT_FOLDER
"""

import argparse
import os
import signal
import time
import zlib

import torch
import torch.distributed as dist
import torch.distributed.nn  # If torch imports it later, the group outlives its end and may abort the exit.
from torch import nn

import tensoryard as ty


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("checkpoints")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--global-batch", type=int, default=48, help="a multiple of the number of ranks")
    parser.add_argument("--save-every", type=int, default=500, help="steps between checkpoints")
    parser.add_argument("--die-at", type=int, help="kill -9 the ranks after this step, to try resuming")
    return parser.parse_args()


def network(classes):
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.AdaptiveMaxPool2d(7)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, classes)),
    )


def sometimes_upside_down(record, rng):
    """A task for images without labels: tell which way up they are."""
    label = int(rng.integers(2))
    return {"image": record["image"].flip(1) if label else record["image"], "label": label}


def loader_of(table, batch_size, training):
    size = table.schema["image"].size
    if size and max(size) <= 64:
        steps = []
    elif training:
        steps = [ty.RandomResizedCrop(64, scale=(0.3, 1)), ty.RandomHorizontalFlip()]
    else:
        steps = [ty.Resize(72), ty.CenterCrop(64)]
    return ty.Loader(
        table,
        batch_size,
        order="random" if training else "sequential",
        transforms={"image": [*steps, ty.Normalize(mean=0.45, std=0.25)]},
        map=None if "label" in table.schema else sometimes_upside_down,
    )


def class_count(table):
    if "label" not in table.schema:
        return 2
    return (
        len(table.metadata.get("classes", ()))
        or int(table.take(range(len(table)), ["label"])["label"].max()) + 1
    )


def fingerprint(before, batch):
    """Chain the ids of this step's global batch onto those before, so that runs can be compared."""
    ids = torch.empty(len(batch.ids) * dist.get_world_size(), dtype=torch.int64)
    dist.all_gather(list(ids.chunk(dist.get_world_size())), batch.ids.where(batch.valid, -1))
    return zlib.crc32(ids[ids >= 0].numpy(), before)


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def train(model, table, options):
    ranks = dist.get_world_size()
    if options.global_batch % ranks:
        raise SystemExit(f"--global-batch {options.global_batch} is not a multiple of {ranks} ranks")
    loader = loader_of(table, options.global_batch // ranks, training=True)
    parallel = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    state = {"model": parallel, "optimizer": optimizer, "loader": loader, "rng": ty.RandomState()}
    state |= {"step": 0, "batches": 0}
    checkpoints = ty.Checkpoints(options.checkpoints)
    if checkpoints.restore(state) is not None:
        say(f"resumed on {ranks} ranks after step {state['step']}")

    for epoch in range(loader.epoch, options.epochs):
        loader.set_epoch(epoch)
        start, samples = time.perf_counter(), 0
        for batch in loader:
            losses = nn.functional.cross_entropy(parallel(batch["image"]), batch["label"], reduction="none")
            loss = (losses * batch.valid).mean()  # Padding must not count twice.
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            samples += len(batch.ids) * ranks
            state["step"] += 1
            state["batches"] = fingerprint(state["batches"], batch)
            if state["step"] % options.save_every == 0:
                checkpoints.save(state["step"], state)  # In the background.
            if state["step"] == options.die_at:
                checkpoints.wait()
                os.kill(os.getpid(), signal.SIGKILL)
        say(
            f"epoch {epoch}: loss {loss.item():.3f}, {samples / (time.perf_counter() - start):,.0f} samples/s"
        )
    checkpoints.save(state["step"], state)
    checkpoints.wait()
    say(f"fingerprint of all {state['step']} batches: {state['batches']:08x}")


@torch.no_grad()
def evaluate(model, table):
    writer = ty.RankWriter(None, {"predicted": ty.Array("int64"), "expected": ty.Array("int64")})
    for batch in loader_of(table, 64, training=False):
        columns = {"predicted": model(batch["image"]).argmax(1), "expected": batch["label"]}
        writer.put_batch(columns, ids=batch.ids)
    if (predictions := writer.gather(dst=0)) is not None:
        # with_columns raises unless every sample has exactly one prediction.
        results = table.with_columns(predictions).take(range(len(table)), ["predicted", "expected"])
        right = int((results["predicted"] == results["expected"]).sum())
        say(f"accuracy: {right / len(table):.2%} ({right} of {len(table)})")


def main():
    options = parse_arguments()
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    table = ty.open(options.train)
    model = network(class_count(table))
    train(model, table, options)
    evaluate(model.eval(), ty.open(options.test))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
