"""JSON Lines and CSV files of text."""

import csv
import gzip
import io
import json

import pytest

import tensoryard as ty
from tests.packing.support import columns, pack, pieces, quietly, skipping, write

ROWS = [
    {"text": " = A title = \n", "label": "news", "id": 1},
    {"text": 'He said "no", twice; then left.', "label": "café", "id": 2},
    {"text": "123", "label": "news", "id": 3},
    {"text": "long " * 30_000, "label": "news", "id": 4},
]
EXPECTED = {name: [row[name] for row in ROWS] for name in ROWS[0]}
JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def as_csv(rows, delimiter=","):
    writer = csv.DictWriter(file := io.StringIO(), list(rows[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue()


def compressed(name, text):
    if name.endswith(".zst"):
        return pytest.importorskip("pyarrow").compress(text.encode(), "zstd", asbytes=True)
    return gzip.compress(text.encode()) if name.endswith(".gz") else text.encode()


@pytest.mark.parametrize("compression", ["", ".gz", ".zst"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", JSON_LINES),
        ("a.csv", as_csv(ROWS)),
        ("a.csv", "\ufeffOur corpus, second edition\n\n" + as_csv(ROWS, ";")),
        ("a.tsv", as_csv(ROWS, "\t")),
    ],
    ids=["json", "csv", "titled", "tabs"],
)
def test_text_stays_as_it_is(tmp_path, name, text, compression):
    name += compression
    assert columns(quietly(write(tmp_path, {name: compressed(name, text)}) / name)) == EXPECTED


def test_one_column_and_no_header(tmp_path):
    texts = ["a; b", "text", "c; d, e"]
    write(
        tmp_path, {"a.csv": as_csv([{"text": text} for text in texts]), "b.csv": '3,"Wall St. claws back"\n'}
    )
    write(tmp_path, {"c.csv": as_csv([{"text": text} for text in texts], ";")})
    assert columns(pack(tmp_path / "a.csv")) == columns(pack(tmp_path / "c.csv")) == {"text": texts}
    assert columns(pack(tmp_path / "b.csv")) == {"column1": [3], "column2": ["Wall St. claws back"]}


def test_rows_without_prose_pack_only_when_asked(tmp_path):
    path = write(tmp_path, {"a.csv": "id,kind\n7,cat\n"}) / "a.csv"
    with pytest.raises(ty.SchemaError, match="no column names images.*fields="):
        pack(path)
    assert columns(pack(path, fields=["id", "kind"])) == {"id": [7], "kind": ["cat"]}
    with pytest.raises(ty.SchemaError, match="no column names images"):
        pack(write(tmp_path, {"b.csv": "image_id,caption\n7,a cat on a mat\n"}) / "b.csv")


@pytest.mark.parametrize("files", [1, 40])
def test_workers_share_one_file_or_take_one_each(tmp_path, small_pieces, files):
    ids = [list(range(n, n + 200 // files)) for n in range(0, 200, 200 // files)]
    for n, some in enumerate(ids):
        text = "".join(json.dumps({"input_ids": [i] * (1 + i % 3)}) + "\n" for i in some)
        write(tmp_path, {f"c4-{n}.json.gz": gzip.compress(text.encode())})
    assert len(pieces(tmp_path)) >= 20
    assert columns(pack(tmp_path, workers=2)) == {"input_ids": [[i] * (1 + i % 3) for i in range(200)]}


def test_bad_lines_are_named_or_skipped(tmp_path):
    good = '{"text": "déjà vu"}\n'.encode()
    path = write(tmp_path, {"a.jsonl": good * 3 + b'{"text": null}\n{"text": "\xff"}\n{"te'}) / "a.jsonl"
    with pytest.raises(ty.SchemaError, match="^a.jsonl, line 4: field 'text' is null"):
        pack(path)
    packed, skipped = skipping(path)
    assert len(packed["text"]) == 3 and [entry[:15] for entry in skipped] == [
        f"a.jsonl, line {n}" for n in "456"
    ]


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.jsonl.zst"])
def test_a_cut_file_is_noticed(tmp_path, name):
    whole = compressed(name, "".join(json.dumps({"text": f"document {n**9}"}) + "\n" for n in range(20_000)))
    with pytest.raises(ty.CorruptError, match=f"^{name}, after line .*cut"):
        pack(write(tmp_path, {name: whole[:-500]}) / name)


def test_a_key_that_comes_late_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr("tensoryard.packing.sources._text._SAMPLE_BYTES", 1)
    with pytest.warns(UserWarning, match="1 value.* of 'url'"):
        pack(write(tmp_path, {"a.jsonl": '{"text": "a"}\n{"text": "b", "url": "c"}\n'}))
