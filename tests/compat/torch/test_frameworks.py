"""`compat.torch.DataLoader` under Lightning and Accelerate, on two ranks, beside torch's own."""

import os

import pytest
import torch
from torch.utils import data

from tensoryard.compat.torch import DataLoader
from tensoryard.image import kernel_counts
from tests.launch import run_ranks
from tests.samples import image_folder

pytestmark = pytest.mark.peers


def dataset_of(folder):
    from torchvision import datasets, transforms

    return datasets.ImageFolder(folder, transforms.Compose([transforms.RandomCrop(8), transforms.ToTensor()]))


def under_lightning(folder, kind, checkpoint=None, **options):
    import lightning
    from lightning.fabric.plugins.environments import TorchElasticEnvironment

    seen = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            seen.append(batch[1].tolist())
            return self.weight * batch[0].sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        plugins=[TorchElasticEnvironment()],
        max_epochs=3,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(Model(), kind(dataset_of(folder / "photos"), 2, shuffle=True), ckpt_path=checkpoint)
    return seen


def under_accelerate(folder, kind):
    from accelerate import Accelerator

    torch.manual_seed(0)
    loader = Accelerator(cpu=True).prepare(kind(dataset_of(folder / "photos"), 2, shuffle=True))
    before = sum(kernel_counts().values())
    return [labels.tolist() for _ in range(2) for _, labels in loader], sum(kernel_counts().values()) > before


def compare(rank, folder):
    from lightning.pytorch.callbacks import ModelCheckpoint

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", GROUP_RANK="0")
    theirs = under_lightning(folder, data.DataLoader, enable_checkpointing=False)
    savers = [
        ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
    ]
    assert len(theirs) == 9 and under_lightning(folder, DataLoader, callbacks=savers) == theirs
    for name, steps in {"step=1": 1, "step=3": 3, "step=5": 5, "epoch=1": 6}.items():
        resumed = under_lightning(folder, DataLoader, folder / f"{name}.ckpt", enable_checkpointing=False)
        assert resumed == theirs[steps:], name
    (ours, is_native), (theirs, _) = (
        under_accelerate(folder, kind) for kind in (DataLoader, data.DataLoader)
    )
    assert ours == theirs and is_native


def test_it_is_sharded_and_resumed_by_the_frameworks(tmp_path):
    for package in ("accelerate", "lightning", "torchvision"):
        pytest.importorskip(package)
    image_folder(tmp_path / "photos", [f"{number:02}/0.jpg" for number in range(12)])
    run_ranks(compare, 2, tmp_path)
