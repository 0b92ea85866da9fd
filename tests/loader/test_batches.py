import os
import pickle
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map

import tensoryard as ty
from tensoryard.runtime import BufferPool
from tests.launch import run_alone
from tests.samples import encoded, images, numbers, picture, same, table_of
from tests.support import flip_bit, memory_mb


def of_every_type(count, path=None):
    schema = {
        "image": ty.Image(size=(8, 6)),
        "row": ty.Array("bfloat16", (3,)),
        "boxes": ty.Array("float32", (None, 4)),
        "name": ty.Text(),
        "meta": ty.Json(),
    }
    rows = [(picture(8, 6, i), [i, 0, 1], np.ones((i % 3, 4)), str(i), [i]) for i in range(count)]
    return table_of(schema, list(zip(*rows)), path)


@pytest.mark.parametrize("workers", [0, 3])
def test_a_batch_is_what_take_gives(location, small_parts, workers):
    table = of_every_type(200, location)
    for batch in ty.Loader(location, 7, "quasi_random", workers=workers):
        assert same(dict(batch), table.take(batch.ids))
        assert batch["image"].is_contiguous(memory_format=torch.channels_last)
        assert (batch.ids.dtype, batch.valid.dtype) == (torch.int64, torch.bool)
    assert list(next(iter(ty.Loader(table, 2, fields=["name", "row"])))) == ["name", "row"]


@pytest.mark.parametrize(
    "keep", [lambda x: x, lambda x: x[1:], lambda x: x.numpy()[:, 5], lambda x: x.T.detach()]
)
def test_what_is_kept_of_a_batch_is_never_overwritten(keep):
    table = table_of({"x": ty.Array("int32", (8_192,))}, [np.arange(600)[:, None].repeat(8_192, 1)])
    loader = ty.Loader(table, 4, "random", workers=2)
    kept = [(keep(batch["x"]), keep(batch["x"].clone())) for _ in range(2) for batch in loader]
    assert all((ours == clone).all() for ours, clone in kept)


def test_changing_one_batch_leaves_the_others_and_their_gradients_alone():
    table = table_of({"x": ty.Array("float32")}, [range(64)])
    *_, first, second = ty.Loader(table, 2)
    loss = (torch.ones(2, requires_grad=True) * first["x"]).sum()
    second["x"].zero_()
    loss.backward()
    assert (first["x"].tolist(), table[63]["x"]) == ([60, 61], 63)


def test_copies_and_tree_maps_keep_the_ids():
    (batch,) = ty.Loader(numbers(2), 2)
    for other in batch.copy(), pickle.loads(pickle.dumps(batch)), tree_map(torch.Tensor.float, batch):
        assert (other["x"].tolist(), other.ids.tolist(), other.valid.tolist()) == ([0, 1], [0, 1], [True] * 2)


def test_light_columns_stay_with_their_images():
    table = table_of(
        {"n": ty.Array("int64"), "image": ty.Image(), "name": ty.Text()},
        [range(300), [np.full((4, 5, 3), n % 256, np.uint8) for n in range(300)], list(map(str, range(300)))],
    )
    for batch in ty.Loader(table, 7, "random", transforms={"image": [ty.RandomCrop(2)]}):
        assert list(batch) == ["n", "image", "name"] and batch["name"] == list(map(str, batch.ids.tolist()))
        assert torch.equal(batch["n"], batch.ids) and (batch["image"][:, 0, 0, 0] == batch.ids % 256).all()


@pytest.mark.parametrize("memory, chunk", [(1 << 40, 128), (1 << 30, 84), (1 << 20, 4)])
def test_many_workers_make_larger_chunks_if_the_memory_allows(memory, chunk, monkeypatch, tmp_path):
    monkeypatch.setattr("tensoryard.loader._plan._CHUNK_BYTES", 1)
    monkeypatch.setattr("tensoryard.loader._loader.usable_memory", lambda: memory)
    images([encoded(picture(4, 4, seed), "PNG") for seed in range(4)] * 200, tmp_path)
    steps = {"image": [ty.RandomResizedCrop(64), ty.RandomHorizontalFlip()]}
    alone = list(ty.Loader(tmp_path, 4, "random", transforms=steps, workers=0))
    sizes, take = [], BufferPool.take
    monkeypatch.setattr(BufferPool, "take", lambda pool, size: sizes.append(size) or take(pool, size))
    many = list(ty.Loader(tmp_path, 4, "random", transforms=steps, workers=32))
    assert all(np.array_equal(a["image"], b["image"]) for a, b in zip(alone, many, strict=True))
    assert max(sizes) == chunk * 3 * 64 * 64


def abandon_iterators(path):
    loader = ty.Loader(path, 8, "random", workers=2, transforms={"image": [ty.Resize((64, 64))]})

    def use():
        return threading.active_count(), len(os.listdir("/proc/self/fd")), memory_mb("RssAnon")

    uses = []
    for count in (50, 1_000):
        for _ in range(count):
            next(iter(loader))
        uses.append(use())
    return uses


def test_abandoned_iterators_leave_nothing(tmp_path):
    images([encoded(picture(16, 16))] * 64, tmp_path)
    before, after = run_alone(abandon_iterators, tmp_path)
    assert before[:2] == after[:2] and after[2] - before[2] < 20


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("error", [KeyError("mine"), SystemExit("mine"), StopIteration()])
def test_a_transforms_exception_reaches_the_caller_and_skips_nothing(workers, error):
    failures = [error]

    def fail_once(x):
        if x == 5 and failures:
            raise failures.pop()
        return x

    loader = ty.Loader(numbers(8), 2, workers=workers, processes=0, transforms={"x": [fail_once]})
    batches, seen = iter(loader), []
    with pytest.raises(RuntimeError if isinstance(error, StopIteration) else type(error)):
        for batch in batches:
            seen += batch["x"].tolist()
    with pytest.raises(RuntimeError, match="has failed"):
        next(batches)
    loader.load_state_dict(loader.state_dict())
    assert seen + [x for batch in loader for x in batch["x"].tolist()] == list(range(8))


def test_damage_reaches_the_caller(tmp_path):
    numbers(10_000, tmp_path)
    flip_bit(next(tmp_path.glob("*.safetensors")), 50_000)
    with pytest.raises(ty.CorruptError):
        list(ty.Loader(tmp_path, 64, "random"))


STUCK_AND_BUSY = """
import signal, time, numpy as np, tensoryard as ty
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it ignored.
writer = ty.TableWriter(None, {"x": ty.Image()})
writer.put_batch([[np.zeros((500, 500, 3), np.uint8)] * 4])
table = writer.close()
steps = [lambda x: [x.neg() for _ in range(20)][0]] * 999
busy = iter(ty.Loader(table, 2, indices=[0] * 999, workers=4, processes=0, transforms={"x": steps}))
stuck = iter(ty.Loader(table, 1, processes=0, transforms={"x": [lambda x: time.sleep(999)]}))
print(flush=True)
"""


@pytest.mark.parametrize("interrupted", [False, True])
def test_exit_and_ctrl_c_never_hang(interrupted):
    script = STUCK_AND_BUSY + ("next(stuck)" if interrupted else "")
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as job:
        job.stdout.readline()
        if interrupted:
            job.send_signal(signal.SIGINT)
        assert job.wait(60) == (-signal.SIGINT if interrupted else 0), job.stderr.read()


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_tensor_of_a_batch_goes_to_the_device(device):
    table = of_every_type(100)
    for host, batch in zip(ty.Loader(table, 3), list(ty.Loader(table, 3, device=device)), strict=True):
        ours, theirs = ([b["image"], b["row"], *b["boxes"], b.ids, b.valid] for b in (batch, host))
        assert [(t.device.type, t.shape) for t in ours] == [(device, t.shape) for t in theirs]
        assert batch["image"].is_contiguous(memory_format=torch.channels_last)
        assert batch["name"] == host["name"]
        assert device == "meta" or same([tensor.cpu() for tensor in ours], theirs)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"batch_size": 1.5}, ValueError, "batch_size"),
        ({"order": "shuffle"}, ValueError, "quasi_random"),
        ({"indices": [3]}, IndexError, "record 3"),
        ({"indices": [-1]}, IndexError, "record -1"),
        ({"fields": ["y"]}, ValueError, "no field 'y'"),
        ({"transforms": {"y": []}}, ValueError, "'y'"),
        ({"transforms": [ty.Resize(2)]}, TypeError, "field names"),
        ({"transforms": {"x": [ty.RandomHorizontalFlip]}}, TypeError, "call it"),
        ({"rank": 2, "world_size": 2}, ValueError, "below"),
        ({"rank": 1}, ValueError, "both"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, error, cause):
    with pytest.raises(error, match=cause):
        ty.Loader(numbers(3), **{"batch_size": 1, **options})


def test_a_launcher_without_a_process_group_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="WORLD_SIZE is 2"):
        ty.Loader(numbers(3), 1)
    assert len(ty.Loader(numbers(4), 1, rank=1, world_size=2)) == 2


@pytest.mark.parametrize(
    ("steps", "gibibytes", "local_ranks", "workers"),
    [
        ([ty.RandomResizedCrop(224)], 512, 1, 100),
        ([ty.RandomResizedCrop(224)], 512, 8, 12),
        ([ty.RandomResizedCrop(224)], 32, 1, 55),
        ([ty.RandomResizedCrop(224)], 1, 1, 16),
        ([ty.RandomResizedCrop(224), torch.neg], 512, 1, 16),
        (None, 512, 1, 16),
    ],
)
def test_default_workers_use_many_cores_for_images_that_fit(
    steps, gibibytes, local_ranks, workers, monkeypatch
):
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(100))
    monkeypatch.setattr("tensoryard.runtime._machine._cpu_quotas", lambda root: [])
    monkeypatch.setattr("tensoryard.loader._loader.usable_memory", lambda: gibibytes << 30)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(local_ranks))
    table = images([encoded(picture(8, 8, 0))]) if steps else numbers(1)
    assert ty.Loader(table, 128, transforms=steps and {"image": steps}).workers == workers


def test_the_work_grows_no_faster_than_the_number_of_fields():
    def lines_run(count):
        def trace(frame, *_):
            # What the shared buffers cost depends on the loaders that came before.
            name = frame.f_globals.get("__name__", "")
            lines[0] += name.startswith("tensoryard.") and not name.endswith("_buffers")
            return trace

        table, lines = table_of({f"f{n}": ty.Array("int64") for n in range(count)}, [range(2)] * count), [0]
        sys.settrace(trace)
        try:
            (batch,) = ty.Loader(table, 2, workers=0)
        finally:
            sys.settrace(None)
        assert len(batch) == count
        return lines[0]

    lines_run(1)  # Imports and caches.
    assert lines_run(800) < 4.4 * lines_run(200)


@pytest.mark.parametrize("options", [{"workers": 2}, {"processes": 1}])
def test_the_buffers_of_a_dropped_list_are_freed_when_an_epoch_ends(monkeypatch, options):
    monkeypatch.setattr("tensoryard.loader._loader._pools", {})
    monkeypatch.setattr("tensoryard.loader._plan._CHUNK_STEPS", 1)
    table = images([encoded(picture(16, 16))] * 50)
    loader = ty.Loader(table, 1, transforms={"image": [ty.Resize((256, 256))]}, **options)
    list(loader)
    assert len(loader._pool._idle) > 40
    assert sum(1 for _ in loader) == 50
    assert 0 < len(loader._pool._idle) <= 15
