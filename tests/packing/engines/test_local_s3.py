"""The local engine's two ways to S3: through the parent, and from fresh interpreters."""

import errno
import threading

import numpy as np
import pytest

import tensoryard as ty
from tensoryard.storage import find, open_storage
from tensoryard.storage._s3 import S3Folder
from tests.packing.test_resume import ALL, Numbers, assert_tidy, interrupted, pack, parts_in, values
from tests.samples import encoded, picture
from tests.storage.s3.server import bucket

__all__ = ["bucket"]


def test_a_pack_is_resumed_in_a_bucket_and_packed_from_there(bucket):
    interrupted(bucket + "/a")
    damaged, *finished = parts_in(bucket + "/a")
    S3Folder(bucket + "/a").write(damaged, [b"x"], 1)
    table = pack(Numbers(), bucket + "/a", workers=2)
    assert damaged not in parts_in(bucket + "/a") and parts_in(bucket + "/a")[1:4] == finished
    assert values(table) == values(ty.pack(table, bucket + "/b", workers=1)) == ALL
    assert_tidy(bucket + "/a")


@pytest.mark.parametrize("source", ["", "/cat/*.bmp", "/list.csv"])
def test_a_file_in_a_bucket_that_changes_but_keeps_its_size_is_noticed(bucket, source):
    def put(name, data):
        S3Folder(bucket + "/raw").write(name, [data], len(data))

    def resume():
        return ty.pack(f"{bucket}/raw{source}", bucket + "/table", workers=0, mode="resume", fields="image")

    if source.endswith(".csv"):
        put("list.csv", b"image,label\ncat/0.bmp,0\ncat/1.bmp,1\n")
    for seed in range(2):
        put(f"cat/{seed}.bmp", encoded(picture(8, 8, seed), "BMP"))
    assert len(resume()) == 2
    put("cat/1.bmp", encoded(picture(8, 8, 1), "BMP"))  # The same bytes again.
    assert len(resume()) == 2
    put("cat/1.bmp", encoded(picture(8, 8, 2), "BMP"))
    with pytest.raises(FileExistsError, match="no pack of this source"):
        resume()


def test_a_glob_can_stop_early(bucket, tmp_path):
    for root in bucket, str(tmp_path):
        for name in "a/0.txt", "a/1.txt", "a/2.txt", "b/0.tar", "b/1.tar", "b/2.tar":
            open_storage(root).write(name, [b"x"], 1)
        for pattern in "/*/*.tar", "/{b,c}/{0..2}.tar":
            files, _, is_partial = find(root + pattern, most=2)
            assert is_partial and 1 <= len(files) <= 2 and all(file.size for file in files)
        files, _, is_partial = find(root + "/*/*.tar", most=9)
        assert len(files) == 3 and not is_partial


def test_a_closure_reaches_the_workers_of_a_source_in_a_bucket(bucket):
    pytest.importorskip("cloudpickle")
    for name, data in {"0.jpg": encoded(picture(8, 8)), "0.txt": b"a cat"}.items():
        S3Folder(bucket + "/raw").write(name, [data], len(data))
    ending = [0]
    table = ty.pack(
        bucket + "/raw",
        None,
        workers=1,
        fields=["caption"],
        map=lambda r: {"x": [*r["caption"].encode(), *ending]},
    )
    assert bytes(table[0]["x"].tolist()) == b"a cat\0"


def test_uploads_overlap_and_one_that_fails_half_way_is_reported(bucket, monkeypatch):
    write, both = S3Folder.write, threading.Barrier(2, timeout=60)

    def fail_second_piece(self, name, chunks, size):
        if name.endswith(".safetensors"):
            both.wait()
            if "-000001-" in name:
                next(chunks)
                raise OSError(errno.EIO, "the link broke")
        write(self, name, chunks, size)

    rows = [np.full(1 << 15, i) for i in range(32)]
    with monkeypatch.context() as patch, pytest.raises(OSError, match="the link broke"):
        patch.setattr(S3Folder, "write", fail_second_piece)
        ty.pack(rows, bucket, workers=2, version=1)
    (finished,) = parts_in(bucket)
    table = ty.pack(rows, bucket, workers=2, mode="resume", version=1)
    assert np.array_equal(table.take(range(32))["data"], rows) and finished in parts_in(bucket)
