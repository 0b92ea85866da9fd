import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open

import tensoryard as ty
from tests.samples import same, table_of

DTYPES = [
    *("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
    *("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2", "complex64", "complex128"),
]


def round_trip(field, value):
    writer = ty.TableWriter(None, {"x": field})
    writer.put({"x": value})
    return writer.close()[0]["x"]


def random_tensor(dtype, shape, seed):
    dtype = getattr(torch, dtype)
    top = 2 if dtype == torch.bool else 256
    noise = np.random.default_rng(seed).integers(0, top, (math.prod(shape) + 1) * dtype.itemsize, np.uint8)
    return torch.from_numpy(noise).view(dtype)[1:].reshape(shape)


@given(
    st.sampled_from(DTYPES),
    st.lists(st.none() | st.integers(0, 3), max_size=3),
    st.lists(st.integers(0, 4), min_size=1, max_size=6),
)
def test_any_array_comes_back_bit_for_bit(dtype, shape, lengths):
    values = [random_tensor(dtype, [n if side is None else side for side in shape], n) for n in lengths]
    writer = ty.TableWriter(None, {"x": ty.Array(dtype, shape)})
    assert [writer.put((value,)) for value in values] == list(range(len(values)))
    assert same([writer.get(i)["x"] for i in range(len(values))], values)
    table = writer.close()
    assert same([record["x"] for record in table], values)
    column = table.take(range(len(values)))["x"]
    assert isinstance(column, list) == (None in shape)
    assert same(list(column), values)


@pytest.mark.parametrize("dtype", [name for name in DTYPES if name != "complex128"])
def test_stock_safetensors_opens_a_part(tmp_path, dtype):
    fixed, flat = random_tensor(dtype, (5, 3), 0), [random_tensor(dtype, (n,), n) for n in range(5)]
    schema = {"odd": ty.Array("uint8"), "fixed": ty.Array(dtype, (3,)), "flat é": ty.Array(dtype, (None,))}
    table_of(schema, {"odd": range(5), "fixed": fixed, "flat é": flat}, tmp_path)
    (part,) = tmp_path.glob("*.safetensors")
    with safe_open(part, "pt") as file:
        assert same(file.get_tensor("fixed"), fixed)
        assert file.get_tensor("__ty/offsets/flat é").tolist() == [0, 0, 1, 3, 6, 10]
        assert same(file.get_tensor("flat é")[6:], flat[4])


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("uint8", 256),
        ("uint8", -1),
        ("uint64", -1),
        ("int8", np.uint8(200)),
        ("int64", 1.5),
        ("int64", float("nan")),
        ("int64", 2.0**63),
        ("int64", 2**63),
        ("int64", 2**70),
        ("float32", 2**24 + 1),
        ("float64", 2**53 + 1),
        ("float32", 1e300),
        ("float16", 0.1),
        ("bfloat16", torch.tensor(1.001)),
        ("float8_e4m3fn", 1000),
        ("float32", 1j),
        ("bool", 2),
        ("int64", "3"),
        ("int64", None),
        ("int64", [1]),
        ("float32", torch.zeros(()).to("meta")),
    ],
)
def test_a_value_that_would_change_is_refused(dtype, value):
    with pytest.raises(ty.SchemaError, match="record 0, field 'x'"):
        round_trip(ty.Array(dtype), value)


@pytest.mark.parametrize(
    ("dtype", "value", "expected"),
    [
        ("float32", 0.1, np.float32(0.1)),
        ("float16", float("inf"), float("inf")),
        ("int8", 3.0, 3),
        ("bool", 1, True),
        ("uint64", [2**63 + 1, 1], [2**63 + 1, 1]),
        ("bf16", [1, 0.5], [1, 0.5]),
        (np.float32, torch.tensor([1.5], dtype=torch.bfloat16), [1.5]),
        (torch.int32, np.array([1, 2], ">i8"), [1, 2]),
        ("float32", torch.arange(4.0, requires_grad=True).reshape(2, 2).T, [[0, 2], [1, 3]]),
        ("float32", [torch.tensor(1.0, requires_grad=True)], [1]),
        ("complex64", torch.tensor([1j]).conj(), [-1j]),
    ],
)
def test_a_value_that_stays_the_same_is_converted(dtype, value, expected):
    assert round_trip(ty.Array(dtype, np.shape(expected)), value).tolist() == expected


def test_a_large_integer_among_floats_is_not_rounded():
    with pytest.raises(ty.SchemaError, match="would become"):
        round_trip(ty.Array("float64", (2,)), [2**53 + 1, 0.5])


def test_nan_survives_a_conversion():
    assert round_trip(ty.Array("float16"), float("nan")).isnan()


def test_an_empty_list_is_no_rows():
    assert round_trip(ty.Array("float32", (None, 4)), []).shape == (0, 4)


@pytest.mark.parametrize("value", [np.zeros((2, 3)), np.zeros(4), [[1, 2, 3, 4], [1]]])
def test_a_wrong_shape_is_refused(value):
    with pytest.raises(ty.SchemaError, match="shape"):
        round_trip(ty.Array("float32", (None, 4)), value)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        (ty.Text(), ""),
        (ty.Text(), "猫\0\n\udcff"),
        (ty.Bytes(), b""),
        (ty.Bytes(), bytes(range(256))),
        (ty.Json(), None),
        (ty.Json(), {"é": [1, 2.5, {"b": True}], "big": 2**70, "odd": "\udcff"}),
    ],
)
def test_plain_values_come_back(field, value):
    assert same(round_trip(field, value), value)
    assert same(table_of({"x": field}, [[value, value]]).take([1, 0])["x"], [value, value])


def circular():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        (ty.Text(), b"x", "expected str"),
        (ty.Bytes(), "x", "expected bytes"),
        (ty.Bytes(), 3, "expected bytes"),
        (ty.Json(), {1: 2}, "string keys"),
        (ty.Json(), float("nan"), "nan"),
        (ty.Json(), {"a": {1}}, "set"),
        (ty.Json(), circular(), "contains itself"),
    ],
)
def test_a_wrong_plain_value_is_refused(field, value, cause):
    with pytest.raises(ty.SchemaError, match=cause):
        round_trip(field, value)


@pytest.mark.parametrize(
    "schema",
    [
        {},
        [],
        {"": ty.Text()},
        {3: ty.Text()},
        {"__ty/x": ty.Text()},
        {"__metadata__": ty.Text()},
        {"x": ty.Text},
    ],
)
def test_a_bad_schema_is_refused(schema):
    with pytest.raises(ty.SchemaError):
        ty.TableWriter(None, schema)


@pytest.mark.parametrize("arguments", [("int65",), (object,), (None,), ("int8", (-1,)), ("int8", "ab")])
def test_a_bad_array_type_is_refused(arguments):
    with pytest.raises(ty.SchemaError):
        ty.Array(*arguments)
