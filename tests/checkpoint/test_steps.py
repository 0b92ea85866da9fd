"""Checkpoints: a folder of steps."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import tensoryard as ty
from tensoryard.checkpoint._folders import listed_steps
from tensoryard.format._manifest import manifest_name
from tensoryard.storage import open_storage
from tests.checkpoint.support import assert_same, data_parts, flipped, rewrite, state_at
from tests.launch import run_ranks


def saved(location, *steps, keep=None):
    checkpoints = ty.Checkpoints(location, keep=keep)
    for step in steps:
        checkpoints.save(step, state_at(step))
    checkpoints.wait()
    return checkpoints


def steps_in(location):
    return listed_steps(open_storage(location))


def test_an_empty_folder_restores_nothing(location):
    checkpoints, state = ty.Checkpoints(location), state_at(1)
    assert checkpoints.latest() is None and checkpoints.restore(state) is None
    assert_same(state, state_at(1))
    with pytest.raises(FileNotFoundError, match="no step 4"):
        checkpoints.restore(state, step=4)


def test_a_single_checkpoint_is_not_mistaken_for_an_empty_folder(location):
    ty.save(state_at(1), location)
    with pytest.raises(ty.MismatchError, match="not a folder of steps"):
        ty.Checkpoints(location).restore(state_at(0))


def test_only_the_newest_steps_are_kept(location):
    saved(location, 0, 9, 10, 10**9, keep=3)
    assert steps_in(location) == [9, 10, 10**9]
    checkpoints, state = ty.Checkpoints(location), state_at(1)
    assert checkpoints.latest() == checkpoints.restore(state) == 10**9
    assert checkpoints.restore(state, step=9) == 9
    assert_same(state, state_at(9))
    assert_same(ty.load(f"{location}/step-00000010"), state_at(10))
    with pytest.raises(FileNotFoundError, match="holds steps.*step-1000000000"):
        ty.load(location)


def test_the_latest_step_may_be_saved_again_but_no_earlier_one(location):
    checkpoints = saved(location, 1, 5)
    checkpoints.save(5, state_at(50))
    for late in (checkpoints, ty.Checkpoints(location)):
        with pytest.raises(ValueError, match="step 4.*holds step 5"):
            late.save(4, state_at(4))
    state = state_at(0)
    assert checkpoints.restore(state) == 5
    assert_same(state, state_at(50))


def test_a_step_from_another_job_is_noticed(location):
    checkpoints = saved(location, 1)
    saved(location, 9)
    checkpoints.save(2, state_at(2))
    with pytest.raises(ValueError, match="holds step 9"):
        checkpoints.wait()


def test_saving_after_going_back_leaves_no_later_step(location):
    checkpoints = saved(location, 1, 2, 6, 7)
    assert checkpoints.restore(state_at(0), step=2) == 2
    assert steps_in(location) == [1, 2, 6, 7]
    with pytest.raises(ValueError, match="cannot save step 1"):
        checkpoints.save(1, state_at(1))
    checkpoints.save(4, state_at(4))
    assert checkpoints.latest() == 4 and steps_in(location) == [1, 2, 4]
    with pytest.raises(ValueError, match="cannot save step 3"):
        checkpoints.save(3, state_at(3))


@pytest.mark.parametrize("file", ["part", "manifest"])
def test_a_damaged_step_names_an_older_one_that_is_whole(location, file):
    saved(location, 1, 2, 3)
    for step in (2, 3):
        path = f"{location}/step-0000000{step}"
        rewrite(
            path, name := data_parts(path)[0]["name"] if file == "part" else manifest_name(1), flipped(-30)
        )
    checkpoints, state = ty.Checkpoints(location), state_at(0)
    with pytest.raises(ty.CorruptError, match=rf"{name}.*restore\(state, step=1\)"):
        checkpoints.restore(state)
    assert checkpoints.restore(state, step=1) == 1
    checkpoints.save(2, state_at(20))
    assert checkpoints.restore(state) == 2 and steps_in(location) == [1, 2]
    assert_same(state, state_at(20))


def test_retention_leaves_other_peoples_files(location):
    checkpoints = saved(location, 1, keep=1)
    theirs = [(location, "step-notes"), (f"{location}/step-00000001", "scores.json")]
    for folder, name in theirs:
        open_storage(folder).write(name, [b"mine"], 4)
    with ty.TableWriter(f"{location}/step-00000000", {"x": ty.Array("int64")}) as writer:
        writer.put({"x": 1})
    for step in (2, 3):
        checkpoints.save(step, state_at(step))
    assert checkpoints.latest() == 3
    assert open_storage(f"{location}/step-00000001").names() == ["scores.json"]
    assert open_storage(location).read("step-notes") == b"mine"
    assert len(ty.open(f"{location}/step-00000000")) == 1


def test_a_linked_step_is_never_changed(tmp_path):
    saved(tmp_path / "a", 3)
    (tmp_path / "b").mkdir()
    (tmp_path / "b/step-00000003").symlink_to(tmp_path / "a/step-00000003")
    assert ty.Checkpoints(tmp_path / "b").restore(state_at(0)) == 3
    checkpoints = ty.Checkpoints(tmp_path / "b", keep=1)
    checkpoints.restore(state_at(0))
    checkpoints.save(3, state_at(30))
    with pytest.raises(ValueError, match="is a link"):
        checkpoints.wait()
    saved(tmp_path / "b", 4, keep=1)
    assert steps_in(tmp_path / "b") == [4]
    assert_same(ty.load(tmp_path / "a/step-00000003"), state_at(3))


def test_a_file_is_not_a_checkpoint(tmp_path):
    (tmp_path / "notes.txt").write_text("Step 3 was the best.")
    for into in (None, {}):
        with pytest.raises(ty.MismatchError, match="notes.txt is neither a checkpoint's folder.*torch.load"):
            ty.load(tmp_path / "notes.txt", into=into)


def test_bad_arguments(location):
    for options in ({"keep": 0}, {"timeout": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            ty.Checkpoints(location, **options)
    with pytest.raises(ValueError, match="0 or more"):
        ty.Checkpoints(location).save(-1, {})
    with pytest.raises(TypeError):
        ty.Checkpoints(location).save(1.5, {})


def disagreeing(rank, location):
    checkpoints = saved(location, 1, 2)
    checkpoints.save(3 + rank, state_at(3))
    with pytest.raises((ty.MismatchError, ty.PeerError), match="step 4 while rank 0 is in .* step 3"):
        checkpoints.wait()
    # Only the first rank's view of the folder counts.
    assert ty.Checkpoints(location if rank == 0 else f"{location}/elsewhere").latest() == 2
    heard = []
    for step in (2, 2, 2):  # The rank with the bad value hears of it one call before the other.
        try:
            checkpoints.save(step, {"step": object()} if rank == 1 and not heard else state_at(step))
        except ty.Error as error:
            heard.append(type(error))
    assert heard == [ty.SchemaError if rank else ty.PeerError]
    checkpoints.save(3, {"own": torch.full((9000,), rank)})
    checkpoints.wait()
    if rank == 0:
        rewrite(path := f"{location}/step-00000003", data_parts(path)[1]["name"], flipped(5000))
    dist.barrier()
    with pytest.raises(ty.CorruptError, match="step 2 is whole"):  # Also where nothing damaged is read.
        checkpoints.restore({"own": None})


def test_ranks_agree_on_the_step(location):
    run_ranks(disagreeing, 2, location)


def training(rank, table, folder, stop):
    torch.manual_seed(rank)
    layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 18)
    loader = ty.Loader(table, 4, order="random", seed=1)
    state = {
        "model": model,
        "optim": optimizer,
        "lr": schedule,
        "loader": loader,
        "rng": ty.RandomState(),
    }
    checkpoints = ty.Checkpoints(folder, keep=1)
    step, seen = checkpoints.restore(state) or 0, []
    while step < stop:
        for batch in loader:
            optimizer.zero_grad()
            model(batch["x"]).square().mean().backward()
            optimizer.step()
            schedule.step()
            seen.append(batch.ids.tolist())
            if (step := step + 1) % 4 == 0:
                checkpoints.save(step, state)
            if step == stop:
                break
    checkpoints.wait()
    return seen, layers.state_dict()


def broken_and_unbroken(rank, table, folder):
    all_seen, weights = training(rank, table, f"{folder}/unbroken", 18)
    training(rank, table, f"{folder}/broken", 10)  # Two steps past a checkpoint in the middle of an epoch.
    seen, resumed = training(rank, table, f"{folder}/broken", 18)
    assert seen == all_seen[8:]
    assert_same(resumed, weights)


def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(location):
    with ty.TableWriter(f"{location}/data", {"x": ty.Array("float32", (4,))}) as writer:
        writer.put_batch({"x": torch.randn(48, 4)})
    run_ranks(broken_and_unbroken, 2, f"{location}/data", location)
