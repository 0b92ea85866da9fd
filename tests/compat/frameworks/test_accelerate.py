import subprocess
import sys
from functools import partial

import pytest
import torch

import tensoryard as ty
from tests.compat.frameworks import support
from tests.compat.frameworks.support import COUNT, EPOCHS, STEPS

accelerate = pytest.importorskip("accelerate")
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
    loader = accelerator.prepare(support.loader())
    validation = accelerator.prepare(support.loader())  # A twin, whose position must not be mixed up.
    seen, saved = [], {}
    if resume:
        accelerator.load_state(resume)
    for epoch in range(loader.epoch, EPOCHS):
        if rebuilt:
            loader = accelerator.prepare(support.loader())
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
    return [n for batch in loader for n in support.samples(accelerator.gather_for_metrics(batch["x"]))]


def run_evaluations():
    accelerator = accelerate.Accelerator(cpu=True)
    results = {}
    for count in COUNT, 17, 16, 11:
        loader = accelerator.prepare(support.loader("sequential", indices=range(count)))
        theirs = accelerator.prepare(support.dataloader(count=count))
        results[f"{count} samples"] = gathered(accelerator, loader), gathered(accelerator, theirs)
        at_the_end = accelerator.gather_for_metrics(torch.cat([batch["x"] for batch in loader]))
        results[f"{count} after the loop"] = sorted(support.samples(at_the_end)), list(range(count))
        total = accelerator.reduce(sum(batch["x"].sum() for batch in loader))
        results[f"sum of {count}"] = total.item(), sum(range(count))
    pairs = [accelerator.gather({"odd": batch["x"] % 2 == 1, "sum": batch["x"].sum()}) for batch in loader]
    odd = torch.cat([pair["odd"] for pair in pairs])
    results["nested"] = (
        (odd.dtype, int(odd.sum()), sum(sum(p["sum"].flatten()) for p in pairs)),
        (torch.bool, 5, 55),
    )
    notes = [note for batch in loader for note in accelerator.gather_for_metrics(batch["note"])]
    results["objects"] = notes, ["unused"] * 11
    for count in COUNT, 18, 1:
        loader = accelerator.prepare(support.loader("sequential", indices=range(count), pad=True))
        results[f"{count} padded"] = gathered(accelerator, loader), list(range(count))
    results["random"] = (
        sorted(gathered(accelerator, accelerator.prepare(support.loader()))),
        list(range(COUNT)),
    )
    loader = accelerator.prepare(support.loader("sequential", drop_last=True))
    results["drop_last"] = gathered(accelerator, loader), list(range(16))
    other = ty.Loader(support.table(), 2, seed=3, world_size=1)
    other.skip(1)
    loader = accelerator.prepare(support.loader("sequential"))
    loader.load_state_dict(other.state_dict())
    results["resumed from another batch size"] = gathered(accelerator, loader), list(range(2, COUNT))
    with_peeks = []
    for batch in loader:
        next(iter(loader))
        with_peeks += accelerator.gather_for_metrics(batch.ids).tolist()
    results["with peeks"] = with_peeks, list(range(COUNT))
    return results


def run_mixture(folder):
    """Left after two steps each time, saved, and resumed with other weights."""
    seen = []
    for weight in 1, 5, 0.2:
        accelerator = accelerate.Accelerator(cpu=True)
        loader = accelerator.prepare(support.mixture(weight))
        if seen:
            accelerator.load_state(str(folder))
        for _ in range(2):
            seen += [support.samples(batch["x"]) for _, batch in zip(range(2), loader)]
        accelerator.save_state(str(folder))
        accelerator.wait_for_everyone()
    return support.of_all_ranks(seen)


def run_tensor_parallel():
    accelerator = accelerate.Accelerator(cpu=True, parallelism_config=support.tensor_parallel_config())
    if (ranks := accelerator.num_processes) > 1:
        with pytest.raises(ValueError, match="leaves 1 data-parallel ranks"):
            accelerator.prepare(support.loader(rank=accelerator.process_index, world_size=ranks))
    loaders = accelerator.prepare(support.loader("sequential"), support.dataloader())
    return [[support.samples(batch["x"]) for batch in loader] for loader in loaders]


def run_mistakes(folder):
    from tensoryard.compat.accelerate import prepare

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
        "mixture": partial(run_mixture, folder / "mixture"),
        "tensor parallel": run_tensor_parallel,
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


def test_a_mixture_loses_and_repeats_nothing(runs):
    support.check_sources_in_order(runs[0][0]["mixture"], 4 * len(runs[0][0]["mixture"]))
    assert len(runs[0][0]["mixture"]) >= 9


def test_tensor_parallel_ranks_get_a_dataloaders_batches(runs):
    for own in runs[0]:
        ours, theirs = own["tensor parallel"]
        assert ours == theirs and [n for batch in ours for n in batch] == list(range(COUNT))


def test_mistakes_are_named_and_batches_go_to_the_device(runs):
    assert {own["mistakes"] for own in runs[0]} == {("meta", "meta", "unused")}


def test_the_example_is_killed_and_resumed(runs):
    support.check_example(*runs, saved_at=6)


def test_accelerate_may_be_imported_after_the_loader_is_made():
    program = """
import tensoryard as ty
loader = ty.Loader(ty.pack([{"x": 1}], None, workers=0), 1)
from accelerate import Accelerator
print(type(Accelerator(cpu=True).prepare(loader)).__name__)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "PreparedLoader"
