import base64
import io
import pickle
import re
import tracemalloc
from functools import reduce
from unittest import mock

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensoryard as ty
from tensoryard.table import reader_of
from tests.samples import images, numbers, picture, same, table_of


def words(values, path=None):
    return table_of({"word": ty.Text()}, [[f"w{value}" for value in values]], path)


@given(st.data())
def test_views_of_views_match_lists(data):
    table = numbers(6).with_columns(words(range(6)))
    expected = list(range(6))
    for _ in range(4):
        if data.draw(st.booleans()):
            ids = data.draw(st.lists(st.integers(-len(expected), len(expected) - 1), min_size=1, max_size=8))
            table, expected = table.select(ids), [expected[i] for i in ids]
        else:
            other = words(range(2)).with_columns(numbers(2))  # The same fields in another order.
            table, expected = ty.concat([table, other.select([]), other]), [*expected, 0, 1]
    table = pickle.loads(pickle.dumps(table))
    assert same(list(table), [{"x": torch.tensor(x), "word": f"w{x}"} for x in expected])
    columns = table.take(range(len(expected)))
    assert same(columns, {"x": torch.tensor(expected), "word": [f"w{x}" for x in expected]})


def test_a_table_is_a_dataset(tmp_path):
    table = numbers(10, tmp_path)
    loader = torch.utils.data.DataLoader(table, batch_size=4, num_workers=1)
    assert [batch["x"].tolist() for batch in loader] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert [record["x"] for record in table.select(slice(7, None))] == [7, 8, 9]
    assert table[-1]["x"] == table[torch.tensor(9)]["x"] == 9


def test_bad_ids_and_fields_are_named():
    table = numbers(3)
    for bad in (3, -4):
        with pytest.raises(IndexError, match=f"record {bad}.*3 records"):
            table[bad]
        with pytest.raises(IndexError, match=f"record {bad}.*3 records"):
            table.take([0, bad])
    for bad in ([0.5], [[0]], [True, False, True]):
        with pytest.raises(ValueError, match="integers"):
            table.take(bad)
    for bad in ([0.5], [[0]], [[True, False, True]]):
        with pytest.raises(ValueError, match="integers"):
            table.select(bad)
    with pytest.raises(TypeError, match="take"):
        table[0:2]
    with pytest.raises(ValueError, match="no field 'y'"):
        table.take([0], fields=["y"])


def test_tables_that_do_not_fit_together_are_refused():
    with pytest.raises(ty.MismatchError, match="3 and 2"):
        numbers(3).with_columns(words("ab"))
    with pytest.raises(ty.MismatchError, match="'x'"):
        numbers(3).with_columns(numbers(3))
    with pytest.raises(ty.MismatchError, match="0 and 1"):
        ty.concat([numbers(3), words("ab")])


def test_a_mask_selects_records():
    table = numbers(3)
    for mask in [True, False, True], np.array([True, False, True]), table.take(slice(None))["x"] != 1:
        assert table.select(mask).take([0, 1])["x"].tolist() == [0, 2]
    assert table.select([torch.tensor(2), torch.tensor(0)])[0]["x"] == 2
    with pytest.raises(ValueError, match="2 entries.*3 records"):
        table.select([True, False])


def test_rename_and_drop(tmp_path):
    pictures = images([picture(4, 5), picture(6, 3)], tmp_path)
    table = pictures.with_columns(words("ab")).with_columns(numbers(2))
    view = pickle.loads(pickle.dumps(table.rename({"x": "word", "word": "x", "image": "jpg"})))
    assert same(view[1], {"jpg": pictures[1]["image"], "x": "wb", "word": torch.tensor(1)})
    assert same(view.take([1])["jpg"], [pictures[1]["image"]])
    for part in tmp_path.glob("*.safetensors"):
        part.unlink()
    without = ty.open(tmp_path).with_columns(words("ab")).rename({"word": "text"}).drop(["image"])
    assert list(without) == [{"text": "wa"}, {"text": "wb"}]
    assert list(ty.pack(without, None, workers=0)) == list(without)
    for call, message in [
        (lambda: table.rename({"y": "z"}), "no field 'y'"),
        (lambda: table.rename({"x": "word"}), "both be named 'word'"),
        (lambda: table.rename({"x": ""}), "not empty"),
        (lambda: table.drop(["y"]), "no field 'y'"),
        (lambda: numbers(1).drop("x"), "needs a field"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def ids_in(views):
    return [view.take(slice(None))["x"].tolist() for view in views]


@pytest.mark.filterwarnings("ignore:the split of")
def test_split_shares_the_records_out():
    table = numbers(10)
    assert (
        ids_in(table.split([0.7, 0.3]))
        == ids_in(table.split([7, 3], seed=0))
        == [[0, 1, 2, 6, 7, 8, 9], [3, 4, 5]]
    )
    assert ids_in(table.split([0.7, 0.3], seed=1)) != ids_in(table.split([0.7, 0.3]))
    assert list(map(len, table.split([1 / 3] * 3))) == [3, 4, 3]
    assert list(map(len, numbers(0).split([0.5, 0.5]))) == [0, 0]
    for sizes in [0.5, 0.4], [1.5, -0.5], [8, 3], 0.9, []:
        with pytest.raises(ValueError, match="add up to 1"):
            table.split(sizes)


@given(st.lists(st.integers(0, 3), max_size=80), st.booleans())
@pytest.mark.filterwarnings("ignore:the split of")
def test_a_stratified_split_shares_out_each_class(labels, as_text):
    field, values = (ty.Text(), list(map(str, labels))) if as_text else (ty.Array("uint8"), labels)
    table = numbers(len(labels)).with_columns(table_of({"label": field}, [values]))
    train, val = ids_in(table.split([0.8, 0.2], stratify="label"))
    assert sorted(train + val) == list(range(len(labels))) and abs(len(val) - 0.2 * len(labels)) <= 0.5
    for label in set(labels):
        assert abs([labels[i] for i in val].count(label) - 0.2 * labels.count(label)) < 1.5


def test_lengths(small_parts):
    lengths = np.arange(5000) % 7
    schema = {"flat": ty.Array("int16", (None,)), "wide": ty.Array("uint8", (2, None)), "text": ty.Text()}
    columns = [
        [[1] * n for n in lengths],
        [np.ones((2, n), "u1") for n in lengths],
        ["é" * n for n in lengths],
    ]
    table, expected = table_of(schema, columns), torch.from_numpy(lengths)
    assert same(table.lengths("flat"), expected) and same(table.lengths("wide"), expected)
    assert same(table.lengths("text"), 2 * expected)
    view = ty.concat([table.select([6, 4999]), table.select(slice(None, None, 2)), table])
    assert same(view.lengths("flat"), torch.cat([expected[[6, 4999]], expected[::2], expected]))
    with pytest.raises(ValueError, match="'x'.*no length"):
        numbers(1).lengths("x")


def test_a_concat_of_many_tables_is_read_as_one(tmp_path):
    table = ty.concat([words([n, -n], tmp_path / str(n)) for n in range(20)])
    assert table.take([39, 0, 6])["word"] == ["w-19", "w0", "w3"]
    assert len(reader_of(table).sources()) == 1
    (part,) = (tmp_path / "7").glob("*.safetensors")
    part.write_bytes(part.read_bytes().replace(b"w-7", b"w+7"))
    with pytest.raises(ty.CorruptError, match=part.name):
        table.verify()


def test_a_notebook_shows_thumbnails_and_escaped_text():
    schema = {"<b>": ty.Text(), "image": ty.Image(), "x": ty.Array("bfloat16", (100,))}
    texts = ["<script>alert(1)</script>\udc80", *["a" * 10_000] * 8]
    html = table_of(schema, [texts, [picture(100, 200)] * 9, np.ones((9, 100))])._repr_html_()
    assert "9 records" in html and "Image()" in html and "&lt;script&gt;" in html and "(100,)" in html
    assert "<script" not in html and "<b>" not in html and "a" * 200 not in html and html.encode()
    thumbnails = re.findall('base64,([^"]+)"', html)
    assert [PIL.Image.open(io.BytesIO(base64.b64decode(each))).size for each in thumbnails] == [(96, 48)] * 5


def test_sample_ids_are_read_on_first_use_in_little_memory(tmp_path):
    count = 400_000
    writer = ty.RankWriter(tmp_path, {"x": ty.Array("int32")})
    sample_ids = np.random.default_rng(0).permutation(count)
    writer.put_batch({"x": sample_ids}, sample_ids)
    writer.gather()
    tracemalloc.start()
    try:
        table = ty.open(tmp_path)
        assert len(table) == count and tracemalloc.get_traced_memory()[1] < count
        assert table[12345]["x"] == 12345
        assert tracemalloc.get_traced_memory()[1] < 32 * count
    finally:
        tracemalloc.stop()


def test_joining_columns_one_by_one_asks_each_field_a_fixed_number_of_times():
    tables = [numbers(2).rename({"x": f"x{n}"}) for n in range(100)]
    with mock.patch.object(ty.Array, "strips", autospec=True, side_effect=ty.Array.strips) as strips:
        joined = reduce(ty.Table.with_columns, tables)
        assert [column.item() for column in joined.take([1]).values()] == [1] * 100
    assert strips.call_count <= 300


def test_habits_from_other_libraries_are_answered():
    table = numbers(7)
    with pytest.raises(TypeError, match="stratify is the name of a field"):
        table.split([0.5, 0.5], stratify=[0, 1, 0, 1, 0, 1, 0])
    with pytest.raises(TypeError, match="seed must be an integer"):
        table.split([0.5, 0.5], seed=None)
    with pytest.raises(TypeError, match="got function"):
        table.select(lambda record: True)
    with pytest.warns(UserWarning, match="split of 0.01 is empty"):
        table.split([0.99, 0.01])
