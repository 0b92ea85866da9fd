import pytest
import torch

import tensoryard as ty
from tests.samples import table_of

L = pytest.importorskip("lightning")
pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("error:the mixture")]

A, B = (table_of({"x": ty.Array("int64")}, [first + torch.arange(100)]) for first in (0, 100))


class Recorder(L.LightningModule):
    """The weight of "a" is `weight(epoch)`."""

    def __init__(self, weight, hands_on=False):
        super().__init__()
        self.linear, self.seen, self.loader = torch.nn.Linear(1, 1), [], None
        self.weight, self.hands_on = weight, hands_on

    def train_dataloader(self):
        data = ty.mix({"a": (A, self.weight(self.current_epoch)), "b": (B, 1)}, size=12)
        old, self.loader = self.loader, ty.Loader(data, 4, workers=0)
        if old is not None and self.hands_on:
            self.loader.load_state_dict(old.state_dict())
        return self.loader

    def training_step(self, batch):
        self.seen += batch["x"].tolist()
        return self.linear(torch.ones(1)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def fit(module, epochs, ckpt_path=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    quiet["enable_checkpointing"] = "callbacks" in options
    L.Trainer(accelerator="cpu", max_epochs=epochs, **quiet, **options).fit(module, ckpt_path=ckpt_path)
    return module.seen


def assert_each_source_in_order(seen):
    a, b = [x for x in seen if x < 100], [x - 100 for x in seen if x >= 100]
    assert (a, b) == (list(range(len(a))), list(range(36 - len(a))))


@pytest.mark.parametrize("steps", [2, 3], ids=["within an epoch", "at its last step"])
def test_a_resume_with_other_weights_repeats_nothing(steps, tmp_path):
    saver = L.pytorch.callbacks.ModelCheckpoint(tmp_path, every_n_train_steps=steps)
    before = fit(Recorder(lambda epoch: 5), 1, callbacks=saver)[: 4 * steps]
    assert_each_source_in_order(before + fit(Recorder(lambda epoch: 0.2), 3, saver.best_model_path))


def test_a_checkpoint_from_between_epochs_warns_since_lightning_loads_no_state_from_it(tmp_path):
    saver = L.pytorch.callbacks.ModelCheckpoint(tmp_path)
    fit(Recorder(lambda epoch: 5), 1, callbacks=saver)
    with pytest.warns(UserWarning, match="with no state.*every_n_train_steps"):
        fit(Recorder(lambda epoch: 0.2), 2, saver.best_model_path)


def test_reloading_with_other_weights_needs_the_old_state():
    options = {"epochs": 3, "reload_dataloaders_every_n_epochs": 1}
    assert_each_source_in_order(fit(Recorder(lambda epoch: 5 - 2 * epoch, hands_on=True), **options))
    with pytest.warns(UserWarning, match="with no state"):
        fit(Recorder(lambda epoch: 5 - 2 * epoch), **options)


def test_limiting_the_batches_warns():
    with pytest.warns(UserWarning, match="skips 4 samples"):
        fit(Recorder(lambda epoch: 1), 2, limit_train_batches=2)
