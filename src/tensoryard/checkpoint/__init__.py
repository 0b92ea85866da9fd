"""Checkpoints that survive any kill and resume on any number of ranks.

The functions `save` and `load` hide the sub-packages of those names, so import from those with `from`.
"""

from tensoryard.checkpoint._boxes import origin, slabs
from tensoryard.checkpoint._export import export
from tensoryard.checkpoint._folders import listed_steps, newest_step, step_kind, step_storage, storage_at
from tensoryard.checkpoint._index import CHUNK_BYTES, KIND, Chunk, ChunkTable, Index, read_index
from tensoryard.checkpoint._layout import ROOT, WITH_TENSOR, Entry, Layout, TensorType, Variant
from tensoryard.checkpoint._objects import is_plain
from tensoryard.checkpoint._shards import finish_device_work, shard_of
from tensoryard.checkpoint._steps import Checkpoints
from tensoryard.checkpoint.load import Reads, WholeState, load, new_tensor, read_newest
from tensoryard.checkpoint.save import ChunkData, Draft, Written, save, save_async
