"""Train a small classifier under Accelerate. Kill it at any time, and the same command goes on exactly.

tensoryard pack photos train
torchrun --standalone --nproc-per-node 2 examples/with_accelerate.py train out
"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn

import tensoryard as ty

GLOBAL_BATCH, EPOCHS, SAVE_EVERY = 16, 3, 3


def save(accelerator, folder):
    """`save_state` is not atomic, so a folder gets its name once it is whole."""
    draft = folder.with_name("draft")
    accelerator.save_state(draft)
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        draft.rename(folder)
    accelerator.wait_for_everyone()


def main(table_path, out):
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    torch.manual_seed(0)
    table = ty.open(table_path)
    classes = len(table.metadata["classes"])
    model = nn.Sequential(nn.Conv2d(3, 16, 8, 8), nn.ReLU(), nn.Flatten(), nn.Linear(256, classes))
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9))
    steps = [ty.RandomResizedCrop(32), ty.RandomHorizontalFlip(), ty.Normalize(0.5, 0.25)]
    batch_size = GLOBAL_BATCH // accelerator.num_processes
    loader = ty.Loader(table, batch_size, "random", fields=["image", "label"], transforms={"image": steps})
    loader = accelerator.prepare(loader)

    step = max((int(folder.name.removeprefix("step-")) for folder in out.glob("step-*")), default=0)
    if step:
        accelerator.load_state(out / f"step-{step}")
    for _ in range(loader.epoch, EPOCHS):
        for batch in loader:
            accelerator.backward(nn.functional.cross_entropy(model(batch["image"]), batch["label"]))
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if step % SAVE_EVERY == 0:
                save(accelerator, out / f"step-{step}")
    accelerator.save(accelerator.get_state_dict(model), out / "final.pt")
    accelerator.end_training()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
