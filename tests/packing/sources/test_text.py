"""JSON Lines and CSV files of text."""

import csv
import gzip
import io
import json

import pytest

import tensoryard as ty
from tests.packing.support import columns, pack, pieces, quietly, refused, skipping, write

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
    with pytest.raises(ty.SchemaError, match="no column names images.*fields=.*'id': '7'"):
        pack(path)
    wide = write(tmp_path, {"wide.csv": "label,pixel0,pixel1\n7,0,255\n"}) / "wide.csv"
    assert columns(quietly(wide)) == {"label": [7], "pixel0": [0], "pixel1": [255]}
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
    path = write(tmp_path, {"a.jsonl": good * 3 + b'[1]\n{"text": "\xff"}\n{"te'}) / "a.jsonl"
    with pytest.raises(ty.SchemaError, match="^a.jsonl, line 4: .* is no JSON object"):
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


@pytest.mark.parametrize("odd", [{"text": None}, {}, {"text": "b", "url": "c"}])
def test_a_null_or_a_key_that_comes_late(tmp_path, odd):
    many = [{"text": "a" * 9000}] * 150
    path = write(tmp_path, {"a.jsonl": "\n".join(map(json.dumps, [*many, odd]))}) / "a.jsonl"
    table = quietly(path)
    assert table[-1] == {"text": None, **odd} and table.schema[[*{"text": 0, **odd}][-1]] == ty.Optional(
        ty.Text()
    )
    write(tmp_path, {"a.jsonl": "\n".join(map(json.dumps, [*many, odd, *many]))})
    with pytest.raises(ty.SchemaError, match="^a.jsonl, line 151: .*ty.Optional"):
        pack(path)
    assert quietly(path, map=lambda row: {"row": row})[150] == {"row": odd}


def test_a_key_that_a_shard_lacks(tmp_path):
    write(tmp_path, {"0.jsonl": '{"text": "a"}', "1.jsonl": '{"text": "b", "year": 1999}'})
    assert columns(quietly(tmp_path)) == {"text": ["a", "b"], "year": [None, 1999]}


@pytest.mark.parametrize("other", ["Body", "Year"])
def test_a_heading_that_is_also_a_cell(tmp_path, other):
    rows = [
        {"Title": "Title" if n == 7 else f"Book {n}", other: f"{other} of {n} in a few words"}
        for n in range(100)
    ]
    table = quietly(write(tmp_path, {"a.csv": as_csv(rows)}) / "a.csv")
    assert list(table) == rows


@pytest.mark.parametrize("before", [1, 300])
@pytest.mark.parametrize(
    "texts", [['" Stay here .'], ['"open', "between", 'shut"'], ['"Hi" he said', '"So"']]
)
def test_quotes_in_a_file_with_tabs_may_be_only_text(tmp_path, texts, before):
    texts = ["plain words"] * before + texts + ["the end"]
    lines = "".join(f"{n}\t{text}\n" for n, text in enumerate(texts))
    path = write(tmp_path, {"a.tsv": "id\tsentence\n" + lines}) / "a.tsv"
    assert columns(quietly(path)) == {"id": list(range(len(texts))), "sentence": texts}


def test_a_cut_file_with_tabs_and_real_quotes_is_refused(tmp_path):
    text = as_csv([{"id": n, "text": "two\nlines"} for n in range(3)], "\t")
    with pytest.raises(ty.CorruptError, match="line 6: a quote"):
        pack(write(tmp_path, {"a.tsv": text[:-5]}) / "a.tsv")


def test_another_encoding_must_be_named(tmp_path):
    rows = [{"text": "Привет, мир", "label": "да"}, {"text": "Пока", "label": "нет"}]
    path = write(tmp_path, {"a.csv": as_csv(rows).encode("cp1251")}) / "a.csv"
    refused("a.csv, line 2: .*encoding=", path)
    assert list(quietly(path, encoding="cp1251")) == rows


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("chunk", [7, 1 << 20])
def test_an_array_of_records(tmp_path, monkeypatch, indent, chunk):
    monkeypatch.setattr("tensoryard.packing.sources._row_files._CHUNK_CHARACTERS", chunk)
    text = json.dumps(ROWS[:3], indent=indent)
    path = write(tmp_path, {"train.json": "\ufeff" + text + "\r\n"}) / "train.json"
    assert list(quietly(path)) == ROWS[:3]
    for damaged in text[:-1], text[:-9], text + text:
        with pytest.raises(ty.CorruptError, match="^train.json, at or after item"):
            pack(write(tmp_path, {"train.json": damaged}) / "train.json")
    write(tmp_path, {"train.json": json.dumps({"data": ROWS[:3]}, indent=indent)})
    refused("one JSON value", path)


@pytest.mark.parametrize(
    "names",
    [
        ["question", "Is it right or not?"],
        ["Said", "2019"],
        ["Said", "Orig."],
        ["What was it that they said?", "Age"],
    ],
)
def test_a_heading_that_is_long_or_a_number(tmp_path, names):
    others = [31, 47] if names[1] == "Age" else ["yes", "no"]
    rows = [dict(zip(names, [f"some words of row number {n}", other])) for n, other in enumerate(others)]
    packed = columns(quietly(write(tmp_path, {"a.csv": as_csv(rows)}) / "a.csv"))
    assert packed == {name: [row[name] for row in rows] for name in names}
