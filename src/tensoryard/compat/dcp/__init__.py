"""tensoryard's format, atomic commit and checksums behind torch.distributed.checkpoint.

dcp.save(state, storage_writer=StorageWriter(path))
dcp.load(state, storage_reader=StorageReader(path))
"""

from tensoryard.compat.dcp._convert import convert
from tensoryard.compat.dcp._reader import StorageReader
from tensoryard.compat.dcp._writer import StorageWriter

__all__ = ["StorageReader", "StorageWriter", "convert"]
