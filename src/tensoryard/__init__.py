"""Tensors between ranks, disk and device: written by N ranks, read by M, with every byte checked."""

from tensoryard.checkpoint import Checkpoints, load, save, save_async
from tensoryard.errors import (
    CorruptError,
    DecodeError,
    Error,
    KeyExistsError,
    MismatchError,
    PeerError,
    SchemaError,
    StoreTimeout,
)
from tensoryard.fields import Array, Bytes, Image, Json, Text
from tensoryard.loader import Batch, Loader
from tensoryard.packing import pack
from tensoryard.store import Store, connect
from tensoryard.table import RankWriter, Table, TableWriter, concat, open
from tensoryard.transfer import HostRows, Stream, async_read, async_write
from tensoryard.transforms import (
    CenterCrop,
    ColorJitter,
    Cutout,
    Normalize,
    Pad,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    Resize,
)

__version__ = "0.1.0"
__all__ = [
    "Array",
    "Batch",
    "Bytes",
    "CenterCrop",
    "Checkpoints",
    "ColorJitter",
    "CorruptError",
    "Cutout",
    "DecodeError",
    "Error",
    "HostRows",
    "Image",
    "Json",
    "KeyExistsError",
    "Loader",
    "MismatchError",
    "Normalize",
    "Pad",
    "PeerError",
    "RandomCrop",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RankWriter",
    "Resize",
    "SchemaError",
    "Store",
    "StoreTimeout",
    "Stream",
    "Table",
    "TableWriter",
    "Text",
    "async_read",
    "async_write",
    "concat",
    "connect",
    "load",
    "open",
    "pack",
    "save",
    "save_async",
]
