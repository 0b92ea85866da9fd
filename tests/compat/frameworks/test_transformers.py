import itertools
import os
import signal
import time
from functools import partial

import numpy as np
import pytest
import torch

import tensoryard as ty
from tests.compat.frameworks import support
from tests.compat.frameworks.support import COUNT, EPOCHS, STEPS

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
Trainer = pytest.importorskip("tensoryard.compat.transformers").Trainer
pytestmark = [pytest.mark.peers, pytest.mark.timeout(700)]
transformers.GPT2LMHeadModel  # noqa: B018 (Imported once, for the example's forks.)

CASES = {
    "plain": {},
    "accumulation": {"gradient_accumulation_steps": 2},
    "max_steps": {"max_steps": 12, "eval_strategy": "steps", "eval_steps": 4},
}
SIGNALLED = ["on_step_begin", "on_optimizer_step"]


class Recorder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.trained = torch.nn.Parameter(torch.ones(())), []

    def forward(self, x, labels):
        if self.training:
            self.trained.append(support.samples(x))
        return {"loss": (self.weight * x[:, 0] - labels).abs().mean(), "logits": x}


def arguments(folder, **options):
    usual = {"use_cpu": True, "disable_tqdm": True, "num_train_epochs": EPOCHS, "save_steps": 1}
    return transformers.TrainingArguments(str(folder), **usual | options)


def train(folder, resume=None, loader=support.loader, callbacks=None, **options):
    args = arguments(folder, **options, save_strategy="no" if resume else "steps")
    model, loaders = Recorder(), {"train_dataset": loader(), "eval_dataset": support.loader()}
    trainer = Trainer(model, args, callbacks=callbacks, **loaders)
    trainer.train(resume and str(resume))
    trainer.accelerator.wait_for_everyone()
    return model.trained


def run_cases(folder):
    results = {}
    for case, options in CASES.items():
        seen, every = train(folder / case, **options), options.get("gradient_accumulation_steps", 1)
        plain, updates = support.plain_loop()[: options.get("max_steps")], -(-STEPS // every)
        results[case] = {"unbroken": (seen, plain)}
        for update in range(1, 2 * updates + 1):
            taken = update // updates * STEPS + update % updates * every
            resumed = train(folder / case, folder / case / f"checkpoint-{update}", **options)
            results[case][update] = resumed, plain[taken:]
    return results


def mixture(weight):
    sources = {
        "low": (support.table().select(range(10)), weight),
        "high": (support.table().select(range(10, 19)), 1),
    }
    return ty.Loader(ty.mix(sources), support.loader().batch_size, "random", workers=1)


def run_changes(folder):
    """What a resume gives, or raises, when the run is not the one that saved."""
    arguments(folder)  # This starts the process group.
    resume = partial(train, folder, folder / "plain" / "checkpoint-2")
    size, results = support.loader().batch_size, {}

    def loader(batch_size=size, seed=3):
        return ty.Loader(support.table(), batch_size, "random", seed, workers=1)

    refused = {
        "seed": {"loader": partial(loader, seed=4)},
        "indices": {"loader": partial(support.loader, indices=range(18))},
        "samples_per_step": {"gradient_accumulation_steps": 2},
        "steps_per_epoch": {"loader": partial(support.loader, drop_last=True)},
    }
    for name, options in refused.items():
        with pytest.raises(ty.MismatchError) as caught:
            resume(**options)
        results[name] = str(caught.value)
    results["afresh"] = (
        resume(ignore_data_skip=True, restore_callback_states_from_checkpoint=True),
        support.plain_loop()[:13],
    )
    results["halved"] = resume(partial(loader, size // 2), gradient_accumulation_steps=2, num_train_epochs=1)
    results["whole"] = support.plain_loop()[2:STEPS]

    train(folder / "mixture", loader=partial(mixture, 4), num_train_epochs=2)
    for step in (2, STEPS):
        before, after = mixture(4), mixture(0.25)
        list(itertools.islice(before, step))
        after.load_state_dict(before.state_dict())
        plain = [support.samples(batch["x"]) for _ in range(after.epoch, EPOCHS) for batch in after]
        results[f"weights {step}"] = (
            train(folder, folder / "mixture" / f"checkpoint-{step}", partial(mixture, 0.25)),
            plain,
        )
    return results


class Terminate(transformers.TrainerCallback):
    """SIGTERM, as if its grace period had just ended."""

    def __init__(self, hook, step):
        self.step = step
        setattr(self, hook, self.terminate)

    def terminate(self, args, state, control, **others):
        if state.global_step == self.step and not control.should_training_stop:
            manager = signal.getsignal(signal.SIGTERM).__self__
            manager.kill_wait = 0
            signal.raise_signal(signal.SIGTERM)
            while not manager.is_checkpoint_requested:
                time.sleep(0.001)


class StopEpoch(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **others):
        control.should_epoch_stop = state.global_step == 2


def run_preemptions(folder):
    """The steps up to the checkpoint that SIGTERM brings, and those of the resumed run."""
    results = {}
    for hook, step in itertools.product(SIGNALLED, (0, 2, STEPS - 1)):
        out = folder / f"{hook} {step}"
        before = train(out, callbacks=[Terminate(hook, step)], enable_jit_checkpoint=True, save_steps=1000)
        saved = min(int(path.name.split("-")[1]) for path in out.glob("checkpoint-*"))
        results[hook, step] = before[:saved] + train(out, out / f"checkpoint-{saved}"), support.plain_loop()
    train(folder / "stopped", callbacks=[StopEpoch()], max_steps=6)
    with pytest.raises(ty.MismatchError, match="epoch that was cut short"):
        train(folder / "stopped", folder / "stopped" / "checkpoint-4")
    return results


def run_mixtures(folder):
    results = []
    for size, step in (12, 2), (12, 3), (4, 1):
        out = folder / f"mixture {size} {step}"
        before = train(out, loader=partial(support.mixture, 3, size))
        after = train(out, out / f"checkpoint-{step}", partial(support.mixture, 0.3, size))
        results += [(support.of_all_ranks(seen), size * EPOCHS) for seen in (before, before[:step] + after)]
    return results


def run_tensor_parallel(folder):
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    options = {"parallelism_config": support.tensor_parallel_config()}
    args = arguments(
        folder, per_device_train_batch_size=4 // ranks, train_sampling_strategy="sequential", **options
    )
    datasets = support.loader("sequential"), support.dataloader().dataset
    trainers = [Trainer(Recorder(), args, train_dataset=dataset) for dataset in datasets]
    return [[support.samples(batch["x"]) for batch in trainer.get_train_dataloader()] for trainer in trainers]


def doubled(samples):
    batch = transformers.default_data_collator(samples)
    return {**batch, "x": 2 * batch["x"]}


def run_evaluations(folder):
    args, results = arguments(folder), {}
    loaders = {f"n{count}": support.loader("sequential", indices=range(count)) for count in (COUNT, 17, 16)}
    loaders |= {f"p{n}": support.loader("sequential", indices=range(n), pad=True) for n in (COUNT, 17, 16)}

    def metrics(prediction):
        return {"samples": support.samples(torch.tensor(prediction.predictions))}

    trainer = Trainer(Recorder(), args, eval_dataset=loaders, compute_metrics=metrics)
    results["metrics"] = trainer.evaluate()
    results["predicted"] = trainer.predict(support.loader("sequential", id_columns=True)).predictions.tolist()
    results["dataset"] = trainer.predict([{"x": [1.0], "label": 0.0}] * 3).predictions.tolist()

    class Combined(Trainer, transformers.Seq2SeqTrainer):
        pass

    combined = Combined(Recorder(), transformers.Seq2SeqTrainingArguments(str(folder), use_cpu=True))
    results["combined"] = combined.predict(support.loader("sequential")).predictions.tolist()
    collating = Trainer(Recorder(), args, data_collator=doubled)
    datasets = support.loader("sequential"), support.dataloader().dataset
    results["collated"] = [collating.predict(dataset).predictions.tolist() for dataset in datasets]
    return results


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("trainer"), np.random.default_rng(0)
    documents = [{"tokens": rng.integers(256, size=100 + n, dtype=np.uint8)} for n in range(42)]
    ty.pack(documents, folder / "documents", {"tokens": ty.Array("uint8", (None,))}, workers=0)
    programs = {
        "cases": partial(run_cases, folder),
        "changes": partial(run_changes, folder),
        "preemptions": partial(run_preemptions, folder),
        "mixtures": partial(run_mixtures, folder),
        "tensor parallel": partial(run_tensor_parallel, folder),
        "evaluations": partial(run_evaluations, folder),
        **support.example_runs("with_trainer.py", folder / "documents", folder, killed_at=8),
    }
    return support.run_programs(2, __name__, programs), folder


@pytest.mark.parametrize("case", CASES)
def test_the_batches_are_a_plain_loops_after_any_resume(runs, case):
    for own in runs[0]:
        assert len(own["cases"][case]) >= 7
        for name, (seen, plain) in own["cases"][case].items():
            assert seen == plain, name


@pytest.mark.parametrize("changed", ["seed", "indices", "samples_per_step", "steps_per_epoch"])
def test_a_resume_that_would_lose_its_place_is_refused(runs, changed):
    for own in runs[0]:
        assert f"has {changed}=" in own["changes"][changed]
        assert "ignore_data_skip=True" in own["changes"][changed]


@pytest.mark.parametrize("case", ["afresh", "weights 2", f"weights {STEPS}"])
def test_a_resume_may_start_afresh_or_change_a_mixtures_weights(runs, case):
    for own in runs[0]:
        seen, plain = own["changes"][case]
        assert seen == plain


def test_a_resume_may_trade_batch_size_for_accumulation(runs):
    halved, whole = (
        {n for own in runs[0] for batch in own["changes"][name] for n in batch}
        for name in ("halved", "whole")
    )
    assert halved == whole and len(whole) >= COUNT - 2 * support.GLOBAL_BATCH  # More with the padding.


def test_a_checkpoint_on_sigterm_is_exact(runs):
    for own in runs[0]:
        for name, (seen, plain) in own["preemptions"].items():
            assert seen == plain, name


def test_a_mixture_loses_and_repeats_nothing(runs):
    for batches, count in runs[0][0]["mixtures"]:
        support.check_sources_in_order(batches, count)


def test_tensor_parallel_ranks_get_a_dataloaders_batches(runs):
    for own in runs[0]:
        ours, theirs = own["tensor parallel"]
        assert ours == theirs and [n for batch in ours for n in batch] == list(range(COUNT))


def test_a_data_collator_is_used(runs):
    for own in runs[0]:
        ours, theirs = own["evaluations"]["collated"]
        assert ours == theirs == [[2 * n] for n in range(COUNT)]


def test_an_old_transformers_is_refused_at_once(monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "get_resumed_dataloader")
    with pytest.raises(ImportError, match="transformers>=5.25.1"):
        Trainer(Recorder(), train_dataset=support.loader())


@pytest.mark.parametrize("kind", ["n", "p"], ids=["uneven", "padded"])
@pytest.mark.parametrize("count", [COUNT, 17, 16])
def test_evaluation_counts_each_sample_once(runs, count, kind):
    for own in runs[0]:
        metrics = own["evaluations"]["metrics"]
        assert metrics[f"eval_{kind}{count}_samples"] == list(range(count))
        assert metrics[f"eval_{kind}{count}_loss"] == pytest.approx(
            np.mean([abs(n - n * n % 7) for n in range(count)])
        )


def test_predict_takes_loaders_and_datasets(runs):
    for own in runs[0]:
        assert own["evaluations"]["predicted"] == [[n] for n in range(COUNT)]
        assert own["evaluations"]["combined"] == own["evaluations"]["predicted"]
        assert own["evaluations"]["dataset"] == [[1]] * 3


def test_the_example_is_killed_and_resumed(runs):
    support.check_example(*runs, saved_at=6)
