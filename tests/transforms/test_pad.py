import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

import tensoryard as ty
from tensoryard import transforms as T
from tests.samples import images, picture, same, table_of
from tests.text.support import documents, lognormal


def padded(field, values, *steps):
    (batch,) = ty.Loader(table_of({"x": field}, [values]), len(values), transforms={"x": steps}, workers=0)
    return batch


@given(
    st.sampled_from([(None,), (None, 2), (2, None), (None, None)]),
    st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1, max_size=4),
    st.none() | st.integers(0, 6),
    st.sampled_from(["left", "right"]),
    st.sampled_from([(7, None), (0, "int64"), (-100, "int64"), (0.5, torch.bfloat16)]),
    st.booleans(),
)
def test_pad_equals_padding_each_sample(shape, sizes, length, side, filling, after_python):
    shapes = [[fixed or size for fixed, size in zip(shape, pair)] for pair in sizes]
    arrays = [np.arange(1, 1 + np.prod(each)).reshape(each) for each in shapes]
    (value, dtype), axis = filling, shape.index(None)
    step = ty.Pad(length, value, mask="mask", side=side, truncate=length is not None, dtype=dtype)
    batch = padded(ty.Array("uint16", shape), arrays, *[torch.clone] * after_python, step)

    largest = np.max(shapes, 0)
    largest[axis] = largest[axis] if length is None else length
    assert batch["x"].dtype == {None: torch.uint16, "int64": torch.int64}.get(dtype, dtype)
    for array, row, mask in zip(arrays, batch["x"], batch["mask"]):
        kept = array.take(range(min(array.shape[axis], largest[axis])), axis).astype(float)
        widths = [(0, missing) for missing in largest - kept.shape]
        widths[axis] = widths[axis][:: -1 if side == "left" else 1]
        assert row.tolist() == np.pad(kept, widths, constant_values=value).tolist()
        assert same(mask, torch.from_numpy(np.pad(np.ones(kept.shape[axis], np.int64), widths[axis])))


def test_pad_changes_no_number_and_cuts_only_when_told():
    tokens = ty.Array("int32", (None,))
    with pytest.raises(ValueError, match="record 1 has length 3.*truncate=True"):
        padded(tokens, [[1], [1, 2, 3]], ty.Pad(2))
    with pytest.raises(ty.SchemaError, match="300 would become"):
        padded(tokens, [[300]], ty.Pad(dtype="uint8"))
    with pytest.raises(ValueError, match="name of another column"):
        padded(tokens, [[1]], ty.Pad(mask="x"))
    for options in {"side": "top"}, {"truncate": True}, {"mask": True}, {"value": -1, "dtype": "uint8"}:
        with pytest.raises(ValueError, match=next(iter(options))):
            ty.Pad(**options)


def test_a_length_on_images_is_refused():
    table = images([picture(4, 6), picture(5, 3)])
    with pytest.raises(ValueError, match=r"RandomCrop\(size, padding=\)"):
        ty.Loader(table, 2, transforms={"image": [ty.Pad(4), ty.RandomCrop(3)]})
    with pytest.raises(ValueError, match="RandomCrop"):
        next(iter(ty.Loader(table, 2, transforms={"image": [torch.clone, ty.Pad(4)]})))
    with pytest.raises(ValueError, match="RandomCrop"):
        padded(ty.Array("uint8", (3, 4, 4)), np.zeros((1, 3, 4, 4)), ty.RandomCrop(3), ty.Pad(4))
    (batch,) = ty.Loader(table, 2, transforms={"image": [ty.Pad()]})
    assert batch["image"].shape == (2, 3, 5, 6)


@pytest.mark.parametrize("after", [[], [torch.neg]])
def test_each_batch_is_padded_to_its_own_longest(after):
    table = documents(lognormal(203, mean=5))
    steps = [ty.Pad(mask="mask", dtype="int64"), *after]
    for batch in ty.Loader(table, 4, "random", transforms={"tokens": steps}):
        expected = pad_sequence(table.take(batch.ids)["tokens"], batch_first=True).long()
        assert same(batch["tokens"], -expected if after else expected)
        assert same(batch["mask"], (expected != 0).long())


def test_a_missing_pad_token_is_refused_at_once():
    with pytest.raises(ValueError, match="pad with the eos token"):
        ty.Pad(value=None)


@pytest.mark.parametrize(("other", "labels"), [("input_ids", [5]), ("tokens", [5]), ("prompt", [-100])])
def test_the_labels_of_tokens_are_not_padded_with_zero_by_default(other, labels):
    table = table_of(
        dict.fromkeys([other, "labels"], ty.Array("int64", (None,))), [[[1], [2, 3]], [labels, [6, 7]]]
    )
    with pytest.raises(ValueError, match=r"Pad\(value=-100\)"):
        ty.Loader(table, 2, transforms={other: [T.Pad()], "labels": [T.Pad()]})
    for value in (-100, 0):
        (batch,) = ty.Loader(table, 2, transforms={other: [T.Pad()], "labels": [T.Pad(value=value)]})
        assert batch["labels"].tolist() == [[*labels, value], [6, 7]]


def test_other_labels_are_padded_with_zero():
    table = table_of({"labels": ty.Array("int64", (None,))}, [[[1], [2, 3]]])
    assert next(iter(ty.Loader(table, 2, transforms={"labels": [T.Pad()]})))["labels"].tolist() == [
        [1, 0],
        [2, 3],
    ]
