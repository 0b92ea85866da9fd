import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensoryard as ty
from tests.samples import numbers, same, table_of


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
