import multiprocessing
import pickle
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensoryard as ty
from tensoryard.storage import Range, _object_folder, _s3, open_storage
from tests.launch import run_alone
from tests.support import memory_mb, reset_peak_memory


def ranges_of(storage, name, *spans):
    ranges = [Range(name, start, memoryview(bytearray(size))) for start, size in spans]
    storage.read_ranges(ranges)
    return [bytes(request.into) for request in ranges]


@pytest.mark.parametrize("folder", ["plain", "a b/é%20#?*+&/"])
def test_files_are_written_listed_read_and_deleted(bucket, folder):
    storage = open_storage(f"{bucket}/{folder}")
    assert storage.names() == []
    storage.write("data", [b"0123", memoryview(b"456"), bytearray(b"789")], 10)
    storage.write("empty", [], 0)
    storage.create("manifest-1", b"first")
    with pytest.raises(FileExistsError, match="manifest-1"):
        storage.create("manifest-1", b"second")
    storage = pickle.loads(pickle.dumps(storage))
    assert sorted(storage.names()) == ["data", "empty", "manifest-1"]
    assert (storage.names("manifest-"), storage.names("data")) == (["manifest-1"], ["data"])
    assert (storage.read("manifest-1"), storage.read("empty"), storage.size("data")) == (b"first", b"", 10)
    assert ranges_of(storage, "data", (7, 3), (4, 0), (0, 2)) == [b"789", b"", b"01"]
    for span in (8, 3), (10, 1):
        with pytest.raises(EOFError) as caught:
            ranges_of(storage, "data", span)
        assert caught.value.args == (storage.where("data"),)
    storage.delete("data")
    storage.delete("data")
    for read in storage.read, storage.size, lambda name: ranges_of(storage, name, (0, 1)):
        with pytest.raises(FileNotFoundError) as caught:
            read("data")
        assert caught.value.filename == storage.where("data")


def test_names_include_sub_prefixes_and_walk_goes_into_them(bucket):
    for key in "run/step-1/a", "run/step-1/b/c", "run/step-2/a", "run/step-list", "run2/other":
        open_storage(bucket).write(key, [key.encode()], len(key))
    storage = open_storage(bucket + "/run")
    assert sorted(storage.names()) == sorted(storage.names("step-")) == ["step-1", "step-2", "step-list"]
    sizes = {name: size for name, size, _ in storage.walk()}
    assert sizes == {"step-1/a": 12, "step-1/b/c": 14, "step-2/a": 12, "step-list": 13}
    assert bucket.rsplit("/", 1)[1] in open_storage("s3://bucket").names()


def _write_large(url, chunks):
    storage, chunk = open_storage(url), np.empty(1 << 20, np.uint8)

    def refilled():
        for number in range(chunks):
            chunk[:] = number % 256
            yield chunk.data

    storage.write("small", [b"x"], 1)
    reset_peak_memory()
    before = memory_mb("VmRSS")
    storage.write("large", refilled(), chunks << 20)
    return memory_mb("VmHWM") - before


def test_a_large_file_streams_from_a_reused_buffer_in_bounded_memory(bucket):
    assert run_alone(_write_large, bucket, 300) < 200
    storage = open_storage(bucket)
    (found,) = ranges_of(storage, "large", (250 << 20, 11 << 20))
    assert found == (np.arange(250, 261) % 256).astype(np.uint8).repeat(1 << 20).tobytes()
    storage.delete("large")


def test_a_write_whose_chunks_fail_leaves_no_file(bucket):
    def chunks():
        yield bytes(9 << 20)
        raise KeyError("the caller's own")

    with pytest.raises(KeyError, match="the caller's own"):
        open_storage(bucket).write("file", chunks(), 20 << 20)
    assert open_storage(bucket).names() == []


def test_ranges_are_read_concurrently_up_to_a_bound(bucket, proxy):
    storage = open_storage(bucket)
    storage.write("file", [bytes(range(100))], 100)
    proxy.delay = 0.2
    spans = [(start, 1) for start in range(100)]
    with ThreadPoolExecutor(2) as pool:
        for found in pool.map(lambda _: ranges_of(storage, "file", *spans), range(2)):
            assert b"".join(found) == bytes(range(100))
    assert 4 <= proxy.most_waiting <= _object_folder.READS_AT_ONCE


@pytest.mark.parametrize("opening", [ty.open, lambda url: ty.TableWriter(url, {"x": ty.Text()})])
def test_a_missing_bucket_or_wrong_keys_are_named_without_retries(bucket, proxy, monkeypatch, opening):
    with pytest.raises(FileNotFoundError, match="no bucket 'absent'.*s3://absent/table"):
        opening("s3://absent/table")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    with pytest.raises(PermissionError, match="SignatureDoesNotMatch.*AWS_SECRET_ACCESS_KEY") as caught:
        opening(bucket)
    assert "mistyped" not in str(caught.value)
    assert len(proxy.seen) == 2


@pytest.mark.parametrize(
    "url", ["s3://", "s3:///table", "s3://bucket/a//b", "s3://bucket/../b", "s3:/bucket/a", "gs:/bucket/a"]
)
def test_a_malformed_url_is_refused(url):
    with pytest.raises(ValueError, match=url):
        open_storage(url)


def test_the_missing_package_is_named(bucket, monkeypatch):
    _s3.bucket_for.cache_clear()
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(ImportError, match="pip install obstore"):
        ty.open(bucket)


def _use_in_forked_children(url):
    def in_child():
        try:
            sender.send(open_storage(url).names())
        except RuntimeError as error:
            sender.send(str(error))
        time.sleep(600)

    fork, answers = multiprocessing.get_context("fork"), []
    receiver, sender = fork.Pipe()
    for _ in range(2):
        child = fork.Process(target=in_child, daemon=True)
        child.start()
        answers.append(receiver.recv() if receiver.poll(60) else "hangs")
        child.kill()
        open_storage(url).names()
    return answers


def test_use_after_a_fork_raises_only_if_the_parent_used_s3(bucket):
    before, after = run_alone(_use_in_forked_children, bucket)
    assert before == []
    assert 'multiprocessing_context="spawn"' in after
