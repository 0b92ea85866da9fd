import logging
import os
import warnings
from functools import partial

import pytest
import torch

from tests.compat.frameworks import support
from tests.compat.frameworks.support import COUNT, EPOCHS, STEPS

L = pytest.importorskip("lightning")
pytestmark = [pytest.mark.peers, pytest.mark.timeout(700)]

CASES = {
    "plain": {},
    "accumulation": {"accumulate_grad_batches": 2},
    "rebuilt": {"reload_dataloaders_every_n_epochs": 1},
    "limited": {"limit_train_batches": 3},
    "rebuilt and limited": {"reload_dataloaders_every_n_epochs": 1, "limit_train_batches": 2},
    "validation": {"limit_val_batches": 1.0},
    "max_steps": {"max_epochs": None, "max_steps": EPOCHS * STEPS},
}


class Recorder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear, self.trained, self.validated = torch.nn.Linear(1, 1), [], []

    def train_dataloader(self):
        return support.loader()

    def val_dataloader(self):
        return support.loader("sequential", id_columns=True)

    def training_step(self, batch):
        self.trained.append(support.samples(batch["x"]))
        return self.linear(batch["x"]).mean()

    def validation_step(self, batch):
        self.validated += batch["ids"][batch["valid"]].tolist()

    def predict_step(self, batch):
        return batch.ids[batch.valid]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class SaveEverywhere(L.Callback):
    """At each place where ModelCheckpoint saves, but for the last epoch. It notes the batches taken."""

    def __init__(self, folder):
        self.folder, self.saved = folder, {}

    def save(self, trainer, module, place):
        if trainer.current_epoch < EPOCHS - 1 and not trainer.sanity_checking:
            path = self.folder / f"{place} after {len(module.trained)}.ckpt"
            trainer.save_checkpoint(path)
            self.saved[path] = len(module.trained)

    def on_train_batch_end(self, trainer, module, outputs, batch, number):
        if (number + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch:
            self.save(trainer, module, "batch")

    def on_validation_end(self, trainer, module):
        self.save(trainer, module, "validation")

    def on_train_epoch_end(self, trainer, module):
        if trainer.max_steps < 0:  # Otherwise Lightning cuts the next epoch short, with any loader.
            self.save(trainer, module, "epoch")


def trainer_with(**options):
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    usual = {"accelerator": "cpu", "devices": ranks, "max_epochs": EPOCHS, "limit_val_batches": 0}
    return L.Trainer(**quiet | usual | options)


def run_cases(folder):
    logging.disable(logging.INFO)
    warnings.filterwarnings("error", "the iterator that resumed|this loader was made before")
    results = {}
    for case, options in CASES.items():
        module, saver = Recorder(), SaveEverywhere(folder / case)
        trainer_with(**options, callbacks=saver).fit(module)
        plain = support.plain_loop(options.get("limit_train_batches", STEPS))
        results[case] = {"unbroken": (module.trained, plain)}
        for path, taken in saver.saved.items():
            trainer_with(**options).fit(module := Recorder(), ckpt_path=path)
            results[case][path.stem] = module.trained, plain[taken:]
    # Converting to float64 rebuilds each batch from its items.
    trainer_with(limit_val_batches=1.0, precision="64-true").validate(module := Recorder(), verbose=False)
    predicted = trainer_with().predict(module, support.loader("sequential"))
    assert torch.cat(predicted).tolist() == module.validated
    return results, module.validated


@pytest.fixture(scope="module", params=[1, 2], ids=["1 rank", "2 ranks"])
def runs(request, tmp_path_factory, photos):
    folder = tmp_path_factory.mktemp("lightning")
    programs = support.example_runs("with_lightning.py", photos, folder, killed_at=8)
    return support.run_programs(
        request.param, __name__, {"cases": partial(run_cases, folder), **programs}
    ), folder


@pytest.mark.parametrize("case", CASES)
def test_the_batches_are_a_plain_loops_after_any_resume(runs, case):
    for own in runs[0]:
        results = own["cases"][0][case]
        assert len(results) >= 7
        assert {name: seen for name, (seen, _) in results.items()} == {
            name: plain for name, (_, plain) in results.items()
        }


def test_validation_counts_each_sample_once(runs):
    assert sorted(n for own in runs[0] for n in own["cases"][1]) == list(range(COUNT))


def test_the_example_is_killed_and_resumed(runs):
    support.check_example(*runs, saved_at=6)
