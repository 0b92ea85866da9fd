"""Batches of different sizes under each framework, on two ranks."""

import os

import pytest
import torch

import tensoryard as ty
from tests.compat.frameworks import support
from tests.compat.frameworks.support import COUNT
from tests.launch import run_ranks

pytestmark = [pytest.mark.peers, pytest.mark.timeout(700)]


def loader(order="random"):
    lengths = [1 + n % 5 for n in range(COUNT)]
    return ty.Loader(support.table(), None, order, fields=["x", "label"], bucket_by=lengths, budget=9)


def plain_epochs():
    plain = loader()
    return [support.samples(batch["x"]) for _ in range(2) for batch in plain]


class Recording(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def forward(self, x, labels=None):
        self.seen.append(support.samples(x))
        return {"loss": (self.weight * x).mean(), "logits": x}


def under_trainer(folder):
    from transformers import TrainingArguments

    from tensoryard.compat.transformers import Trainer

    options = {"num_train_epochs": 2, "save_steps": 1, "use_cpu": True, "disable_tqdm": True, "report_to": []}
    args = TrainingArguments(folder, **options)
    for steps in (0, 1, len(loader()), len(loader()) + 1):
        trainer = Trainer(model := Recording(), args, train_dataset=loader())
        trainer.train(str(folder / f"checkpoint-{steps}") if steps else None)
        assert model.seen == plain_epochs()[steps:]
    assert sorted(trainer.predict(loader("sequential")).predictions.ravel()) == list(range(COUNT))
    accelerator = trainer.accelerator
    gathered = [accelerator.gather_for_metrics(batch["x"]) for batch in accelerator.prepare(loader())]
    assert sorted(support.samples(torch.cat(gathered))) == list(range(COUNT))


def under_lightning(folder):
    import lightning
    from lightning.fabric.plugins.environments import TorchElasticEnvironment
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.inner = Recording()

        def training_step(self, batch):
            return self.inner(batch["x"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "max_epochs": 2}
    for steps in (0, 1, len(loader()) + 1):
        saver = ModelCheckpoint(folder / f"from-{steps}", "{step}", every_n_train_steps=1, save_top_k=-1)
        trainer = lightning.Trainer(
            accelerator="cpu", devices=2, plugins=[TorchElasticEnvironment()], callbacks=[saver], **options
        )
        trainer.fit(
            model := Model(), loader(), ckpt_path=folder / f"from-0/step={steps}.ckpt" if steps else None
        )
        assert model.inner.seen == plain_epochs()[steps:]


def run(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", GROUP_RANK="0")
    assert len(set(map(len, plain_epochs()))) > 1
    under_lightning(folder)
    under_trainer(folder)


def test_training_resumes_exactly_and_gathers_give_each_sample_once(tmp_path):
    for package in ("accelerate", "lightning"):
        pytest.importorskip(package)
    run_ranks(run, 2, tmp_path, timeout=600)
