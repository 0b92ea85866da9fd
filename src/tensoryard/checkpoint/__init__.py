"""Checkpoints that survive any kill and resume on any number of ranks."""

from tensoryard.checkpoint._boxes import origin, slabs
from tensoryard.checkpoint._export import export
from tensoryard.checkpoint._flatten import is_plain
from tensoryard.checkpoint._index import CHUNK_BYTES, KIND, Chunk, Index, Layout
from tensoryard.checkpoint._kinds import WITH_TENSOR
from tensoryard.checkpoint._load import load, read_newest
from tensoryard.checkpoint._reading import Reads, new_tensor, read_box
from tensoryard.checkpoint._rebuild import WholeState
from tensoryard.checkpoint._save import save, save_async, storage_at
from tensoryard.checkpoint._shards import finish_device_work, shard_of, stream_bytes
from tensoryard.checkpoint._step_folders import listed_steps, newest_step, step_kind, step_storage
from tensoryard.checkpoint._steps import Checkpoints
from tensoryard.checkpoint._writing import Draft, Written, chunk_name
