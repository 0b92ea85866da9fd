import os

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import tensoryard as ty
from tests.packing.support import columns, npy, pack, pieces, skipping
from tests.samples import same
from tests.support import flip_bit, memory_mb, reset_peak_memory

CUBE = np.arange(100 * 6, dtype=np.int32).reshape(100, 2, 3)


@pytest.mark.parametrize("array", [CUBE, np.asfortranarray(CUBE), CUBE.astype(">i4"), CUBE.T.astype(">i4").T])
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_any_order_of_elements_and_bytes(tmp_path, monkeypatch, small_pieces, array, save):
    monkeypatch.setattr("tensoryard.packing.sources._arrays.BATCH_BYTES", 500)
    monkeypatch.setattr("tensoryard.packing.sources._arrays.PIECE_BYTES", 500)
    save(tmp_path / "a", array)
    (column,) = pack(tmp_path).take(range(100)).values()
    assert same(column, torch.from_numpy(CUBE))
    assert (len(pieces(tmp_path)) > 1) == (save is np.save)


def test_named_arrays_are_fields(tmp_path):
    np.savez(tmp_path / "a.npz", x=CUBE[:2], name=["é", "bc"], blob=[b"a", b"bc"], flag=[True, False])
    expected = {"x": CUBE[:2].tolist(), "name": ["é", "bc"], "blob": [b"a", b"bc"], "flag": [True, False]}
    assert same(columns(pack(tmp_path / "a.npz")), expected)
    np.save(tmp_path / "a.npy", np.array([(1, [2, 3]), (4, [5, 6])], [("id", ">i2"), ("xy", "f4", 2)]))
    assert same(columns(pack(tmp_path / "a.npy")), {"id": [1, 4], "xy": [[2.0, 3.0], [5.0, 6.0]]})
    tensors = {"x": torch.randn(20, 3).bfloat16(), "y": torch.arange(20), "z": torch.ones(20, 0)}
    save_file(tensors, tmp_path / "a.safetensors", {"format": "pt"})
    taken = pack(tmp_path / "a.safetensors").take(range(20))
    assert all(same(taken[name], tensor) for name, tensor in tensors.items())


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"part-10": [3], "part-2": [1, 2]}, {"data": [1, 2, 3]}),
        ({"images": [1, 2], "labels": [3, 4]}, {"images": [1, 2], "labels": [3, 4]}),
        ({"x_0": [1], "y_0": [2], "x_1": [3], "y_1": [4]}, {"x": [1, 3], "y": [2, 4]}),
        ({"x1": [1], "x2": [2], "y": [3]}, {"x1": [1], "x2": [2], "y": [3]}),
    ],
)
def test_npy_files_are_shards_or_fields_by_their_names(tmp_path, files, expected):
    for name, values in files.items():
        np.save(tmp_path / name, values)
    assert columns(pack(tmp_path)) == expected


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_arrays_that_do_not_fit_are_named_and_can_be_left_out(tmp_path):
    for odd, cause in [
        (np.array([Trap(tmp_path / "ran")] * 2), "array 'odd': .*never unpickles"),
        (np.ones(3), "first dimension: {'x': 2, 'odd': 3}"),
        (np.float32(1), "array 'odd': it is one value"),
        (np.array([1, 2], "datetime64[s]"), "array 'odd': dtype"),
    ]:
        np.savez(tmp_path / "a.npz", x=[1, 2], odd=odd)
        with pytest.raises(ty.SchemaError, match=f"^a.npz: .*{cause}"):
            pack(tmp_path)
        assert columns(pack(tmp_path, {"x": ty.Array("int8")})) == {"x": [1, 2]}
    assert not (tmp_path / "ran").exists()


def test_a_bad_row_is_named_exactly(tmp_path):
    values = np.zeros(100_000, np.int64)
    values[[0, 77_777, 77_778, 99_999]] = 300
    np.save(tmp_path / "a.npy", values)
    with pytest.raises(ty.SchemaError, match="^a.npy, row 0, field 'data': the value 300"):
        pack(tmp_path, {"data": ty.Array("uint8")})
    with pytest.warns(UserWarning):
        table = pack(tmp_path, {"data": ty.Array("uint8")}, on_error="skip")
    assert len(table) == 99_996
    assert [entry.split(", ")[1] for entry in table.metadata["skipped"]] == [
        f"row {n}" for n in values.nonzero()[0]
    ]


@pytest.mark.parametrize("ending", ["npy", "npz", "safetensors"])
@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:20], lambda data: b"<html>" * 50]
)
def test_a_cut_or_foreign_file_is_named_or_skipped(tmp_path, ending, damage):
    save = {
        "npy": np.save,
        "npz": np.savez,
        "safetensors": lambda to, x: save_file({"x": torch.tensor(x)}, to),
    }
    save[ending](good := tmp_path / f"0.{ending}", CUBE)
    (tmp_path / f"1.{ending}").write_bytes(damage(good.read_bytes()))
    with pytest.raises(ty.CorruptError, match=f"^1.{ending}: "):
        pack(tmp_path)
    packed, (skipped,) = skipping(tmp_path)
    assert list(packed.values()) == [CUBE.tolist()] and skipped.startswith(f"1.{ending}: ")


def test_an_npz_that_fails_its_checksum_gives_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("tensoryard.packing.sources._arrays.BATCH_BYTES", 8000)
    np.savez(tmp_path / "0.npz", x=[7])
    np.savez(tmp_path / "1.npz", x=np.arange(10_000))
    flip_bit(tmp_path / "1.npz", 10_000)
    packed, (skipped,) = skipping(tmp_path)
    assert packed == {"x": [7]} and "CRC" in skipped


def test_arrays_saved_one_after_another_are_not_lost(tmp_path):
    (tmp_path / "a.npy").write_bytes(npy(CUBE) * 2)
    with pytest.raises(ty.CorruptError, match="bytes follow the array"):
        pack(tmp_path)


def test_memory_is_bounded(big_folder, monkeypatch):
    monkeypatch.setattr("tensoryard.table._part_writer.PART_BYTES", 8 << 20)
    np.savez(big_folder / "a.npz", x=np.broadcast_to(np.uint8(1), (200, 1 << 20)))
    reset_peak_memory()
    before = memory_mb("VmRSS")
    assert len(ty.pack(big_folder / "a.npz", big_folder / "table", workers=0)) == 200
    assert memory_mb("VmHWM") - before < 100


@pytest.mark.parametrize("pattern", ["", "{x,y}-{0..2}.npy"])
def test_a_missing_npy_shard_is_named_or_skipped(tmp_path, pattern):
    for name in "x-0", "x-1", "x-2", "y-0", "y-2":
        np.save(tmp_path / name, [int(name[-1])])
    with pytest.raises(FileNotFoundError, match="^y-1.npy: there is no such file"):
        pack(tmp_path / pattern)
    packed, (skipped,) = skipping(tmp_path / pattern)
    assert packed == {"x": [0, 2], "y": [0, 2]} and skipped.startswith("y-1.npy: ")


def test_a_stray_file_among_npy_shards_is_refused(tmp_path):
    for name in "x-0", "x-1", "y-0", "y-1", "mean":
        np.save(tmp_path / name, [1])
    with pytest.raises(ValueError, match="mean.npy; pass a narrower glob"):
        pack(tmp_path)


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_field_names_that_are_not_latin(tmp_path):
    np.save(tmp_path / "a.npy", np.array([(1, 0.5)], [("标签", "i8"), ("größe", "f4")]))
    assert columns(pack(tmp_path / "a.npy")) == {"标签": [1], "größe": [0.5]}
