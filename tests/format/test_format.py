"""The stored formats: what earlier releases wrote, and what docs/reference/format.md says."""

import io
import json
import struct
from pathlib import Path

import PIL.Image
import PIL.ImageOps
import pytest
import safetensors.torch
import torch
from xxhash import xxh3_64, xxh3_64_digest, xxh3_64_intdigest

import tensoryard as ty
from tensoryard.format import _dtypes
from tensoryard.loader.orders import run_length
from tests.format.fixtures.make_table import SCHEMA, plain_values
from tests.samples import chw, images, numbers, picture, same, table_of

TABLE_V1 = Path(__file__).parent / "fixtures" / "table-v1"


def read_parts(folder):
    """A reader from the specification alone: yields each part's entry and tensors."""

    def entries(path):
        data = path.read_bytes()
        assert data[:31] == b'{"checksum":"%s",' % xxh3_64(data[31:]).hexdigest().encode()
        manifest = json.loads(data)
        assert (manifest["version"], manifest["requires"]) == (1, [])
        earlier = manifest["extends"]
        return (entries(folder / f"manifest-{earlier:08d}.json") if earlier else []) + manifest["parts"]

    for entry in entries(max(folder.glob("manifest-*.json"))):
        file = (folder / entry["name"]).read_bytes()
        start, stop, block = (
            entry["header_size"],
            entry["header_size"] + entry["data_size"],
            entry["block_size"],
        )
        header, data, checksums = file[:start], file[start:stop], file[stop:]
        assert xxh3_64(header + checksums).hexdigest() == entry["checksum"] and start % 64 == 0
        assert (
            b"".join(xxh3_64_digest(data[at : at + block]) for at in range(0, len(data), block)) == checksums
        )
        yield entry, safetensors.torch.load(file)


def cell(tensors, strip, row):
    offsets = tensors.get(f"__ty/offsets/{strip}")
    return tensors[strip][row] if offsets is None else tensors[strip][offsets[row] : offsets[row + 1]]


def test_a_reader_written_from_the_specification_agrees():
    for i, (entry, tensors) in enumerate(read_parts(TABLE_V1)):
        assert entry["records"] == 1
        text = {name: bytes(cell(tensors, name, 0).tolist()) for name in ("name", "blob", "meta")}
        record = {
            "icon": cell(tensors, "icon", 0).permute(2, 0, 1),
            "label": cell(tensors, "label", 0),
            "row": cell(tensors, "row", 0),
            "boxes": cell(tensors, "boxes", 0).reshape(cell(tensors, "__ty/shapes/boxes", 0).tolist()),
            "name": text["name"].decode(),
            "blob": text["blob"],
            "meta": json.loads(text["meta"]),
        }
        assert same(record, plain_values(i))
        info = cell(tensors, "__ty/image/photo", 0).tolist()
        assert info == [[96, 160, 6, 1], [3, 4, 1, 2], [3, 4, 1, 0], [3, 4, 1, 0]][i]
        assert ("__ty/seek/photo" in tensors) == (i == 0)
    assert i == 3


def test_the_digest_is_as_specified(tmp_path):
    golden, mask = 0x9E3779B97F4A7C15, 2**64 - 1

    def hash_of(data):
        total = len(data)
        for k, (a, b) in enumerate(struct.iter_unpack("<QQ", data + bytes(16 - len(data) % 16)), 1):
            salt = k * golden & mask
            product = (a ^ salt) * (b ^ ((salt << 32 | salt >> 32) & mask))
            total = total + (product ^ product >> 64) & mask
        for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)]:
            total = (total ^ total >> shift) * factor & mask
        return total

    cells = [bytes(range(1, length + 1)) for length in (0, 1, 15, 16, 40)]
    table_of({"x": ty.Bytes()}, [cells], tmp_path)
    ((entry, _),) = read_parts(tmp_path)
    digest = sum(hash_of(data) * golden**i for i, data in enumerate(cells)) * (xxh3_64_intdigest(b"x") | 1)
    assert (entry["bytes"], entry["digest"]) == (72, f"{digest & mask:016x}")


def test_the_digests_of_ids_and_views_are_as_specified(tmp_path):
    def digest(table):
        return int(ty.Loader(table, 1).state_dict()["records"].partition(":")[2], 16)

    writer = ty.RankWriter(tmp_path, {"y": ty.Array("int64")})
    writer.put_batch([[1, 2, 3]], ids=[2, 0, 1])
    gathered, plain = writer.gather(), numbers(3)
    ((entry, _),) = read_parts(tmp_path)
    assert digest(gathered) == xxh3_64_intdigest(struct.pack("<3q", 1, 2, 0), int(entry["digest"], 16))
    assert digest(plain.select([2, 1]).select([0])) == xxh3_64_intdigest(struct.pack("<q", 2), digest(plain))
    assert digest(ty.concat([plain, plain])) == digest(plain) * (1 + 0x9E3779B97F4A7C15**3) % 2**64
    assert digest(plain.with_columns(gathered)) == (digest(plain) + digest(gathered)) % 2**64
    assert digest(plain.rename({"x": "z"})) == xxh3_64_intdigest(b'[["z", "x"]]', digest(plain))


def test_safetensors_reads_every_dtype(tmp_path):
    tensors = {
        name: torch.ones(2, dtype.itemsize, dtype=torch.uint8).view(dtype.in_torch)
        for name, dtype in _dtypes._BY_NAME.items()
    }
    table_of({name: ty.Array(name, (1,)) for name in tensors}, list(tensors.values()), tmp_path)
    with safetensors.safe_open(next(tmp_path.glob("*.safetensors")), "pt") as file:
        for name, tensor in tensors.items():
            found = file.get_tensor(name)
            found = torch.view_as_complex(found) if name == "complex128" else found
            assert found.dtype == tensor.dtype and found.view(torch.uint8).equal(tensor.view(torch.uint8))


def test_a_version_1_table_opens_whole():
    table = ty.open(TABLE_V1)
    table.verify()
    assert (len(table), table.schema, table.metadata) == (4, SCHEMA, {"classes": ["a", "b"]})
    jpeg = PIL.Image.open(io.BytesIO(table.take([0], decode=False)["photo"][0]))
    small = torch.arange(36, dtype=torch.uint8).reshape(3, 4, 3).permute(2, 0, 1)
    for i, record in enumerate(table):
        assert same(
            record, {"photo": small if i else chw(PIL.ImageOps.exif_transpose(jpeg)), **plain_values(i)}
        )


@pytest.mark.parametrize(
    ("order", "segments", "expected"),
    [
        ("random", [], [[259, 672, 715, 159, 10, 162], [463, 296, 425, 464, 126, 625]]),
        ("random", [[4, 9]], [[277, 838, 143, 894, 367, 947], [463, 296, 425, 464, 126, 625]]),
        ("quasi_random", [], [[944, 121, 222, 726, 356, 642], [628, 157, 845, 893, 337, 787]]),
        (
            "quasi_random",
            [[2, 130], [3, 11]],
            [[855, 996, 878, 994, 770, 403], [531, 254, 83, 149, 835, 469]],
        ),
    ],
)
def test_version_1_states_resume_in_the_version_1_order(order, segments, expected):
    loader = ty.Loader(numbers(1000), 6, order, seed=7)
    state = {"version": 1, "records": "1000:533822772f33aaa0", "indices": None, "order": order, "seed": 7}
    loader.load_state_dict({**state, "epoch": 2, "segments": segments})
    batches = [batch.ids.tolist() for batch in loader]
    assert [batches[0], batches[-2]] == expected


def test_run_lengths_are_those_of_version_1():
    tables = [
        (600, 8),
        (10**5, 4096),
        (10**6, 4096),
        (10**6, 110_000),
        (10**4, 10**6),
        (10**9, 1),
        (99, 10**7),
    ]
    assert [run_length(count, count * size) for count, size in tables] == [18, 97, 128, 8, 4, 524_288, 1]


def test_random_parameters_are_those_of_version_1():
    options = {"transforms": {"image": [ty.RandomResizedCrop(2, report="box")]}, "seed": 7}
    loader = ty.Loader(
        images([picture()] * 2),
        2,
        map=lambda r, rng: {**r, "n": rng.bit_generator.random_raw() % 999},
        **options,
    )
    (batch,) = loader
    assert [batch["box"].tolist(), batch["n"].tolist()] == [[[24, 5, 32, 24], [31, 23, 17, 15]], [769, 735]]
