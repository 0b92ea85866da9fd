"""copy=False: a table that is only an index into the files where they lie."""

import json
import os
import pickle
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import tensoryard as ty
from tensoryard.cli import main
from tensoryard.storage import open_storage
from tensoryard.table import reader_of
from tests.packing.sources.test_paths import upload
from tests.packing.support import JPEGS, columns, mask_file, pack, samples, tar, write
from tests.packing.test_resume import stop_after
from tests.samples import encoded, picture, same
from tests.storage.s3.server import bucket
from tests.support import flip_bit

__all__ = ["bucket"]
PHOTOS = [encoded(picture(40 + n, 48, n)) for n in range(40)]
STEPS = {"image": [ty.RandomResizedCrop(16)]}


def index(source, path, schema=None, **options):
    return ty.pack(source, path, schema, **{"workers": 0, "copy": False, **options})


def run(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def every_source(root):
    """Each gives the field `image`."""
    pa, pq = map(pytest.importorskip, ["pyarrow", "pyarrow.parquet"])
    write(root, {f"images/{'ab'[n % 2]}/{n}.jpg": photo for n, photo in enumerate(PHOTOS)})
    rows = "".join(f"../images/{'ab'[n % 2]}/{n}.jpg,{n}\n" for n in range(40))
    write(root, {"lists/a.csv": "image,label\n" + rows, "shards/README.md": ""})
    for shard in range(2):
        members = [{f"{n}.image.jpg": PHOTOS[n], f"{n}.cls": b"%d" % n} for n in range(shard, 40, 2)]
        tar(root / f"shards/{shard}.tar", [pair for sample in members for pair in sample.items()])
    files = [{"bytes": PHOTOS[n % 30], "path": None} for n in range(40)]
    for name, coded in ("plain", False), ("coded", True):
        options = {
            "compression": "none",
            "use_dictionary": coded,
            "row_group_size": 35,
            "write_batch_size": 4,
        }
        pq.write_table(pa.table({"image": files}), root / f"{name}.parquet", data_page_size=2000, **options)
    return ["images", "lists/a.csv", "shards", "plain.parquet", "coded.parquet"]


def assert_alike(indexed, copied):
    assert (indexed.schema, indexed.metadata) == (copied.schema, copied.metadata)
    assert columns(indexed) == columns(copied) and same(indexed[-1], copied[-1])
    assert reader_of(indexed).summary() == reader_of(copied).summary()


def batches(table, order, state=None):
    table = table.rename({"image.jpg": "image"}) if "image.jpg" in table.schema else table
    loader = ty.Loader(table, 8, order, seed=1, transforms=STEPS)
    if state:
        loader.load_state_dict(state)
    return [[{name: batch[name] for name in table.schema}, loader.state_dict()] for batch in loader]


def test_an_index_gives_what_a_copy_gives(tmp_path):
    for number, name in enumerate(every_source(tmp_path)):
        indexed = index(tmp_path / name, tmp_path / f"index{number}", workers=number % 2)
        copied = pack(tmp_path / name)
        assert_alike(indexed, copied)
        assert_alike(pickle.loads(pickle.dumps(ty.open(tmp_path / f"index{number}"))), copied)
        stored = b"".join(part.read_bytes() for part in (tmp_path / f"index{number}").glob("*.safetensors"))
        assert not any(photo[-200:] in stored for photo in PHOTOS)
        for order in "sequential", "random", "quasi_random":
            expected = batches(copied, order)
            assert same(batches(indexed, order), expected), (name, order)
            assert same(batches(indexed, order, expected[1][1]), expected[2:])
        indexed.verify()


def test_files_in_a_bucket(tmp_path, bucket):
    names = every_source(tmp_path / "data")
    upload(tmp_path / "data", bucket + "/data")
    for number, name in enumerate(names):
        indexed, copied = (
            index(f"{bucket}/data/{name}", tmp_path / str(number)),
            pack(f"{bucket}/data/{name}"),
        )
        assert_alike(indexed, copied)
        assert same(batches(indexed, "quasi_random"), batches(copied, "quasi_random"))
    assert_alike(ty.open(tmp_path / "3", source=f"{bucket}/data/plain.parquet"), ty.open(tmp_path / "3"))
    whole = (tmp_path / "data/shards/1.tar").read_bytes()
    for damaged, cause in (whole[:600], "has 600 bytes"), (whole[:900] + b"?" + whole[901:], "checksum"):
        upload(write(tmp_path / "new", {"1.tar": damaged}), bucket + "/data/shards")
        with pytest.raises(ty.CorruptError, match=f"/data/shards/1.tar has changed.*{cause}"):
            batches(ty.open(tmp_path / "2"), "quasi_random")
    assert_alike(ty.open(tmp_path / "2", source=tmp_path / "data/shards"), pack(tmp_path / "data/shards"))


def test_a_cache_keeps_the_files_too(tmp_path, bucket):
    (tmp_path / "data").mkdir()
    shard = tar(tmp_path / "data/a.tar", {f"{n}.image.jpg": PHOTOS[n] for n in range(40)})
    index(upload(shard.parent, bucket + "/data"), bucket + "/index")
    expected, size = batches(pack(shard), "quasi_random"), shard.stat().st_size
    for _ in range(2):
        table = ty.open(bucket + "/index", cache=tmp_path / "cache", cache_bytes=1 << 30)
        assert same(batches(table, "quasi_random"), expected)
        open_storage(bucket + "/data").write("a.tar", [bytes(size)], size)  # So only the cache has it.
    with pytest.raises(ty.CorruptError, match="a.tar has changed"):
        table.verify()


def test_views_appends_and_copies(tmp_path):
    every_source(tmp_path)
    indexed, copied = index(tmp_path / "images", tmp_path / "t"), pack(tmp_path / "images")
    for view in lambda t: t.select([7, 3, 39]), lambda t: ty.concat([t, copied, t]), pack:
        assert columns(view(indexed)) == columns(view(copied))
        assert same(batches(view(indexed), "quasi_random"), batches(view(copied), "quasi_random"))
    ty.pack(tmp_path / "images", tmp_path / "t", workers=0, mode="append")
    grown = index(shutil.copytree(tmp_path / "images", tmp_path / "more"), tmp_path / "t", mode="append")
    assert_alike(grown, ty.concat([copied] * 3))
    (tmp_path / "new").mkdir()
    for name in "images", "more":
        (tmp_path / name).rename(tmp_path / "new" / name)
    assert_alike(ty.open(tmp_path / "t", source=tmp_path / "new"), ty.concat([copied] * 3))


def test_nulls_lists_masks_bytes_and_map(tmp_path):
    rows = [
        {"images": ["0.jpg", "1.jpg"], "cover": "2.jpg"},
        {"images": []},
        {"images": ["1.jpg"], "cover": None},
    ]
    write(write(tmp_path, ["0.jpg", "1.jpg", "2.jpg"]), {"a.jsonl": "\n".join(map(json.dumps, rows))})
    write(tmp_path, {"m.png": mask_file(np.ones((16, 16))), "b.csv": "image,mask\n0.jpg,m.png\n"})
    clips = tar(tmp_path / "a.tar", {"0.flv": os.urandom(5000), "1.flv": b"short", "2.flv": b""})
    for source, options in [
        (tmp_path / "a.jsonl", {}),
        (tmp_path / "b.csv", {"schema": {"image": ty.Image(), "mask": ty.Mask()}}),
        (clips, {}),
        (tmp_path / "*.jpg", {"map": lambda row: {"photo": row["image"], "size": len(row["image"])}}),
        ([(tmp_path / "0.jpg", 1)], {}),
    ]:
        assert_alike(index(source, None, **options), pack(source, **options))
    indexed, copied = index(clips, None), pack(clips)
    assert indexed.lengths("flv").tolist() == copied.lengths("flv").tolist() == [5000, 5, 0]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: flip_bit(path, 700), "has changed.*checksum"),
        (lambda path: os.truncate(path, 600), "has changed.*has 600 bytes"),
        (lambda path: path.write_bytes(path.read_bytes() + b"\0"), "has changed"),
        (lambda path: path.unlink(), "is missing.*source="),
        (lambda path: path.unlink() or os.mkfifo(path), "has changed"),
    ],
)
@pytest.mark.parametrize("name", ["images/b/1.jpg", "shards/1.tar"])
def test_a_changed_file_is_named(tmp_path, name, damage, cause):
    every_source(tmp_path)
    table = index(tmp_path / name.partition("/")[0], tmp_path / "t")
    batches(table, "random")  # Having read it once proves nothing.
    damage(tmp_path / name)
    for read in table.verify, lambda: batches(table, "random"), lambda: batches(table, "sequential"):
        with pytest.raises(ty.CorruptError, match=f"{name} {cause}"):
            read()
    assert table[0] and name in run("verify", tmp_path / "t", code=1).output


def test_a_piece_of_a_large_file_is_read_alone(tmp_path):
    large = np.random.default_rng(0).bytes(3 << 20)
    shard = tar(tmp_path / "a.tar", {"0.bin": large, "1.bin": large[:5000]})
    table = index(shard, None)
    assert_alike(table, pack(shard))
    flip_bit(shard, 2 << 20)
    records = reader_of(table).records
    cells = records.locations(records.strips[0], np.array([0, 1, 0, 0]), None, False)
    starts, sizes = np.array([250_000, 7, (3 << 20) - 9, 5]), np.array([600_000, 100, 9, 0])
    assert cells.narrowed(starts, sizes).read(None).copies() == [
        large[a : a + n] for a, n in zip(starts, sizes)
    ]
    with pytest.raises(ty.CorruptError, match="a.tar has changed"):
        cells.read(None)


def test_files_that_have_moved(tmp_path):
    every_source(tmp_path / "old")
    run("pack", tmp_path / "old/lists/a.csv", tmp_path / "t", "--no-copy", "--workers", 0)
    index(tmp_path / "old/plain.parquet", tmp_path / "p")
    assert json.loads(run("info", tmp_path / "t", "--json").stdout)["indexes"] == [
        str(tmp_path / "old/lists")
    ]
    new = (tmp_path / "old").rename(tmp_path / "new")
    assert_alike(ty.open(tmp_path / "p", source=new / "plain.parquet"), pack(new / "plain.parquet"))
    assert columns(ty.open(tmp_path / "t", source=new / "lists"))["image"] == PHOTOS
    run("verify", tmp_path / "t", "--source", new / "lists")
    ty.pack(new / "images", tmp_path / "copy", workers=0)
    with pytest.raises(ValueError, match="holds its files itself"):
        ty.open(tmp_path / "copy", source=new)


def test_what_cannot_stay_in_place_is_refused(tmp_path):
    pa, pq = map(pytest.importorskip, ["pyarrow", "pyarrow.parquet"])
    pq.write_table(pa.table({"image": [{"bytes": JPEGS[0], "path": None}]}), tmp_path / "a.parquet")
    folder = write(tmp_path / "images", ["0.jpg"])
    for source, options, cause in [
        (tar(tmp_path / "a.tar.gz", samples([0]), "w:gz"), {}, "a.tar.gz is compressed"),
        (tmp_path / "a.parquet", {}, "row 0, field 'image': .*compressed there.*without copy=False"),
        (folder, {"schema": {"image": ty.Image(max_side=8)}}, "max_side, so it needs a copy"),
        (folder, {"map": lambda row: {"image": JPEGS[1]}}, "was computed"),
        (folder, {"fields": ["path"]}, "none of the fields"),
        (pack(folder), {}, "does not lie in a file"),
    ]:
        with pytest.raises(ValueError, match=cause):
            index(source, tmp_path / "t", on_error="skip", **options)


def test_a_resume_and_a_clean_spare_the_source(tmp_path):
    root = write(tmp_path, {f"{'ab'[n % 2]}/{n}.jpg": photo for n, photo in enumerate(PHOTOS)})
    with pytest.raises(KeyboardInterrupt):
        index(root, root, progress=stop_after(16))
    with pytest.raises(ty.MismatchError, match="'copy': False"):
        ty.pack(root, root, mode="resume")
    assert_alike(index(root, root, mode="resume"), pack(root))
    index(root, root, mode="overwrite")
    run("clean", root)
    assert sorted(columns(ty.open(root))["image"]) == sorted(PHOTOS)


def test_more_files_than_descriptors(tmp_path):
    table = index(write(tmp_path, [f"{n}.jpg" for n in range(300)]), None)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/proc/self/fd"))) + 40, limits[1]))
    try:
        assert len(table.take(range(300))["image"]) == 300
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_the_stored_index_opens():
    """Never write the fixture again."""
    fixture = Path(__file__).with_name("in-place-v1")
    (manifest,) = (fixture / "table").glob("manifest-*")
    assert json.loads(manifest.read_text())["requires"] == ["in_place"]  # So that earlier releases refuse it.
    table = ty.open(fixture / "table", source=fixture / "files")
    first, second = ((fixture / f"files/{n}.jpg").read_bytes() for n in range(2))
    assert columns(table) == {"image": [first, None], "path": ["0.jpg", None], "more": [[second, first], []]}
    table.verify()
