import math
from itertools import pairwise, product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensoryard as ty
from tensoryard.checkpoint._boxes import cover_fault, cut_into_slabs, slabs
from tensoryard.checkpoint.planner import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
    TensorWriteData,
    WriteItem,
    WriteItemType,
    plan_writes,
)


def item(name, size, offsets=None, sizes=None, dtype=torch.uint8):
    chunk = ChunkStorageMetadata(torch.Size(offsets or [0] * len(size)), torch.Size(sizes or size))
    data = TensorWriteData(chunk=chunk, properties=TensorProperties(dtype=dtype), size=torch.Size(size))
    kind = WriteItemType.SHARD if sizes else WriteItemType.TENSOR
    return WriteItem(index=MetadataIndex(name, chunk.offsets), type=kind, tensor_data=data)


def loads(plans):
    return [sum(entry.tensor_storage_size() or 0 for entry in plan) for plan in plans]


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 24), (torch.float16, 12), (torch.int8, 6)])
def test_storage_size_is_the_items_own(dtype, size):
    assert item("t", (2, 3), dtype=dtype).tensor_storage_size() == size
    assert item("t", (8, 3), (4, 0), (2, 3), dtype).tensor_storage_size() == size
    assert WriteItem(MetadataIndex("b"), WriteItemType.BYTE_IO).tensor_storage_size() is None


def test_types_behave_as_torchs():
    assert len({MetadataIndex("a", [1], index=0), MetadataIndex("a", torch.Size([1]), index=5)}) == 1
    assert MetadataIndex("a", [1]) != MetadataIndex("a")
    properties = TensorProperties.create_from_tensor(torch.ones(2, dtype=torch.half, requires_grad=True))
    assert properties == TensorProperties(torch.half, torch.strided, True, torch.contiguous_format, False)


def test_copies_go_to_the_ranks_with_least_to_write():
    shared = [item(f"t{number}", (100,)) for number in range(6)]
    blob = WriteItem(MetadataIndex("blob"), WriteItemType.BYTE_IO)
    plans = plan_writes([[*shared, blob, item("own", (300,))], [*shared, blob], [*shared, blob]])
    assert loads(plans) == [300, 300, 300]
    assert sorted(entry.index.fqn for plan in plans for entry in plan)[:3] == ["blob", "own", "t0"]


def test_one_large_copy_is_cut_and_spread():
    assert loads(plan_writes([[item("t", (1, 64, 1 << 20))]] * 4)) == [16 << 20] * 4
    (plan,) = plan_writes([[item("t", (10, 3))]], max_chunk_bytes=12)
    assert [tuple(entry.tensor_data.chunk.sizes) for entry in plan] == [(4, 3), (4, 3), (2, 3)]


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (item("t", (4,), (2,), (1,)), "hold 3 of 4"),
        (item("t", (4,), (1,), (2,)), "overlap"),
        (item("t", (4,), (3,), (2,)), "outside"),
        (item("t", (4,), (0,), (4,)), "hold 6 of 4"),
        (item("t", (4,), (2, 0), (2, 1)), "another number of dimensions"),
        (item("t", (5,), (2,), (3,)), "on rank 0 and .* on rank 1"),
        (item("t", (4,), (2,), (2,), torch.int8), "uint8.* on rank 0 and .*int8"),
    ],
)
def test_chunks_must_cover_a_tensor_exactly(second, cause):
    with pytest.raises(ty.MismatchError, match=f"'t'.*{cause}"):
        plan_writes([[item("t", (4,), (0,), (2,))], [second]])


shapes = st.lists(st.integers(1, 5), max_size=4).map(tuple)


@given(shapes, st.integers(1, 40))
def test_slabs_follow_each_other(shape, limit):
    whole = np.arange(math.prod(shape)).reshape(shape)
    pieces = [
        whole[tuple(slice(a, a + n) for a, n in zip(*box))] for box in slabs((0,) * len(shape), shape, limit)
    ]
    assert max(piece.size for piece in pieces) <= limit
    assert np.concatenate(pieces, axis=None).tolist() == list(range(whole.size))


@given(shapes, st.integers(0, 40), st.integers(0, 40))
def test_many_boxes_are_cut_as_each_alone(shape, first_limit, second_limit):
    boxes, limits = [(shape, shape), ((1,) * len(shape), shape[::-1])], [first_limit, second_limit]
    expected = [(slab, n) for n in (0, 1) for slab in slabs(*boxes[n], limits[n])]
    found, sources = cut_into_slabs(np.array(boxes, np.int64), np.array(limits))
    assert [(tuple(map(tuple, slab)), n) for slab, n in zip(found.tolist(), sources)] == expected


@given(shapes.filter(len), st.randoms(use_true_random=False))
def test_the_cover_check_agrees_with_counting(shape, random):
    cuts = [pairwise(sorted({0, length, random.randint(0, length)})) for length in shape]
    boxes = [tuple(zip(*((a, b - a) for a, b in sides))) for sides in product(*cuts)]
    for _ in range(random.randint(0, 2)):  # Moving boxes keeps the volume right.
        place = random.randrange(len(boxes))
        boxes[place] = tuple(max(0, at + random.randint(-1, 1)) for at in boxes[place][0]), boxes[place][1]
    counts = np.zeros([length + 2 for length in shape], int)
    for box in boxes:
        counts[tuple(slice(a, a + n) for a, n in zip(*box))] += 1
    assert (cover_fault(shape, np.array(boxes)) is None) == (counts[tuple(map(slice, shape))] == 1).all()


@pytest.mark.parametrize("limit", [0, -1])
def test_the_chunk_limit_must_be_positive(limit):
    with pytest.raises(ValueError, match="max_chunk_bytes"):
        plan_writes([[]], limit)
