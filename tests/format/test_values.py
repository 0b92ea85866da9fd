import json
from collections import Counter, OrderedDict, defaultdict
from pathlib import Path, PurePosixPath

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tensoryard.errors import CorruptError, SchemaError
from tensoryard.format._values import MAX_DEPTH, decode, encode, from_tree, same_value, to_tree

VALUES = [
    *(None, True, 0, -(2**53) - 1, 1.0, -0.0, float("nan"), float("-inf"), complex(1, float("inf"))),
    *("", "é\0", "\ud83d\ude00", "\udc80", "😀", b"", b"\xff", bytearray(b"a")),
    *([], (), {}, set(), frozenset({1}), torch.Size([2, 3]), torch.bfloat16, torch.device("cuda", 1)),
    {1: "a", "1": "b", (1, b"x"): None, None: [("list",)], 2.5: {np.int8(3): 1}},
    OrderedDict(b=1, a=Counter({3: 2})),
    *(np.float64(2), np.bool_(True), np.str_(""), np.bytes_(b"a"), np.datetime64("2020-01-01")),
    *(np.zeros((0, 3)), np.array(3), np.arange(6, dtype=">i2").reshape(2, 3).T, np.array(["a", "bc"])),
    *(torch.tensor(3), torch.zeros(0, 4), torch.arange(6.0).reshape(2, 3).T, torch.tensor([1j]).conj()),
    *(torch.ones(2, dtype=torch.bfloat16), torch.ones(2).to(torch.float8_e4m3fn), torch.tensor([True])),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: ascii(value)[:30])
def test_values_come_back_with_their_types(value):
    for back in decode(encode(value)), from_tree(json.loads(json.dumps(to_tree(value), allow_nan=False))):
        assert type(back) is type(value) and repr(back) == repr(value)


keys = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()


@given(st.recursive(keys | st.sets(keys), lambda v: st.lists(v) | st.tuples(v) | st.dictionaries(keys, v)))
def test_any_nesting_round_trips(value):
    assert decode(encode(value)) == value
    assert encode(decode(encode(value))) == encode(value)


def test_an_int_may_have_any_size():
    assert decode(encode(-(7**20000))) == -(7**20000)


def test_the_stored_form_is_pinned():
    value = {"w": torch.tensor([1, 2], dtype=torch.int16), 7: (2**64, {b"k"}, float("inf"))}
    text = (
        b'["dict","w",["tensor","int16",[2],4],'
        b'7,["tuple",["int","0x10000000000000000"],["set",["bytes","aw=="]],["float","inf"]]]'
    )
    stored = (
        b"tyv1" + bytes.fromhex("8160f690c4c6c543") + len(text).to_bytes(8, "little") + text + b"\1\0\2\0"
    )
    assert encode(value) == stored
    assert repr(decode(stored)) == repr(value)


def test_equal_values_compare_equal():
    one, two = torch.ones(2), torch.zeros(2)
    assert encode({0, 8, 16}) == encode({16, 8, 0})
    assert same_value(encode({"a": one, "b": two}), encode({"b": two, "a": one}))
    assert not same_value(encode({"a": one, "b": two}), encode({"b": one, "a": two}))
    assert not same_value(encode(OrderedDict(a=1, b=2)), encode(OrderedDict(b=2, a=1)))
    assert not same_value(encode(1), encode(1.0))


@pytest.mark.parametrize(
    "bad",
    [object(), defaultdict(int), np.array([None]), torch.eye(2).to_sparse(), {torch.ones(1): 1}, {len: 1}],
    ids=lambda bad: type(bad).__name__,
)
def test_a_refusal_names_the_key_path(bad):
    with pytest.raises(SchemaError, match="'optim/1/state'"):
        encode({"optim": [0, {"state": bad}]})


def test_cycles_and_deep_nesting_are_refused():
    value = []
    for _ in range(MAX_DEPTH - 1):
        value = [value]
    assert decode(encode(value)) == value
    with pytest.raises(SchemaError, match="limit of 100"):
        encode([value])
    value.append(value)
    with pytest.raises(SchemaError, match="contains itself"):
        encode(value)


def test_every_flipped_or_missing_byte_is_noticed():
    data = encode({"a": np.arange(3)})
    for at in range(len(data)):
        for damaged in data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]:
            with pytest.raises(CorruptError, match="key 'k'"):
                decode(damaged, "key 'k'")


def test_paths_keep_their_type_and_any_name():
    paths = [Path("a b/\udcff"), PurePosixPath("/x"), {Path("key"): 1}]
    assert (found := decode(encode(paths))) == paths and list(map(type, found)) == list(map(type, paths))
