"""Saves that link what has not changed, and saves that reuse their plan."""

import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tensoryard as ty
from tensoryard.checkpoint.save import Increment, _chunk_writer, _plan_cache
from tensoryard.storage import open_storage
from tests.checkpoint.support import assert_same, data_parts, flipped, leftovers, rewrite
from tests.launch import run_ranks


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(_chunk_writer, "PART_BYTES", 100_000)
    monkeypatch.setattr(Increment, "chunk_bytes", 20_000)


def lora(step):
    """The first step's first part holds both frozen and trained tensors."""
    state = {"step": step}
    for layer in range(6):
        state[f"base{layer}"] = torch.arange(10_000.0) + layer * 10_000
        state[f"adapter{layer}"] = torch.full((100,), step + layer / 8)
    return state


def save(location, step, state, **options):
    """Returns the bytes of tensors that were written, and not linked."""
    checkpoints = ty.Checkpoints(location, incremental=True, **options)
    if checkpoints.latest() == step:
        checkpoints.restore(dict.fromkeys(state))
    checkpoints.save(step, state)
    checkpoints.wait()
    path = f"{location}/step-{step:08d}"
    assert leftovers(path) == []
    return sum(part["data_size"] for part in data_parts(path) if part["name"].count("-") == 2)


def test_only_what_changed_is_written(location):
    assert [save(location, step, lora(step), keep=1) for step in range(3)] == [242_400, 2400, 2400]
    assert_same(ty.load(f"{location}/step-00000002"), lora(2))
    state = lora(2)
    state["base3"].numpy()[7] += 1  # Unseen by torch's version counter.
    assert save(location, 2, state) == 20_000
    assert_same(ty.load(f"{location}/step-00000002"), state)


def test_a_part_that_is_mostly_stale_is_not_kept_alive(location):
    save(location, 1, lora(1))
    assert save(location, 2, {"base0": lora(1)["base0"]}) == 40_000


def test_files_do_not_pile_up_when_another_tensor_changes_at_each_save(tmp_path):
    state, counts = {str(n): torch.full((100,), float(n)) for n in range(60)}, []
    with mock.patch("os.fsync"):
        for step in range(30):
            state[str(step)] += 0.5
            save(tmp_path, step, state, keep=1)
            counts.append(len(data_parts(tmp_path / f"step-{step:08d}")))
    assert max(counts) <= 9
    assert_same(ty.load(tmp_path / "step-00000029"), state)


def test_equal_bytes_under_another_key_or_dtype(location):
    odd = torch.arange(3, dtype=torch.uint8)
    save(location, 1, {"odd": odd, "bytes": (words := torch.arange(500)).view(torch.uint8)})
    save(location, 2, state := {"words": words, "moved": words.view(torch.uint8).clone(), "odd": odd})
    assert_same(ty.load(f"{location}/step-00000002"), state)


def test_each_step_can_be_copied_or_deleted_by_itself(tmp_path):
    save(tmp_path, 1, lora(1)), save(tmp_path, 2, lora(2))
    links = [
        (tmp_path / "step-00000002" / part["name"]).stat().st_nlink
        for part in data_parts(tmp_path / "step-00000002")
    ]
    assert links == [2, 2, 2, 1]
    shutil.copytree(tmp_path / "step-00000002", tmp_path / "copy")
    shutil.rmtree(tmp_path / "step-00000001")
    for name in ("copy", "step-00000002"):
        assert_same(ty.load(tmp_path / name), lora(2))


@pytest.mark.parametrize("damage", ["flipped", "cut", "missing", "index"])
def test_damaged_bytes_are_never_linked(location, damage):
    save(location, 1, lora(1))
    name = data_parts(first := f"{location}/step-00000001")[1]["name"]
    if damage == "missing":
        open_storage(first).delete(name)
    else:
        name = name[:32] + "-000001.safetensors" if damage == "index" else name
        rewrite(first, name, (lambda data: data[:-1]) if damage == "cut" else flipped(-100))
    with pytest.warns(UserWarning, match=name):
        assert save(location, 2, lora(2)) == (242_400 if damage == "index" else 102_400)
    assert_same(ty.load(f"{location}/step-00000002"), lora(2))


def on_ranks(rank, folder):
    _chunk_writer.PART_BYTES, Increment.chunk_bytes = 100_000, 20_000
    for step in range(3):
        # The ranks' own values grow by turns, which hands the shared tensors to other writers.
        written = save(
            folder, step, {**lora(step), "own": torch.full((300 * ((rank + step) % 2) + 1,), step + rank / 2)}
        )
        assert step == 0 or written == 2400 + 4 * 302
        state = {**lora(9), "own": None}
        assert ty.Checkpoints(folder).restore(state) == step
        assert state.pop("own")[0] == step + rank / 2
        assert_same(state, lora(step))
    # A plan holds for as long as the same ranks agree on each value.
    cases = [(0, 0, 1), (1, 1, 0), (1, 1 + rank, 1), (2, 5 * rank, 0), (rank, rank, 1), (4, 4, 1)]
    for number, value, plans in cases:
        state = {"number": number, "tensor": torch.full((9,), value)}
        with mock.patch.object(_plan_cache, "make_plan", wraps=_plan_cache.make_plan) as make_plan:
            ty.save(state, f"{folder}/one")
        assert make_plan.call_count == (plans if rank == 0 else 0)
        ty.load(f"{folder}/one", into=(found := dict.fromkeys(state)))
        assert_same(found, state)
        dist.barrier()


def test_ranks_share_links_and_reuse_plans(location):
    run_ranks(on_ranks, 2, location)
