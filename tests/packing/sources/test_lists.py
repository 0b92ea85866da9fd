"""CSV and JSON Lines lists of images."""

import json
import wave

import pytest

import tensoryard as ty
from tests.packing.support import JPEGS, columns, pack, quietly, refused, skipping
from tests.samples import same

CLEAN = "file,label\nimg/0.jpg,dog\nimg/1.jpg,café\nimg/2.jpg,dog\n"
CLEAN_COLUMNS = {"image": JPEGS[:3], "label": [1, 0, 1], "path": [f"img/{n}.jpg" for n in range(3)]}


@pytest.fixture
def listed(tmp_path):
    def listed(text, name="list.csv", folders=("img",), encoding="utf-8"):
        for folder in folders:
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
            for n, jpeg in enumerate(JPEGS):
                (tmp_path / folder / f"{n}.jpg").write_bytes(jpeg)
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return listed


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


CLEAN_JSON = json_lines(
    {"file": f"img/{n}.jpg", "label": name} for n, name in enumerate(["dog", "café", "dog"])
)
SPELLINGS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "quotes": CLEAN.replace(",", '","').replace("\n", '"\n"').join('""')[:-2],
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,\n"),
    "title": "My pets\n\n" + CLEAN,
    "title with a comma": "Pets, second edition\n" + CLEAN,
    "Excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "trailing commas": CLEAN.replace("\n", ",,\n"),
    "backslashes": CLEAN.replace("img/", ".\\img\\"),
    "accents apart": CLEAN.replace("é", "e\u0301"),
    "no header": CLEAN.partition("\n")[2],
    "other names": CLEAN.replace("file,label", "Foto,Rasse"),
    "row numbers": "".join(f"{n - 1 if n else ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
    "no folder or ending": CLEAN.replace("img/", "").replace(".jpg", ""),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_clean_result(listed, spelling):
    table = pack(listed(SPELLINGS[spelling]))
    assert columns(table) == CLEAN_COLUMNS and table.metadata == {"classes": ["café", "dog"]}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize(("text", "name"), [(CLEAN, "a.csv"), (CLEAN_JSON.replace("/", "\\\\"), "a.jsonl")])
def test_every_encoding_gives_the_clean_result(listed, text, name, encoding):
    path = listed(text.replace("\n", "\r\n\r\n"), name, encoding=encoding)
    if encoding != "utf-8-sig":
        refused(f"^{name}.*not text in UTF-8.*encoding=", path)
    table = pack(path, encoding=None if encoding == "utf-8-sig" else encoding)
    assert columns(table) == CLEAN_COLUMNS and table.metadata == {"classes": ["café", "dog"]}


@pytest.mark.parametrize(
    "text", [CLEAN_JSON, json.dumps(list(map(json.loads, CLEAN_JSON.splitlines())), indent=1)]
)
def test_a_json_file_of_lines_or_of_an_array(listed, text):
    assert columns(pack(listed(text, "train.json"))) == CLEAN_COLUMNS


@pytest.mark.parametrize("names", [["dog", "cat", "dog"], ["golden retriever", "cat", "golden retriever"]])
@pytest.mark.parametrize("ending", ["", ".jpg"])
def test_lines_of_an_id_and_a_name(listed, names, ending):
    table = pack(listed("".join(f"{n}{ending} {name}\n" for n, name in enumerate(names)), "train.txt"))
    assert columns(table) == CLEAN_COLUMNS and table.metadata == {"classes": sorted(set(names))}


def test_a_column_that_is_called_text_is_text(listed):
    packed = columns(pack(listed("image,text,text_length\n0.jpg,12.50,5\n1.jpg,100,3\n")))
    assert (packed["text"], packed["text_length"]) == (["12.50", "100"], [5, 3])


def test_nulls_and_lists_of_images(listed):
    rows = [
        {"images": ["0.jpg", "1.jpg"], "age": 3},
        {"images": [], "note": "a"},
        {"images": None, "age": None},
    ]
    table = pack(listed(json_lines(rows), "a.jsonl"))
    assert columns(table) == {
        "images": [JPEGS[:2], [], None],
        "age": [3, None, None],
        "note": [None, "a", None],
    }
    packed = columns(pack(listed(json_lines([{"image": "0.jpg", "text": "a"}, {"text": "b"}]), "a.jsonl")))
    assert packed == {"image": [JPEGS[0], None], "text": ["a", "b"], "path": ["img/0.jpg", None]}
    packed = columns(pack(listed("image,label,age,side\n0.jpg,0,,1.jpg\n1.jpg,1,NA,\n2.jpg,0,7,3.jpg\n")))
    assert (packed["age"], packed["side"]) == ([None, None, 7], [JPEGS[1], None, JPEGS[3]])


@pytest.mark.parametrize(
    ("name", "folders", "chosen"),
    [
        ("train.csv", ["train", "test"], "train"),
        ("trainLabels.csv", ["test_images", "train_images"], "train_images"),
        ("train.csv", ["train/train", "test/test"], "train/train"),
        ("lists/a.csv", ["images"], "images"),
    ],
)
def test_ids_find_their_folder(listed, name, folders, chosen):
    packed = columns(pack(listed("id,label\n3,0\n4,1\n5,1\n", name, folders), workers=2))
    assert packed["image"] == JPEGS[3:] and packed["label"] == [0, 1, 1]
    assert packed["path"][0].endswith(f"{chosen}/3.jpg")


def test_other_columns_become_fields(listed):
    text = "patient;image;age;score;Target;sick;mask;note\n007;img/0.jpg;30;0,5;1,0;TRUE;img/2.jpg;a,b\n"
    table = pack(listed(text + "12;img/1.jpg;41;2;0,0;FALSE;img/3.jpg;\n"))
    expected = {
        "image": JPEGS[:2],
        "label": [1, 0],
        "mask": JPEGS[2:4],
        "patient": ["007", "12"],
        "age": [30, 41],
    }
    expected |= {
        "score": [0.5, 2.0],
        "sick": [True, False],
        "note": ["a,b", ""],
        "path": ["img/0.jpg", "img/1.jpg"],
    }
    assert same(columns(table), expected) and table.metadata == {}
    assert list(pack(listed("image,caption\n0.jpg,A dog\n")).schema) == ["image", "caption", "path"]
    assert list(pack(listed("image\n0.jpg\n")).schema) == ["image", "path"]
    assert columns(pack(listed(CLEAN), {"label": ty.Text()})) == {"label": ["dog", "café", "dog"]}


def test_json_values_keep_their_types(listed):
    rows = [
        {"image": f"{n}.jpg", "label": n, "boxes": [[1, n / 2]] * n, "code": "1", "w": n or 0.5}
        for n in range(3)
    ]
    rows[1]["rare"] = {"a": 1}
    packed = columns(table := pack(listed(json_lines(rows), "a.jsonl")))
    assert table.schema["boxes"] == ty.Array("float64", (None, 2))
    assert all(
        packed[name] == [row.get(name) for row in rows] for name in ("label", "boxes", "code", "w", "rare")
    )


@pytest.mark.parametrize("line", [2, 6])
@pytest.mark.parametrize(
    ("row", "error", "cause"),
    [
        ("img/9.jpg,1", FileNotFoundError, "no image 'img/9.jpg'"),
        ("img/0.jpg,", ty.SchemaError, "'label' is null"),
        ("img/0.jpg,NaN", ty.SchemaError, "'label' is null"),
        ("img/0.jpg,l", ty.SchemaError, "'label'.*'l'"),
        (",1", ty.SchemaError, "names no image"),
        ("img/0.jpg,1,2", ty.SchemaError, "3 cells for 2 columns"),
        ("https://example.invalid/0.jpg,1", ty.SchemaError, "is a URL"),
        ("img/cut.jpg,1", ty.DecodeError, "cut"),
    ],
)
def test_a_bad_row_is_named_or_skipped(listed, tmp_path, line, row, error, cause):
    lines = ["file,label", *(f"img/{n % 6}.jpg,{n}" for n in range(10))]
    path = listed("\n".join([*lines[: line - 1], row, *lines[line - 1 :]]))
    (tmp_path / "img/cut.jpg").write_bytes(JPEGS[0][:-50])
    with pytest.raises(error, match=f"^list.csv, line {line}.*{cause}"):
        pack(path)
    packed, (skipped,) = skipping(path)
    assert packed["label"] == list(range(10)) and skipped.startswith(f"list.csv, line {line}")


@pytest.mark.parametrize(
    ("first", "second", "delimiter"), [("1", '"1,203"', ","), ("1", "1,203", ";"), ("0,5", "1.203", ";")]
)
def test_a_number_with_two_readings_is_refused(listed, first, second, delimiter):
    rows = [("file", "label", "size"), ("0.jpg", "a", first), ("1.jpg", "b", second)]
    with pytest.raises(ty.SchemaError, match="line 3: field 'size' is '1.203'.*thousands"):
        pack(listed("\n".join(map(delimiter.join, rows))))


def test_a_text_file_of_paths_and_numbers(listed):
    assert columns(pack(listed("img/0.jpg 7\nimg/1.jpg 3\n")))["label"] == [7, 3]


def test_a_first_row_without_its_image_is_not_taken_for_a_header(listed):
    with pytest.raises(FileNotFoundError, match="line 1: .*'gone'"):
        pack(listed("gone,dog\n1,dog\n2,cat\n3,cat\n"))


def test_a_bad_json_line_is_named_or_skipped(listed):
    packed, skipped = skipping(listed("My pets\n" + CLEAN_JSON + '[1]\n{"file": "img/0.j', "a.jsonl"))
    assert packed == CLEAN_COLUMNS
    assert [entry.partition(":")[0] for entry in skipped] == [f"a.jsonl, line {n}" for n in (1, 5, 6)]


@pytest.mark.parametrize(
    ("text", "folders", "error", "cause"),
    [
        ("id,label\n1,a\n", ["a", "b"], ty.SchemaError, r"column 'id' are in each of \['a', 'b'\]"),
        ("x,y\n1,2\n3,4\n", ["a"], ty.SchemaError, r"any of the columns \['x', 'y'\]"),
        ("x,y\nu,v\n", ["a"], ty.SchemaError, "no column names images"),
        ("x,y\nu.jpg,v\n", [], FileNotFoundError, "none of its images, such as 'u.jpg'"),
        ("file,a,a\n0.jpg,1,2\n", ["a"], ty.SchemaError, "same name"),
        ('file,label\n0.jpg,a\n1.jpg,"b\n2.jpg,c\n', ["a"], ty.CorruptError, "line 3: a quote"),
        ("PK\3\4\0\0" + "x" * 50, [], ty.SchemaError, "not text"),
    ],
)
def test_an_ambiguous_or_foreign_list_is_refused(listed, text, folders, error, cause):
    with pytest.raises(error, match=f"^list.csv.*{cause}"):
        pack(listed(text, folders=folders))


def test_an_id_with_two_files_is_refused(listed, tmp_path):
    path = listed("id,label\n0,a\n1,b\n")
    (tmp_path / "img/1.png").touch()
    with pytest.raises(ty.SchemaError, match="line 3: .*1.jpg or .*1.png"):
        pack(path)


def test_the_folder_of_a_list_points_to_the_list(listed, tmp_path):
    listed("id,label\n0,a\n", "train.csv", ["train", "test"])
    with pytest.warns(UserWarning, match="train.csv, pack that file"):
        pack(tmp_path, classes="sorted")


def test_a_json_key_that_cannot_name_a_field_is_placed(listed):
    with pytest.raises(ty.SchemaError, match="^a.jsonl: "):
        pack(listed(json_lines([{"image": "0.jpg", "label": 1, "": 2}]), "a.jsonl"))


def test_sounds_with_their_transcripts(tmp_path):
    pytest.importorskip("av")
    for name in "a1", "a2":
        (tmp_path / "wavs").mkdir(exist_ok=True)
        with wave.open(str(tmp_path / f"wavs/{name}.wav"), "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes(bytes(200))
    said = ['"Printing," he said in the only sense', "and then he was quiet again"]
    (tmp_path / "metadata.csv").write_text(f"a1|{said[0]}|{said[0]}\na2|{said[1]}|{said[1]}\n")
    table = quietly(tmp_path / "metadata.csv")
    assert [(len(record["audio"]), record["column2"]) for record in table] == [(100, text) for text in said]
    assert same(list(quietly(tmp_path / "metadata.csv", copy=False)), list(table))
    (tmp_path / "wavs/metadata.csv").write_text("file_name,text\na2.wav,two\na1.wav,one\n")
    assert [record["text"] for record in quietly(tmp_path / "wavs")] == ["one", "two"]
