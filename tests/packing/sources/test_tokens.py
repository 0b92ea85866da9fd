"""Megatron's, nanoGPT's and llm.c's files of tokens."""

import struct

import numpy as np
import pytest
import torch

import tensoryard as ty
from tensoryard.sources import Tokens
from tests.packing.support import columns, npy, pack, quietly, refused, write

EOS = 50256


def documents(seed=0):
    rng = np.random.default_rng(seed)
    return [[*rng.integers(4, 50_000, length).tolist(), EOS] for length in rng.choice([0, 1, 5, 300], 60)]


def joined(lists, dtype="<u2"):
    return np.array([token for tokens in lists for token in tokens], dtype).tobytes()


def megatron(root, sequences, boundaries=None, dtype="<u2", code=8, modes=b""):
    lengths = np.array([len(sequence) for sequence in sequences], "<i4")
    boundaries = np.array(range(len(sequences) + 1) if boundaries is None else boundaries, "<i8")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, len(lengths), len(boundaries))
    index = b"".join([header, lengths.tobytes(), offsets.tobytes(), boundaries.tobytes(), modes])
    return write(root, {"a.bin": joined(sequences, dtype), "a.idx": index}) / "a.bin"


@pytest.mark.parametrize("seed", range(4))
def test_every_token_comes_once_wherever_pieces_are_cut(tmp_path, small_pieces, monkeypatch, seed):
    monkeypatch.setattr("tensoryard.packing.sources._tokens.BATCH_BYTES", 50)
    expected = documents(seed) + [[7, 8]] * (seed % 2)  # The last may lack its eos.
    path = write(tmp_path, {"nano.bin": joined(expected)}) / "nano.bin"
    for source in Tokens(path, dtype="uint16", eos=EOS), Tokens(megatron(tmp_path, expected)):
        table = quietly(source)
        assert columns(table) == {"tokens": expected} and table.schema["tokens"] == ty.Array(
            "uint16", (None,)
        )


def test_megatrons_documents_may_have_many_sequences_or_none(tmp_path):
    path = megatron(tmp_path, [[1, 2], [3], [], [70_000, 9]], [0, 2, 2, 4], "<i4", 4, modes=bytes(4))
    for source in path, tmp_path, tmp_path / "a.idx", Tokens(tmp_path / "a"), Tokens(tmp_path):
        assert columns(quietly(source)) == {"tokens": [[1, 2, 3], [], [70_000, 9]]}
    assert columns(pack(Tokens(path, eos=9))) == {"tokens": [[1, 2, 3, 9], [9], [70_000, 9]]}


def test_the_header_of_llm_c(tmp_path):
    tokens = joined(documents())
    whole = struct.pack("<iii1012x", 20240520, 1, len(tokens) // 2) + tokens
    write(tmp_path, {"train_1.bin": whole, "train_2.bin": whole, "cut.bin": whole[:-2]})
    assert columns(pack(Tokens(tmp_path / "train_*.bin", eos=EOS), workers=2)) == {"tokens": documents() * 2}
    with pytest.raises(ty.CorruptError, match="^cut.bin: it is cut"):
        pack(Tokens(tmp_path / "cut.bin", eos=EOS))


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("a.idx", lambda data: data[:-3], "a.idx is cut"),
        ("a.idx", lambda data: data[:20], "a.idx is cut"),
        ("a.idx", lambda data: b"", "a.idx is cut"),
        ("a.idx", lambda data: b"<html>" * 50, "a.idx is cut, or no index of Megatron's"),
        ("a.idx", lambda data: data[:9] + b"\2" + data[10:], "a.idx has version 2"),
        ("a.idx", lambda data: data[:50] + b"\x7f" + data[51:], "a.idx is damaged"),
        ("a.idx", lambda data: data[:-80] + b"\x7f" + data[-79:], "a.idx is damaged"),
        ("a.bin", lambda data: data[:-2], "a.idx is for bytes .*cut, or from another dataset"),
    ],
)
def test_a_cut_or_foreign_file_is_refused_by_name(tmp_path, name, damage, cause):
    path = megatron(tmp_path, documents())
    write(tmp_path, {name: damage((tmp_path / name).read_bytes())})
    with pytest.raises(ty.CorruptError, match=cause):
        pack(Tokens(path))


def test_wrong_or_missing_options_are_named(tmp_path, monkeypatch, small_pieces):
    path = write(tmp_path, {"b.bin": joined(documents(), "<u4")}) / "b.bin"
    for source in path, Tokens(path, dtype="uint32"), Tokens(path, eos=EOS):
        with pytest.raises(ty.SchemaError, match="no .idx beside it.*dtype='uint16', eos=50256"):
            pack(source)
    with pytest.raises(ty.SchemaError, match="eos=70000 does not fit"):
        pack(Tokens(path, dtype="uint16", eos=70_000))
    with pytest.raises(ty.SchemaError, match="are uint16, not int32"):
        pack(Tokens(megatron(tmp_path, documents()), dtype="int32"))
    np.array([50_000, 2], "<u2").tofile(tmp_path / "signed.bin")
    refused("negative tokens", Tokens(tmp_path / "signed.bin", "int16", 2))
    refused("has no eos=2", Tokens(path, dtype="uint32", eos=2))
    monkeypatch.setattr("tensoryard.packing.sources._token_files.MOST_DOCUMENT_TOKENS", 100)
    monkeypatch.setattr("tensoryard.packing.sources._token_files._TOKENS_AT_ONCE", 64)
    refused("the most that", Tokens(path, dtype="uint32", eos=2))


@pytest.mark.parametrize(
    ("stored", "given", "cause"),
    [
        ("<u4", "uint16", "wider"),
        ("<i8", "uint16", "wider"),
        ("<i8", "int32", "wider"),
        ("<u2", "uint32", "narrower"),
    ],
)
def test_another_dtype_is_refused(tmp_path, stored, given, cause):
    path = write(tmp_path, {"a.bin": joined(documents() * 2, stored)}) / "a.bin"
    refused(f"^a.bin: read as {given}.*{cause}.*dtype=", Tokens(path, given, EOS))


def test_a_header_is_read_or_refused(tmp_path):
    tokens = np.frombuffer(joined(documents()), "<u2")
    path = write(tmp_path, {"a.bin": npy(tokens)}) / "a.bin"
    for dtype in None, "uint16":
        assert columns(quietly(Tokens(path, dtype, EOS))) == {"tokens": documents()}
    torch.save(torch.tensor(tokens.astype(int)), path)
    refused("begins as a zip", Tokens(path, "uint16", EOS))
    path.write_bytes(struct.pack("<iii1012x", 20240520, 2, len(tokens)) + tokens.tobytes())
    refused("llm.c of another kind", Tokens(path, "uint16", EOS))


@pytest.mark.parametrize("has_header", [False, True])
def test_a_delimiter_that_comes_before_each_document(tmp_path, small_pieces, has_header):
    expected = [[EOS, *document[:-1]] for document in documents()] + [[EOS, 7, 8]]
    for name, some in ("0.bin", expected), ("1.bin", [[9], [EOS, 5], [EOS]]):
        header = struct.pack("<iii1012x", 20240520, 1, sum(map(len, some)))
        write(tmp_path, {name: header * has_header + joined(some)})
    assert columns(quietly(Tokens(tmp_path, "uint16", EOS))) == {"tokens": [*expected, [9], [EOS, 5], [EOS]]}
