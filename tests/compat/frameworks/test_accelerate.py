from functools import partial

import pytest
import torch

import tensoryard as ty
from tests.compat.frameworks import support
from tests.compat.frameworks.support import COUNT, EPOCHS, STEPS

accelerate = pytest.importorskip("accelerate")
prepare = pytest.importorskip("tensoryard.compat.accelerate").prepare
pytestmark = [pytest.mark.peers, pytest.mark.timeout(700)]

CASES = {
    "plain": {},
    "accumulation": {"accumulation": 2},
    "rebuilt": {"rebuilt": True},
    "limited": {"limit": 3},
}


def train(folder, resume=None, accumulation=1, rebuilt=False, limit=STEPS):
    """The batches, whether each ended a round of accumulation, and the batches taken by each checkpoint."""
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
    loader = prepare(accelerator, support.loader())
    validation = prepare(accelerator, support.loader())  # A twin, whose position must not be mixed up.
    seen, saved = [], {}
    if resume:
        accelerator.load_state(resume)
    for epoch in range(loader.epoch, EPOCHS):
        if rebuilt:
            loader = prepare(accelerator, support.loader())
        loader.set_epoch(epoch)
        for batch in loader:
            taken = sum(steps for _, steps in loader.state_dict()["segments"]) or STEPS
            if taken > limit:
                break
            with accelerator.accumulate():
                seen.append((support.samples(batch["x"]), accelerator.sync_gradients))
            if not resume and accelerator.sync_gradients and epoch < EPOCHS - 1:
                saved[accelerator.save_state(str(folder / str(len(seen))))] = len(seen)
                accelerator.wait_for_everyone()
        assert len(list(validation)) == STEPS
    return seen, saved


def run_cases(folder):
    results = {}
    for case, options in CASES.items():
        seen, saved = train(folder / case, **options)
        limit, every = options.get("limit", STEPS), options.get("accumulation", 1)
        syncs = [step % every == 0 or step == STEPS for step in range(1, limit + 1)]
        plain = list(zip(support.plain_loop(limit), syncs * EPOCHS))
        results[case] = {"unbroken": (seen, plain)}
        for path, taken in saved.items():
            results[case][taken] = train(folder, path, **options)[0], plain[taken:]
    return results


def gathered(accelerator, loader):
    return [n for batch in loader for n in accelerator.gather_for_metrics(batch.ids).tolist()]


def run_evaluations():
    accelerator = accelerate.Accelerator(cpu=True)
    results = {}
    for count in (COUNT, 17, 16, 1):
        loader = prepare(accelerator, support.loader("sequential", indices=range(count)))
        results[f"{count} samples"] = gathered(accelerator, loader), list(range(count))
    loader = prepare(accelerator, support.loader("sequential", drop_last=True))
    results["drop_last"] = gathered(accelerator, loader), list(range(16))
    other = ty.Loader(support.table(), 2, seed=3, world_size=1)
    other.skip(1)
    loader = prepare(accelerator, support.loader("sequential"))
    loader.load_state_dict(other.state_dict())
    results["resumed from another batch size"] = gathered(accelerator, loader), list(range(2, COUNT))
    with_peeks = []
    for batch in loader:
        next(iter(loader))
        with_peeks += accelerator.gather_for_metrics(batch.ids).tolist()
    results["with peeks"] = with_peeks, list(range(COUNT))
    return results


def run_mistakes(folder):
    accelerator = accelerate.Accelerator(cpu=True)
    loader = prepare(accelerator, support.loader())
    accelerator.save_state(str(folder))
    accelerator.wait_for_everyone()
    with pytest.raises(AttributeError, match="needs no skip_first_batches"):
        accelerator.skip_first_batches(loader, 1)
    with pytest.raises(AttributeError, match="batch_size cannot be changed"):
        loader.batch_size = 1
    with pytest.raises(TypeError, match="expected a ty.Loader"):
        prepare(accelerator, [])
    other = prepare(accelerator, support.loader("sequential"))
    with pytest.raises(ty.MismatchError, match="positions of 1 loaders, and 2 are prepared"):
        accelerator.load_state(str(folder))
    del loader
    with pytest.raises(ty.MismatchError, match="order='random'"):
        accelerator.load_state(str(folder))
    if accelerator.num_processes > 1:
        accelerator.dataloader_config.split_batches = True
        with pytest.raises(ValueError, match="split_batches"):
            prepare(accelerator, support.loader())
    accelerator.state.device = torch.device("meta")
    batch = next(iter(other))
    return batch["x"].device.type, batch.valid.device.type, batch["note"][0]


@pytest.fixture(scope="module", params=[1, 2], ids=["1 rank", "2 ranks"])
def runs(request, tmp_path_factory, photos):
    folder = tmp_path_factory.mktemp("accelerate")
    programs = {
        "cases": partial(run_cases, folder),
        "evaluations": run_evaluations,
        "mistakes": partial(run_mistakes, folder / "mistakes"),
        **support.example_runs("with_accelerate.py", photos, folder, killed_at=8),
    }
    return support.run_programs(request.param, __name__, programs), folder


@pytest.mark.parametrize("case", CASES)
def test_the_batches_are_a_plain_loops_after_any_resume(runs, case):
    for own in runs[0]:
        assert len(own["cases"][case]) >= 7
        for name, (seen, plain) in own["cases"][case].items():
            assert seen == plain, name


def test_gather_for_metrics_gives_each_sample_once(runs):
    for own in runs[0]:
        for name, (seen, expected) in own["evaluations"].items():
            assert seen == expected, name


def test_mistakes_are_named_and_batches_go_to_the_device(runs):
    assert {own["mistakes"] for own in runs[0]} == {("meta", "meta", "unused")}


def test_the_example_is_killed_and_resumed(runs):
    support.check_example(*runs, saved_at=6)
