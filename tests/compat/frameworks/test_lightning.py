import os
import subprocess
import sys
from functools import partial

import pytest
import torch

import tensoryard as ty
from tensoryard.compat.torch import DataLoader
from tests.compat.frameworks import support
from tests.compat.frameworks.support import COUNT, EPOCHS, STEPS

L = pytest.importorskip("lightning")
standalone = pytest.importorskip("pytorch_lightning")
torchmetrics = pytest.importorskip("torchmetrics")
pytestmark = [pytest.mark.peers, pytest.mark.timeout(700)]

CASES = {
    "plain": {},
    "accumulation": {"accumulate_grad_batches": 2},
    "rebuilt": {"reload_dataloaders_every_n_epochs": 1},
    "limited": {"limit_train_batches": 3},
    "rebuilt and limited": {"reload_dataloaders_every_n_epochs": 1, "limit_train_batches": 2},
    "validation": {"limit_val_batches": 1.0},
    "max_steps": {"max_epochs": None, "max_steps": EPOCHS * STEPS},
    "max_steps and validation": {"max_epochs": None, "max_steps": EPOCHS * STEPS, "limit_val_batches": 1.0},
    "estimated steps": {"module": {"estimates": True}},
    "estimated steps and rebuilt": {"module": {"estimates": True}, "reload_dataloaders_every_n_epochs": 1},
}
ON_TWO_RANKS = ["validation", "estimated steps"]  # Lightning finds its place alike on any number.
MIXTURES = {
    "plain": {},
    "limited": {"limit_train_batches": 2},
    "one step": {"limit_train_batches": 1},
    "rebuilt": {"reload_dataloaders_every_n_epochs": 1},
    "validation": {"limit_val_batches": 1.0},
}


class Recording:
    def __init__(self, train=support.loader, val=None, estimates=False, fails_at=None):
        super().__init__()
        self.linear, self.trained, self.validated = torch.nn.Linear(1, 1), [], []
        self.make_train, self.make_val = train, val or partial(support.loader, "sequential")
        self.estimates, self.fails_at, self.mean = estimates, fails_at, torchmetrics.MeanMetric()

    def train_dataloader(self):
        return self.make_train()

    def val_dataloader(self):
        return self.make_val()

    def training_step(self, batch):
        if len(self.trained) == self.fails_at:
            raise ZeroDivisionError
        batches = batch if isinstance(batch, list) else [batch]
        self.trained.append([n for each in batches for n in support.samples(each["x"])])
        return self.linear(batches[0]["x"]).mean()

    def validation_step(self, batch):
        self.validated += support.samples(batch["x"])
        self.mean.update(batch["x"])
        self.log("metric", self.mean)
        self.log("logged", batch["x"].mean(), sync_dist=True)

    def predict_step(self, batch):
        return batch["x"]

    def configure_optimizers(self):
        if self.estimates:
            self.total_steps = self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.01)


class Recorder(Recording, L.LightningModule):
    pass


class StandaloneRecorder(Recording, standalone.LightningModule):
    pass


class TensorParallel(Recorder):
    def configure_model(self):
        from torch.distributed.tensor import Replicate, parallel

        if not hasattr(self, "wide"):
            torch.manual_seed(0)
            self.wide, self.errors = torch.nn.Linear(1, 4), []
            self.whole = [each.detach().clone() for each in self.wide.parameters()]
            plan = parallel.ColwiseParallel(output_layouts=Replicate())
            parallel.parallelize_module(self.wide, self.device_mesh["tensor_parallel"], plan)

    def on_train_batch_start(self, batch, number):
        with torch.no_grad():
            expected = torch.nn.functional.linear(batch["x"], *self.whole)
            self.errors.append(float((self.wide(batch["x"]) - expected).abs().max()))

    def configure_optimizers(self):
        return torch.optim.SGD(self.linear.parameters(), 0.01)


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
        self.save(trainer, module, "epoch")


def trainer_with(package=L, **options):
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    usual = {"accelerator": "cpu", "devices": ranks, "max_epochs": EPOCHS, "limit_val_batches": 0}
    return package.Trainer(**quiet | usual | options)


def fit(path=None, module=None, **options):
    recorder = Recorder(**module or {})
    trainer_with(**options).fit(recorder, ckpt_path=path)
    return recorder.trained


def run_cases(folder, cases):
    results = {}
    for case, options in cases.items():
        saver = SaveEverywhere(folder / case)
        seen = fit(**options, callbacks=saver)
        plain = support.plain_loop(options.get("limit_train_batches", STEPS))
        results[case] = {"unbroken": (seen, plain)}
        for path, taken in saver.saved.items():
            results[case][path.stem] = fit(path, **options), plain[taken:]
    return results


def run_mixtures(folder, cases):
    """Each resume has other weights, and so has each rebuilt loader."""
    weights, results = iter(range(1, 1000)), {}
    module = {"train": lambda: support.mixture(next(weights) % 5 + 0.2), "val": support.mixture}
    for case, options in cases.items():
        saver = SaveEverywhere(folder / "mixtures" / case)
        seen = support.of_all_ranks(fit(None, module, **options, callbacks=saver))
        results[case] = [seen]
        for path, taken in saver.saved.items():
            results[case].append(seen[:taken] + support.of_all_ranks(fit(path, module, **options)))
    trainer_with(limit_val_batches=1.0, num_sanity_val_steps=0).fit(recorder := Recorder(**module))
    return results, recorder.validated


def second_epoch(batches):
    """Its samples, up to the padding."""
    return [n for step in support.of_all_ranks(batches)[STEPS:] for n in step][:COUNT]


def run_others(folder):
    callbacks, results = L.pytorch.callbacks, {}

    def stopped(name, **options):
        """A run with Lightning's default checkpoints, and its last one."""
        saver = callbacks.ModelCheckpoint(folder / name)
        return fit(enable_checkpointing=True, callbacks=saver, **options), saver.best_model_path

    before, path = stopped("cut short", max_epochs=None, max_steps=7)
    plain = support.plain_loop()
    results["max_steps raised"] = before + fit(path, max_epochs=None, max_steps=EPOCHS * STEPS), plain
    results["max_steps lifted"] = before + fit(path), plain

    saver, failing = callbacks.OnExceptionCheckpoint(folder), Recorder(fails_at=7)
    with pytest.raises(ZeroDivisionError):
        trainer_with(enable_checkpointing=True, callbacks=saver).fit(failing)
    results["exception"] = failing.trained + fit(saver.ckpt_path), plain

    size = support.loader().batch_size
    for name, other in ("halved", size // 2), ("doubled", size * 2):
        module = {"train": partial(ty.Loader, support.table(), other, "random", 3, workers=1)}
        resumed = before + fit(path, module, max_epochs=2)
        results[name] = second_epoch(resumed), second_epoch(plain[: 2 * STEPS])

    two = {"train": lambda: [support.loader(), support.loader(indices=range(8))]}
    saver = SaveEverywhere(folder / "two")
    seen = fit(None, two, callbacks=saver)
    results["two loaders"] = (
        [fit(path, two) for path in saver.saved],
        [seen[n:] for n in saver.saved.values()],
    )

    ours = {"train": lambda: DataLoader(support.dataloader().dataset, size), "estimates": True}
    saver = SaveEverywhere(folder / "our DataLoader")
    seen = fit(None, ours, callbacks=saver)
    results["our DataLoader"] = fit(saver.folder / "batch after 7.ckpt", ours), seen[7:]

    module = StandaloneRecorder(estimates=True)
    trainer_with(standalone).fit(module, ckpt_path=path)
    results["pytorch_lightning"] = before + module.trained, plain

    _, path = stopped("foreign", module={"train": support.dataloader}, max_epochs=None, max_steps=2)
    with pytest.raises(ty.MismatchError, match="not trained with a ty.Loader"):
        fit(path, max_epochs=None, max_steps=9)
    return results


def run_evaluations():
    results = {}
    for count in 11, 16, 17:
        # Converting to float64 rebuilds each batch from its items.
        trainer = trainer_with(limit_val_batches=1.0, precision="64-true")
        module = Recorder(val=partial(support.loader, "sequential", indices=range(count)))
        (results[count],) = trainer.validate(module, verbose=False)
        results[count]["samples"] = module.validated
    module = Recorder(val=partial(support.dataloader, count=16))
    (results["DataLoader"],) = trainer_with(limit_val_batches=1.0).validate(module, verbose=False)
    results["predicted"] = torch.cat(trainer_with().predict(module, support.loader("sequential"))).tolist()
    return results


def run_tensor_parallel():
    results = {}
    for name, train in ("ours", partial(support.loader, "sequential")), ("theirs", support.dataloader):
        strategy = L.pytorch.strategies.ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
        trainer_with(strategy=strategy, max_epochs=1).fit(module := TensorParallel(train))
        results[name] = module.trained, max(module.errors)
    return results


@pytest.fixture(scope="module")
def runs(tmp_path_factory, photos):
    folder = tmp_path_factory.mktemp("lightning")
    programs = {
        "cases": partial(run_cases, folder, {case: CASES[case] for case in ON_TWO_RANKS}),
        "mixtures": partial(run_mixtures, folder, {"plain": {}}),
        "others": partial(run_others, folder),
        "evaluations": run_evaluations,
        "tensor parallel": run_tensor_parallel,
        **support.example_runs("with_lightning.py", photos, folder, killed_at=8),
    }
    return support.run_programs(2, __name__, programs), folder


@pytest.mark.parametrize("case", CASES)
def test_the_batches_are_a_plain_loops_after_any_resume(runs, case, tmp_path):
    on_two_ranks = [own["cases"] for own in runs[0] if case in ON_TWO_RANKS]
    for results in on_two_ranks or [run_cases(tmp_path, {case: CASES[case]})]:
        assert len(results[case]) >= 7
        for name, (seen, plain) in results[case].items():
            assert seen == plain, name


@pytest.mark.parametrize("case", MIXTURES)
def test_a_mixture_loses_and_repeats_nothing_after_any_resume(runs, case, tmp_path):
    results, _ = runs[0][0]["mixtures"] if case == "plain" else run_mixtures(tmp_path, {case: MIXTURES[case]})
    assert len(results[case]) >= 5
    for batches in results[case]:
        support.check_sources_in_order(batches, EPOCHS * 4 * MIXTURES[case].get("limit_train_batches", 3))


def test_each_validation_of_a_mixture_has_the_same_samples(runs):
    for own in runs[0]:
        validated = own["mixtures"][1]
        assert validated == validated[:6] * EPOCHS


@pytest.mark.parametrize(
    "case",
    [
        "max_steps raised",
        "max_steps lifted",
        "exception",
        "halved",
        "doubled",
        "two loaders",
        "our DataLoader",
        "pytorch_lightning",
    ],
)
def test_other_ways_to_stop_and_resume(runs, case):
    for own in runs[0]:
        seen, expected = own["others"][case]
        assert seen == expected


@pytest.mark.parametrize("count", [11, 16, 17])
def test_validation_counts_each_sample_once(runs, count):
    results = [own["evaluations"][count] for own in runs[0]]
    assert sorted(n for own in results for n in own["samples"]) == list(range(count))
    for own in results:
        assert own["metric"] == pytest.approx((count - 1) / 2)
        assert own["logged"] == pytest.approx((count - 1) / 2)


def test_validation_equals_a_dataloaders_where_that_needs_no_padding(runs):
    for own in runs[0]:
        assert own["evaluations"]["DataLoader"].items() <= own["evaluations"][16].items()


def test_prediction_gives_each_sample_once(runs):
    assert sorted(n for own in runs[0] for n in own["evaluations"]["predicted"]) == [
        [n] for n in range(COUNT)
    ]


def test_tensor_parallel_ranks_get_a_dataloaders_batches(runs):
    for own in runs[0]:
        (ours, error), (theirs, _) = own["tensor parallel"].values()
        assert ours == [list(range(n, min(n + 2, COUNT))) for n in range(0, COUNT, 2)]
        assert list(map(len, theirs)) == list(map(len, ours))  # Lightning's sampler shuffles them.
        assert error < 1e-5


def test_the_example_is_killed_and_resumed(runs):
    support.check_example(*runs, saved_at=6)


def test_the_callback_imports_nothing_heavy():
    program = """
import sys, tensoryard.compat.lightning._hooks
print(sorted({"torch", "numpy", "tensoryard._native"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
