"""Checkpoints that survive any kill and resume on any number of ranks.

The functions `save`, `load` and `export` hide the sub-packages of those names; reach those by `from`.
"""

from tensoryard.checkpoint._boxes import origin, slabs
from tensoryard.checkpoint._folders import (
    committed_steps,
    listed_steps,
    metrics_content,
    newest_step,
    remove_unfinished,
    set_aside_names,
    step_kind,
    step_metrics,
    step_storage,
    storage_at,
)
from tensoryard.checkpoint._generators import RandomState
from tensoryard.checkpoint._index import CHUNK_BYTES, KIND, Chunk, ChunkTable, Index, read_index
from tensoryard.checkpoint._layout import ROOT, TENSORS, WITH_TENSOR, Entry, Layout, TensorType, Variant
from tensoryard.checkpoint._objects import is_plain
from tensoryard.checkpoint._retention import Best
from tensoryard.checkpoint._shards import finish_device_work, shard_of
from tensoryard.checkpoint._steps import Checkpoints
from tensoryard.checkpoint.export import export
from tensoryard.checkpoint.load import Reads, WholeState, load, new_tensor, read_newest
from tensoryard.checkpoint.save import (
    ChunkData,
    ChunkWriter,
    Draft,
    FlatState,
    Written,
    save,
    save_alone,
    save_async,
)
