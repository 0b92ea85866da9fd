import io
import lzma
import os
import tarfile
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import tensoryard as ty
from tests.compat import ffcv_program as program
from tests.launch import run_ranks
from tests.samples import encoded, picture

f = program.imported(program.ADAPTER)
BETON = Path(__file__).parents[1] / "packing" / "beton"
LABELS = {"label": f.IntField()}


@pytest.fixture(autouse=True)
def own_caches(monkeypatch, tmp_path):
    monkeypatch.delenv("TENSORYARD_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "personal"))


def beton(name, path):
    path.write_bytes(lzma.decompress((BETON / f"{name}.beton.xz").read_bytes()))
    return path


def write(path, samples, fields=LABELS, **options):
    f.DatasetWriter(path, fields, num_workers=2).from_indexed_dataset(samples, **options)
    return path


def labels(path):
    return [label.item() for (label,) in f.Loader(path, 1)]


def load_and_count_packs(_rank, path):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        loader = f.Loader(path, 40, num_workers=1)
    return sum("packing" in str(each.message) for each in said), next(iter(loader))


@pytest.mark.parametrize("name", ["scalars", "ndarray", "rgb_raw"])
def test_a_file_of_ffcvs_is_packed_once_and_gives_ffcvs_batches(tmp_path, name):
    path, expected = beton(name, tmp_path / "a.beton"), np.load(BETON / f"{name}.npz")
    with pytest.warns(UserWarning, match=r"packing .*a\.beton into .*a\.beton\.cache") as said:
        loader = f.Loader(path, 40)
    assert [each.filename for each in said if "packing" in str(each.message)] == [__file__]
    packs, batch = load_and_count_packs(0, path)
    assert packs == 0
    for field, column in zip(loader.reader.field_names, batch, strict=True):
        torch.testing.assert_close(column, torch.from_numpy(expected[field]), rtol=0, atol=0, equal_nan=True)


@pytest.mark.filterwarnings("ignore:packing")
def test_a_file_of_ffcvs_may_have_fields_derived_from_built_in_ones(tmp_path):
    class Derived(f.NDArrayField):
        def encode(self, destination, value, malloc):
            super().encode(destination, value.T, malloc)

    class OwnArguments(Derived):
        def to_binary(self):
            return np.ones(1, f.ARG_TYPE)[0]

    plain = f.Loader(beton("ndarray", tmp_path / "plain"), 40)
    number, name = next(
        (number, name)
        for number, (name, field) in enumerate(plain.reader.handlers.items())
        if isinstance(field, f.NDArrayField)
    )
    content = bytearray((tmp_path / "plain").read_bytes())
    content[24 + 1041 * number] = 255  # The type that FFCV gives to any subclass.
    (path := tmp_path / "derived").write_bytes(content)
    for custom_fields in ({}, {name: OwnArguments}):
        with pytest.raises(ty.SchemaError, match="custom FFCV field"):
            f.Loader(path, 40, custom_fields=custom_fields)
    derived = f.Loader(path, 40, custom_fields={name: Derived})
    torch.testing.assert_close(list(derived), list(plain), rtol=0, atol=0, equal_nan=True)


def test_one_rank_packs_for_all(tmp_path):
    path = beton("rgb_raw", tmp_path / "a.beton")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORYARD_CACHE", str(tmp_path / "chosen"))
        packs, batches = zip(*run_ranks(load_and_count_packs, 3, path, with_group=False))
    assert sorted(packs) == [0, 0, 1]
    assert all(torch.equal(batch[0], batches[0][0]) for batch in batches)
    assert sorted(os.listdir(tmp_path)) == ["a.beton", "chosen"]


def test_a_changed_file_replaces_its_cache(tmp_path):
    _, before = load_and_count_packs(0, beton("scalars", tmp_path / "a.beton"))
    packs, after = load_and_count_packs(0, beton("rgb_raw", tmp_path / "a.beton"))
    assert (packs, before[0].ndim, after[0].ndim) == (1, 2, 4)
    assert len([path for path in (tmp_path / "a.beton.cache").iterdir() if path.is_dir()]) == 1


def test_a_read_only_folder_gets_a_cache_in_the_users_own(tmp_path, monkeypatch):
    (shared := tmp_path / "shared").mkdir()
    path = beton("scalars", shared / "a.beton")
    monkeypatch.setattr(os, "access", lambda path, mode: path != shared)  # Permissions do not stop root.
    assert [load_and_count_packs(0, path)[0] for _ in range(2)] == [1, 0]
    assert os.listdir(shared) == ["a.beton"] and os.listdir(tmp_path / "personal" / "tensoryard")


@pytest.mark.filterwarnings("ignore:packing")
def test_missing_cut_and_foreign_files_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"a\.beton"):
        f.Loader(tmp_path / "a.beton", 1)
    path = beton("rgb_raw", tmp_path / "a.beton")
    for content in (path.read_bytes()[:-100], b"something else" * 9):
        path.write_bytes(content)
        with pytest.raises(ty.CorruptError, match=r"a\.beton"):
            f.Loader(path, 1)


@pytest.mark.filterwarnings("ignore:packing")
def test_a_file_of_ffcvs_may_have_any_name(tmp_path):
    assert len(f.Loader(beton("scalars", tmp_path / "train_500_0.50_90.ffcv"), 4)) == 10
    assert len(f.Loader(beton("scalars", tmp_path / "train"), 4)) == 10


def test_the_writer_leaves_a_file_and_replaces_what_was_there(tmp_path):
    (path := tmp_path / "train.beton").touch()
    write(path, [(1,), (2,)])
    write(path, [(3,), (torch.tensor([4]), "ignored")])
    assert labels(path) == [3, 4] == ty.open(f"{path}.table").take([0, 1])["label"].tolist()
    assert len(list(tmp_path.glob("train.beton.table/*.safetensors"))) == 1
    assert path.read_text() == (
        "tensoryard: the records are in the folder that has this file's name plus '.table'.\n"
        "2:ab033daf1e5884b1\n"
    )
    (link := tmp_path / "link").symlink_to(path)
    assert labels(link) == [3, 4]


def test_an_existing_folder_gets_the_table_itself(tmp_path):
    assert len(ty.open(write(tmp_path, [(1,), (2,)]))) == 2
    assert labels(tmp_path) == [1, 2]


def test_a_file_without_its_own_folder_is_refused(tmp_path):
    train, test = write(tmp_path / "train", [(1,)]), write(tmp_path / "test", [(2,)])
    with pytest.raises(ty.MismatchError, match=r"test\.table holds other records"):
        labels(train.replace(test))
    with pytest.raises(FileNotFoundError, match="rename the file and its folder together"):
        labels(test.replace(tmp_path / "other"))


@pytest.mark.parametrize(
    ("bad", "message"), [((0.5,), "item 1, field 'label'"), ((), "0 values"), ({"label": 1}, "a dict")]
)
def test_a_bad_sample_raises_and_leaves_the_old_dataset(tmp_path, bad, message):
    path = write(tmp_path / "train.beton", [(7,)])
    with pytest.raises(ty.SchemaError, match=message):
        write(path, [(1,), bad])
    assert labels(path) == [7]


def test_shuffled_indices(tmp_path):
    indices = list(range(0, 60, 2))
    written = labels(write(tmp_path / "a", [(n,) for n in range(60)], indices=indices, shuffle_indices=True))
    assert sorted(written) == indices != written


@pytest.mark.parametrize(
    ("options", "jpegs"),
    [
        ({}, [0]),
        ({"write_mode": "jpg"}, [40]),
        ({"write_mode": "smart"}, [0]),
        ({"write_mode": "smart", "smart_threshold": 30 * 8 * 3}, [10]),
        ({"write_mode": "proportion", "compress_probability": 0.25}, range(1, 25)),
    ],
)
def test_write_modes(tmp_path, options, jpegs):
    torch.manual_seed(0)
    write(tmp_path, [(picture(n + 1, 8),) for n in range(40)], {"image": f.RGBImageField(**options)})
    stored = ty.open(tmp_path).take(range(40), decode=False)["image"]
    assert sum(data.startswith(b"\xff\xd8\xff") for data in stored) in jpegs


def test_from_webdataset(tmp_path):
    pytest.importorskip("webdataset")
    for shard in range(2):
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as tar:
            for n in range(3 * shard, 3 * shard + 3):
                for name, data in {
                    f"{n}.png": encoded(picture(seed=n), "PNG"),
                    f"{n}.cls": b"%d" % n,
                }.items():
                    member = tarfile.TarInfo(name)
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
    writer = f.DatasetWriter(tmp_path / "a.beton", {"image": f.RGBImageField(), **LABELS})
    writer.from_webdataset(
        sorted(tmp_path.glob("*.tar")), lambda data: data.decode("rgb8").to_tuple("png", "cls")
    )
    ((images, classes),) = f.Loader(tmp_path / "a.beton", 6)
    assert classes.flatten().tolist() == list(range(6))
    assert np.array_equal(images, [picture(seed=n) for n in range(6)])


def test_bad_arguments_are_refused_at_once(tmp_path):
    with pytest.raises(TypeError, match=r"'text' is a .*Text; it must derive from"):
        f.DatasetWriter(tmp_path / "a", {"text": ty.Text()})
    with pytest.raises(ValueError, match="power of two"):
        f.DatasetWriter(tmp_path / "a", LABELS, page_size=3 << 20)
    with pytest.raises(ValueError, match="write_mode"):
        f.DatasetWriter(tmp_path / "a", {"image": f.RGBImageField("png")})


def test_a_fourth_channel_is_not_dropped(tmp_path):
    with pytest.raises(ty.SchemaError, match=r"item 0, field 'image'.*\(2, 2, 4\)"):
        write(tmp_path / "a.beton", [(np.zeros((2, 2, 4), np.uint8),)], {"image": f.RGBImageField()})


def test_an_interrupted_write_does_not_offer_to_resume(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("tensoryard.packing._pack._Pack._collect", interrupt)
    with pytest.raises(KeyboardInterrupt) as raised:
        write(tmp_path / "a.beton", [(1,)])
    (note,) = raised.value.__notes__
    assert "tensoryard clean" in note and "'resume'" not in note
