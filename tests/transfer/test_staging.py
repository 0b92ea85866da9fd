import pytest
import torch

import tensoryard as ty
from tests.transfer.conftest import held


def test_reads_of_changing_sizes_share_one_staging_block():
    stream, table, blocks = ty.Stream("cpu"), torch.rand(100, 4), set()
    for count in (100, 3, 50, 99):
        strided = torch.empty(4, count).T
        assert torch.equal(ty.async_read(table, strided, range(count), stream=stream).wait(), table[:count])
        blocks.add(stream._staging.take(1).ctypes.data)
    assert len(blocks) == 1


def test_storage_that_is_freed_while_queued_is_an_error_not_a_crash():
    stream, values = ty.Stream("cpu"), torch.ones(2, 4)
    with held(stream):
        write = ty.async_write(values, torch.zeros(9, 4), index=[1, 2], stream=stream)
        values.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed"):
        write.wait()
