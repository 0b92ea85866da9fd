import gzip
import os
import tarfile

import numpy as np
import pytest

import tensoryard as ty
from tests.packing.support import JPEGS, columns, npy, pack, pieces, samples, skipping, tar
from tests.support import flip_bit


@pytest.mark.parametrize("ending", ["tar", "tar.gz", "tar.bz2", "tar.xz"])
def test_a_field_for_each_ending(tmp_path, ending):
    members = {"./v1.0": [tarfile.DIRTYPE], "./LICENSE": b"", "__meta__/a.json": b"", "./.DS_Store": b""}
    for n in range(3):
        key = f"./v1.0/{'long' * 30}{n}"
        members |= {f"{key}.JPEG": JPEGS[n], f"./v1.0/._{n}.JPEG": b"fork", f"{key}.cls": b"00%d\n" % n}
        members |= {f"{key}.meta.json": b'{"n": %d}' % n, f"{key}.txt": "é".encode(), f"{key}.pth": b"\x80"}
        members |= {f"{key}.boxes.npy": npy(np.ones((n, 2), ">f4")), f"{key}.id": b"x%d" % n}
    path = tar(tmp_path / f"a.{ending}", members, "w:" + ending[4:])
    assert columns(table := pack(path)) == {
        "jpeg": JPEGS[:3],
        "cls": [0, 1, 2],
        "meta.json": [{"n": 0}, {"n": 1}, {"n": 2}],
        "txt": ["é"] * 3,
        "pth": [b"\x80"] * 3,
        "boxes.npy": [[[1, 1]] * n for n in range(3)],
        "id": ["x0", "x1", "x2"],
    }
    assert table.schema["jpeg"] == ty.Image(size=(16, 16))
    assert table.schema["boxes.npy"] == ty.Array("float32", (None, 2))
    chosen = pack(path, {"__key__": ty.Text(), "cls": ty.Text()})[2]
    assert chosen == {"__key__": f"v1.0/{'long' * 30}2", "cls": "002\n"}
    assert os.listdir(tmp_path) == [path.name]


def test_one_tar_is_packed_in_parallel(tmp_path, small_pieces):
    path = tar(tmp_path / "a.tar", {"é" + name: data for name, data in samples(range(100)).items()})
    assert len(pieces(path)) > 20
    expected = {"jpg": [JPEGS[n % 6] for n in range(100)], "cls": list(range(100))}
    assert columns(pack(path, workers=2)) == expected


def test_tars_joined_with_cat_lose_nothing(tmp_path):
    halves = [tar(tmp_path / "a.tar", samples(half)).read_bytes() for half in ([0, 1], [2])]
    (tmp_path / "a.tar").write_bytes(b"".join(halves))
    assert columns(pack(tmp_path / "a.tar"))["cls"] == [0, 1, 2]


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ([("x.csv", b"")], "field 'jpg' is missing"),
        ([("x.jpg", JPEGS[0]), ("x.cls", b"1"), ("x.cls", b"2")], "a file twice"),
        ([("x.jpg", JPEGS[0]), ("x.cls", b"cat")], "field 'cls'.*cat"),
        ([("x.jpg", JPEGS[0][:-50]), ("x.cls", b"1")], "field 'jpg'.*cut"),
        ([("x.jpg", [tarfile.SYMTYPE]), ("x.cls", b"1")], "field 'jpg'.*link"),
    ],
)
def test_a_bad_sample_is_named_or_skipped(tmp_path, members, cause):
    path = tar(tmp_path / "a.tar", [*members, *samples(range(3)).items()])
    with pytest.raises(ty.Error, match=f"^a.tar, sample 'x'.*{cause}"):
        pack(path)
    packed, (skipped,) = skipping(path)
    assert packed["cls"] == [0, 1, 2] and skipped.startswith("a.tar, sample 'x'")


def test_members_out_of_order_are_explained(tmp_path):
    members = sorted(samples(range(3)).items(), key=lambda member: member[0][-3:])
    with pytest.raises(ty.SchemaError, match="a.tar: .*lie apart.*--sort=name"):
        pack(tar(tmp_path / "a.tar", members))


def test_a_cut_is_noticed_wherever_it_is(tmp_path, small_pieces):
    path = tar(tmp_path / "a.tar", samples(range(5)))
    whole, sample_bytes = path.read_bytes(), 2560
    for size in range(2 * sample_bytes, 5 * sample_bytes + 1, 256):
        path.write_bytes(whole[:size])
        with pytest.raises(ty.CorruptError, match="^a.tar: .*cut"):
            pack(path)
        packed, (_,) = skipping(path)
        assert packed["cls"] == list(range((size + 511) // sample_bytes))


def test_a_damaged_header_does_not_end_the_tar_quietly(tmp_path):
    flip_bit(path := tar(tmp_path / "a.tar", samples(range(5))), 2 * 2560 + 1)
    with pytest.raises(ty.CorruptError, match="a.tar: .*damaged at byte 5120.*'0001'"):
        pack(path)


def test_a_cut_gzip_keeps_its_start_and_a_damaged_one_nothing(tmp_path):
    whole = gzip.compress(tar(tmp_path / "0.tar", samples(range(40))).read_bytes(), 0)
    (tmp_path / "1.tar.gz").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "2.tar.gz").write_bytes(whole.replace(b"\x0039\x00", b"\x0038\x00"))
    (tmp_path / "3.tar").write_bytes(b"<html>Not found</html>" * 50)
    packed, skipped = skipping(tmp_path)
    assert 50 < len(packed["cls"]) < 70 and packed["cls"][40:] == list(range(len(packed["cls"]) - 40))
    assert [entry.partition(":")[0] for entry in skipped] == ["1.tar.gz", "2.tar.gz", "3.tar"]
    assert "cut" in skipped[0] and "CRC" in skipped[1] and "not a tar" in skipped[2]


@pytest.mark.parametrize(
    ("ending", "odd"), [("id", "007"), ("id", "12_34"), ("id", "1e3"), ("cls", "1_0"), ("cls", "")]
)
def test_what_is_no_plain_integer_is_text_or_refused(tmp_path, ending, odd):
    path = tar(tmp_path / "a.tar", {f"0.{ending}": odd.encode()})
    assert columns(pack(path)) == {ending: [odd]}
    tar(path, {f"{n}.{ending}": text.encode() for n, text in enumerate(["7", "0", odd])})
    cause = "is not a plain integer" if odd else "is empty"
    with pytest.raises(ty.SchemaError, match=rf"sample '2'.*{cause}.*ty.pack\(..., schema=\)"):
        pack(path)
    assert columns(pack(path, {ending: ty.Text()})) == {ending: ["7", "0", odd]}


def test_a_member_that_some_samples_lack(tmp_path):
    odd = {"x.jpg": JPEGS[5], "x.txt": b"a"}
    packed = columns(pack(tar(tmp_path / "a.tar", {**samples([0, 1]), **odd})))
    assert packed == {"jpg": [*JPEGS[:2], JPEGS[5]], "cls": [0, 1, None], "txt": [None, None, "a"]}
    late = tar(tmp_path / "b.tar", {**samples(range(70)), **odd})
    with pytest.raises(ty.SchemaError, match="sample 'x': field 'cls' is missing.*ty.Optional"):
        pack(late)
    assert pack(late, map=lambda sample: " ".join(sample))[-1] == {"data": "jpg txt"}


def test_a_tar_of_class_folders_is_refused(tmp_path):
    with pytest.raises(ty.SchemaError, match="no label.*extract it"):
        pack(tar(tmp_path / "a.tar", {f"train/n0{n}/x.JPEG": JPEGS[n] for n in range(2)}))


def test_a_list_of_shards_is_not_packed_as_names(tmp_path):
    for names in ["s-0.tar", "s-1.tar"], (tmp_path / "a.parquet",):
        with pytest.raises(TypeError, match="one path.*glob"):
            pack(names)
    assert columns(pack([{"name": "s-0.tar"}])) == {"name": ["s-0.tar"]}
