from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensoryard as ty
from tests.transfer.conftest import held
from tests.transfer.test_transfers import selections

DTYPES = [
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
]


@given(st.data())
def test_adding_matches_a_plain_loop(device, data):
    torch.manual_seed(0)
    size, dtype = data.draw(st.integers(1, 25)), data.draw(st.sampled_from(DTYPES))
    row = data.draw(st.sampled_from([(), (3,), (0,), (2, 5), (67,)]))
    selection, chosen = data.draw(selections(size))

    def noise(count):
        return (torch.randn(count, *row, dtype=torch.cdouble if dtype.is_complex else None) * 40).to(dtype)

    rows, expected, values = ty.HostRows((size, *row), dtype, device), noise(size), noise(len(chosen))
    rows.load_state_dict({"rows": expected})
    rows.add(values.to(device), **selection)
    for at, value in zip(chosen, values):
        expected[at] += value
    assert torch.equal(rows.pull(range(size)).wait().cpu(), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_float_is_rounded_as_torch_rounds_it(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    generator = torch.Generator().manual_seed(0)
    others = [every[torch.randperm(2**16, generator=generator)] for _ in range(8)]
    terms = torch.stack([every, -every, every.roll(1), every.roll(-1030), *others])
    rows = ty.HostRows(terms.shape, dtype)
    rows.state_dict()["rows"].copy_(every)
    rows.add(terms, range(len(terms)))
    torch.testing.assert_close(rows.state_dict()["rows"], every + terms, rtol=0, atol=0, equal_nan=True)


def test_threads_lose_no_update_to_a_row_that_repeats(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    index, values = torch.randint(50, (100_000,)), torch.randn(100_000, 16)
    rows = ty.HostRows((50, 16))
    rows.add(values, index)
    assert torch.equal(rows.state_dict()["rows"], torch.zeros(50, 16).index_add_(0, index, values))


def test_an_add_takes_its_turn_and_its_own_copy():
    rows, values = ty.HostRows((2,)), torch.ones(2)
    with held(rows._stream):
        rows.push(values, [0, 1])
        before = rows.pull([0, 1])
        rows.add(values, [1, 1])
        values.fill_(50)
    assert before.wait().tolist() == [1, 1] and rows.pull([0, 1]).wait().tolist() == [1, 3]


def test_what_cannot_be_added_is_refused():
    with pytest.raises(ValueError, match="torch.bool cannot be added"):
        ty.HostRows((2,), torch.bool).add(torch.ones(1, dtype=torch.bool), [0])
    with pytest.raises(IndexError):
        ty.HostRows((2,)).add(torch.ones(1), [2])
    with pytest.raises(ty.MismatchError, match="values has 2 rows"):
        ty.HostRows((2,)).add(torch.ones(2), [0])


def test_a_table_can_be_added_to_itself():
    rows = ty.HostRows((3,))
    rows.add(rows.state_dict()["rows"].copy_(torch.tensor([1, 10, 100])), [1, 2, 0])
    assert rows.pull([0, 1, 2]).wait().tolist() == [101, 11, 110]


def test_callers_on_several_threads_lose_no_update():
    rows, index = ty.HostRows((4, 64), "int64"), torch.arange(4).repeat(500)
    ones = torch.ones(2000, 64, dtype=torch.int64)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda values: rows.add(values, index), [ones, ones.T.contiguous().T] * 100))
    assert (rows.state_dict()["rows"] == 200 * 500).all()
