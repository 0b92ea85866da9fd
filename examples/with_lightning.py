"""Train a small classifier under Lightning. Kill it at any time, and the same command goes on exactly.

tensoryard pack photos train
torchrun --standalone --nproc-per-node 2 examples/with_lightning.py train out
"""

import os
import sys
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import tensoryard as ty

GLOBAL_BATCH, EPOCHS, SAVE_EVERY = 16, 3, 3


class Classifier(L.LightningModule):
    def __init__(self, table):
        super().__init__()
        self.table, classes = table, len(table.metadata["classes"])
        self.net = nn.Sequential(nn.Conv2d(3, 16, 8, 8), nn.ReLU(), nn.Flatten(), nn.Linear(256, classes))

    def train_dataloader(self):  # Made here, the loader finds the process group that Lightning has started.
        steps = [ty.RandomResizedCrop(32), ty.RandomHorizontalFlip(), ty.Normalize(0.5, 0.25)]
        batch_size = GLOBAL_BATCH // self.trainer.world_size
        return ty.Loader(
            self.table, batch_size, "random", fields=["image", "label"], transforms={"image": steps}
        )

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch["image"]), batch["label"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


def main(table_path, out):
    torch.manual_seed(0)
    model, latest = Classifier(ty.open(table_path)), out / "latest.ckpt"
    saving = ModelCheckpoint(out, latest.stem, every_n_train_steps=SAVE_EVERY, enable_version_counter=False)
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    trainer = L.Trainer(devices=ranks, max_epochs=EPOCHS, callbacks=saving, logger=False)
    trainer.fit(model, ckpt_path=latest if latest.exists() else None)
    if trainer.is_global_zero:
        torch.save(model.state_dict(), out / "final.pt")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
