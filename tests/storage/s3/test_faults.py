"""Faults between us and S3 are retried or reported, and never give wrong data."""

import itertools

import numpy as np
import pytest
import torch

import tensoryard as ty
from tensoryard.storage import open_storage
from tests.checkpoint.save import test_faults as saves
from tests.checkpoint.support import leftovers
from tests.samples import table_of

SCHEMA = {"x": ty.Array("int64", (64,))}
ROWS = np.arange(64_000).reshape(-1, 64)


def once_for_each(fault, methods=("GET", "HEAD", "PUT", "POST", "DELETE")):
    """Spoil every other request of each kind and path."""
    counts = {}

    def decide(method, path):
        counts[method, path] = counts.get((method, path), 0) + 1
        return fault if method in methods and counts[method, path] % 2 else None

    return decide


def rows_of(location):
    batches = list(ty.Loader(location, 100, "quasi_random", workers=1))
    return torch.cat([batch["x"] for batch in batches])[torch.cat([batch.ids for batch in batches]).argsort()]


@pytest.mark.parametrize("fault", [503, "drop", "lose reply", "reset", "reset reply"])
def test_passing_faults_are_retried(location, proxy, small_parts, fault):
    proxy.fault = once_for_each(fault)
    table_of(SCHEMA, [ROWS], location).verify()
    assert np.array_equal(rows_of(location), ROWS)
    for _ in range(2):
        ty.save({"x": ROWS}, location + "/state")
    assert leftovers(location + "/state") == []
    assert np.array_equal(ty.load(location + "/state")["x"], ROWS)


@pytest.mark.parametrize("fault", [503, "drop", "reset"])
def test_a_multipart_upload_is_retried(location, proxy, fault):
    data, storage = np.random.default_rng(0).bytes(9 << 20), open_storage(location)
    proxy.fault = once_for_each(fault, ("PUT", "POST"))
    storage.write("large", [data], len(data))
    assert storage.read("large") == data


def test_short_bodies_are_fetched_again(location, proxy):
    table_of(SCHEMA, [ROWS], location)
    proxy.fault = once_for_each("short", ("GET",))
    assert np.array_equal(rows_of(location), ROWS)


@pytest.mark.parametrize(
    "fault, error, cause",
    [
        (503, OSError, "503"),
        ("drop", OSError, "network"),
        ("short", OSError, "failed"),
        ("flip", ty.CorruptError, ""),
    ],
)
def test_lasting_faults_are_reported_and_the_loader_can_go_on_after_them(
    location, proxy, fault, error, cause
):
    table_of(SCHEMA, [ROWS], location)
    loader = ty.Loader(location, 1000, workers=1)
    proxy.fault = lambda method, path: fault
    with pytest.raises(error, match=f"{cause}.*safetensors"):
        next(iter(loader))
    proxy.fault = lambda method, path: None
    loader.load_state_dict(loader.state_dict())
    assert np.array_equal(next(iter(loader))["x"], ROWS)


def test_only_a_server_that_has_answered_is_waited_for(location, proxy):
    def outage():
        requests = itertools.count()
        proxy.fault = lambda method, path: "drop" if next(requests) < 15 else None

    storage = open_storage(location)
    outage()
    with pytest.raises(OSError, match="AWS_ENDPOINT_URL"):
        storage.write("file", [b"x"], 1)
    storage.write("file", [b"x"], 1)
    outage()
    assert open_storage(location).read("file") == b"x"


def at_the_commit(*faults):
    script = itertools.chain(faults[:-1], itertools.repeat(faults[-1]))
    return lambda method, path: next(script) if method == "PUT" and path.endswith(".json") else None


@pytest.mark.parametrize("faults", [("lose reply", None), ("lose reply",), ("lose reply", 503), (409, None)])
def test_a_commit_whose_reply_is_lost_happens_once(location, proxy, faults):
    table_of(SCHEMA, [ROWS[:10]], location)
    proxy.fault = at_the_commit(*faults)
    with ty.TableWriter(location, SCHEMA, mode="append") as writer:
        writer.put_batch([ROWS[10:]])
    assert np.array_equal(rows_of(location), ROWS)
    assert len(open_storage(location).names("manifest-")) == 2


def test_a_commit_that_never_arrives_is_reported_and_changes_nothing(location, proxy):
    table_of(SCHEMA, [ROWS[:10]], location)
    proxy.fault = at_the_commit(503)
    with pytest.raises(OSError, match="503"), ty.TableWriter(location, SCHEMA, mode="overwrite") as writer:
        writer.put_batch([ROWS[10:]])
    assert np.array_equal(rows_of(location), ROWS[:10])


def test_a_commit_in_doubt_keeps_its_parts(location, proxy):
    writer = ty.TableWriter(location, SCHEMA)
    writer.put_batch([ROWS])
    proxy.fault = lambda method, path: "lose reply" if "manifest" in path else None
    with pytest.raises(OSError, match="manifest"), writer:
        pass
    proxy.fault = lambda method, path: None
    assert np.array_equal(rows_of(location), ROWS)


def test_a_failure_at_any_call_of_a_save_leaves_the_old_or_the_new(location):
    assert saves.fail_every_call(0, location, saves.OnePath, "killed", 0) > 15


def test_kill_9_at_random_moments_of_a_save(location):
    saves.kill_at_random_moments(location, rounds=1)
