"""Saving: flatten each rank's state, plan who writes what, write the parts, and commit them."""

from tensoryard.checkpoint.save._chunk_writer import ChunkData, ChunkWriter
from tensoryard.checkpoint.save._draft import Draft, Written, after_commit
from tensoryard.checkpoint.save._flatten import FlatState
from tensoryard.checkpoint.save._incremental import Increment
from tensoryard.checkpoint.save._save import Save, save, save_alone, save_async
from tensoryard.checkpoint.save._stage import Stage
