"""What the vision examples share: their options, a small network, and the loop."""

import argparse
import time

import torch
import torch.distributed as dist
import torch.distributed.nn  # If torch imports it later, the group outlives its end and may abort the exit.
from torch import nn

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def parse_arguments(description, size, arguments=None):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("table")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=16, help="for each rank")
    parser.add_argument("--size", type=int, default=size, help="a crop's side, a multiple of 16")
    return parser.parse_args(arguments)


def encoder(width):
    """From (B, 3, H, W) to (B, width, H / 16, W / 16). Small enough for a CPU: put your own model here."""
    return nn.Sequential(
        *(nn.Conv2d(3, width // 2, 8, stride=8), nn.GroupNorm(4, width // 2), nn.GELU()),
        *(nn.Conv2d(width // 2, width, 3, stride=2, padding=1), nn.GroupNorm(4, width), nn.GELU()),
    )


def fit(model, loader, loss_of, epochs):
    """Train on all ranks, and return each epoch's mean loss. `loss_of` is a function of (model, batch)."""
    parallel = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    history = []
    for epoch in range(epochs):
        loader.set_epoch(epoch)
        start, total = time.perf_counter(), torch.zeros(())
        for batch in loader:
            loss = loss_of(parallel, batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach()
        dist.all_reduce(total)
        history.append(total.item() / len(loader) / loader.world_size)
        rate = len(loader) * loader.batch_size * loader.world_size / (time.perf_counter() - start)
        if loader.rank == 0:
            print(f"epoch {epoch}: loss {history[-1]:.3f}, {rate:,.0f} samples/s", flush=True)
    return history


def launch(main):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    main()
    dist.destroy_process_group()
