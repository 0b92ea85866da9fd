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


def train(folder, resume=None, **options):
    args = arguments(folder, **options, save_strategy="no" if resume else "steps")
    model, loaders = Recorder(), {"train_dataset": support.loader(), "eval_dataset": support.loader()}
    trainer = Trainer(model, args, **loaders)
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


def run_evaluations(folder):
    args, results = arguments(folder), {}
    loaders = {f"n{count}": support.loader("sequential", indices=range(count)) for count in (COUNT, 17, 16)}

    def metrics(prediction):
        return {"samples": support.samples(torch.tensor(prediction.predictions))}

    trainer = Trainer(Recorder(), args, eval_dataset=loaders, compute_metrics=metrics)
    results["metrics"] = trainer.evaluate()
    results["predicted"] = trainer.predict(support.loader("sequential", id_columns=True)).predictions.tolist()
    results["dataset"] = trainer.predict([{"x": [1.0], "label": 0.0}] * 3).predictions.tolist()
    with pytest.warns(UserWarning, match="data_collator is not called"):
        Trainer(Recorder(), args, data_collator=list).predict(support.loader())
    return results


@pytest.fixture(scope="module", params=[1, 2], ids=["1 rank", "2 ranks"])
def runs(request, tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("trainer"), np.random.default_rng(0)
    documents = [{"tokens": rng.integers(256, size=100 + n, dtype=np.uint8)} for n in range(42)]
    ty.pack(documents, folder / "documents", {"tokens": ty.Array("uint8", (None,))}, workers=0)
    programs = {
        "cases": partial(run_cases, folder),
        "evaluations": partial(run_evaluations, folder),
        **support.example_runs("with_trainer.py", folder / "documents", folder, killed_at=8),
    }
    return support.run_programs(request.param, __name__, programs), folder


@pytest.mark.parametrize("case", CASES)
def test_the_batches_are_a_plain_loops_after_any_resume(runs, case):
    for own in runs[0]:
        assert len(own["cases"][case]) >= 7
        for name, (seen, plain) in own["cases"][case].items():
            assert seen == plain, name


@pytest.mark.parametrize("count", [COUNT, 17, 16])
def test_evaluation_counts_each_sample_once(runs, count):
    for own in runs[0]:
        metrics = own["evaluations"]["metrics"]
        assert metrics[f"eval_n{count}_samples"] == list(range(count))
        assert metrics[f"eval_n{count}_loss"] == pytest.approx(
            np.mean([abs(n - n * n % 7) for n in range(count)])
        )


def test_predict_takes_loaders_and_datasets(runs):
    for own in runs[0]:
        assert own["evaluations"]["predicted"] == [[n] for n in range(COUNT)]
        assert own["evaluations"]["dataset"] == [[1]] * 3


def test_the_example_is_killed_and_resumed(runs):
    support.check_example(*runs, saved_at=6)
