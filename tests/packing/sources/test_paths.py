"""Files, folders, globs and S3 as sources."""

import importlib.util
import json
import os
import pickle

import numpy as np
import pytest

import tensoryard as ty
from tensoryard.packing.sources import source_of
from tensoryard.storage import open_storage
from tests.packing.sources.test_beton import beton
from tests.packing.support import JPEGS, columns, pack, pieces, samples, skipping, tar
from tests.samples import image_folder, numbers
from tests.storage.s3.server import bucket
from tests.support import require

__all__ = ["bucket"]


def upload(folder, url):
    for path in filter(os.path.isfile, folder.rglob("*")):
        open_storage(url).write(str(path.relative_to(folder)), [path.read_bytes()], path.stat().st_size)
    return url


@pytest.fixture(params=["disk", "s3"])
def publish(request):
    """Gives the path of a folder, or the URL of its copy on S3."""
    if request.param == "disk":
        return str
    url = request.getfixturevalue("bucket")
    return lambda folder: upload(folder, url + "/in put")


def test_globs_and_ranges(tmp_path, publish):
    (root := tmp_path / "[a]{b,c}").mkdir()
    (root / "deep").mkdir()
    for n, name in [
        (1, "s-1"),
        (2, "s-2"),
        (10, "s-10"),
        (8, "t-08"),
        (9, "t-09"),
        (5, "deep/s-5"),
        (0, "._s-1"),
    ]:
        tar(root / f"{name}.tar", samples([n]))
    root = publish(root)
    for pattern, expected in {
        "**": [5, 1, 2, 10, 8, 9],
        "s-2.tar": [2],
        "s-*": [1, 2, 10],
        "**/s-?.tar": [5, 1, 2],
        "d*": [5],
        "t-{08..09}.tar": [8, 9],
        "s-{2..1}.tar": [2, 1],
        "{t,s}-*.tar": [8, 9, 1, 2, 10],
    }.items():
        assert columns(pack(f"{root}/{pattern}"))["cls"] == expected, pattern
    with pytest.raises(FileNotFoundError, match="^s-3.tar: "):
        pack(root + "/s-{1..3}.tar")
    assert skipping(root + "/s-{1..3}.tar")[0]["cls"] == [1, 2]
    for pattern in "u-*.tar", "u-{1..2}.tar", "typo.tar":
        with pytest.raises(FileNotFoundError):
            pack(f"{root}/{pattern}")
    with pytest.raises(ValueError, match="more than 1,000,000"):
        pack(root + "/{0..99999}{0..99999}.tar")


def test_a_glob_of_images(tmp_path):
    image_folder(tmp_path, ["cat/a.jpg", "cat/a.png", "dog/b.jpg"])
    packed = columns(pack(tmp_path / "*/*.jpg"))
    assert (packed["path"], packed["label"]) == (["cat/a.jpg", "dog/b.jpg"], [0, 1])


def test_a_folder_of_several_kinds(tmp_path):
    image_folder(tmp_path, ["cat/a.jpg", "dog/a.jpg"])
    np.save(tmp_path / "mean.npy", [1])
    assert len(pack(tmp_path)) == 2
    tar(tmp_path / "a.tar", samples([0]))
    with pytest.raises(ValueError, match=r"WebDataset shards \(a.tar\) and images.*\*\.tar"):
        pack(tmp_path)
    (tmp_path / "a.zip").touch()
    with pytest.raises(ValueError, match="a.zip .*by their ending.*parquet"):
        pack(tmp_path / "a.zip")


def test_a_table_is_not_taken_for_its_parts(tmp_path):
    numbers(3, tmp_path)
    ty.pack([{"x": "new"}], tmp_path, mode="overwrite", workers=0)
    assert columns(pack(tmp_path)) == {"x": ["new"]}
    np.save(tmp_path / "a.npy", [1])
    assert columns(pack(tmp_path)) == {"data": [1]}


def every_kind(root):
    require(importlib.util.find_spec("pyarrow"), "pip install pyarrow")
    import pyarrow.parquet

    image_folder(root, ["photos/cat/a b.jpg", "photos/dog/é.jpg"])
    (root / "a.csv").write_text("id,label\ncat\\a b,x\ndog/é.jpg,y\n", "utf-8")
    tar(root / "a.tar.gz", samples(range(3)), "w:gz")
    files = [{"bytes": JPEGS[0], "path": None}, {"bytes": None, "path": "photos/dog/é.jpg"}]
    pyarrow.parquet.write_table(pyarrow.table({"image": files, "x": [[1], []]}), root / "a.parquet")
    np.save(root / "a.npy", np.arange(600).reshape(3, 200).T)
    np.savez_compressed(root / "a.npz", x=[1, 2], y=[3, 4])
    return ["photos", "a.csv", "a.tar.gz", "a.parquet", "a.npy", "a.npz", beton("rgb_jpg", root).name]


def test_s3_gives_what_a_disk_gives(tmp_path, bucket):
    names = every_kind(tmp_path)
    upload(tmp_path, bucket)
    for name in names:
        assert not source_of(f"{bucket}/{name}").about.may_fork and source_of(tmp_path / name).about.may_fork
        assert columns(pack(f"{bucket}/{name}")) == columns(pack(tmp_path / name)), name
    assert columns(pack(f"{bucket}/a.parquet", workers=1)) == columns(pack(tmp_path / "a.parquet"))


def test_pieces_are_stable_and_the_fingerprint_follows_the_files(tmp_path):
    names = every_kind(tmp_path)

    def identities():
        return [json.dumps(source_of(tmp_path / name).fingerprint()) for name in names]

    for name in names:
        assert pickle.dumps(pieces(tmp_path / name)) == pickle.dumps(pieces(tmp_path / name))
    before = identities()
    assert identities() == before
    for name in ["photos/cat/a b.jpg", *names[2:]]:
        os.utime(tmp_path / name, (0, 0))
    assert not set(identities()) & set(before)
    assert source_of(numbers(3)).fingerprint() != source_of(numbers(3).select([0, 2, 1])).fingerprint()
    assert source_of([1]).fingerprint() != source_of([1, 2]).fingerprint()


def test_a_bad_image_is_named_once(tmp_path):
    (tmp_path / "cut.jpg").write_bytes(JPEGS[0][:-50])
    with pytest.raises(ty.DecodeError, match="^cut.jpg, field 'image': ") as raised:
        pack(tmp_path)
    assert str(raised.value).count("cut.jpg") == 1
