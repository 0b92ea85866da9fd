"""Tensors between ranks, disk and device: written by N ranks, read by M, with every byte checked.

>>> import tensoryard as ty
>>> table = ty.pack("photos", "photos.ty")
>>> for batch in ty.Loader(table, 128, order="random", transforms={"image": [ty.RandomResizedCrop(224)]}):
...     train(batch["image"], batch["label"])
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tensoryard import sources, transforms
    from tensoryard.checkpoint import Checkpoints, RandomState, export, load, save, save_async
    from tensoryard.errors import *  # noqa: F403
    from tensoryard.fields import (
        Array,
        Audio,
        Boxes,
        Bytes,
        Image,
        InstanceMasks,
        Json,
        Keypoints,
        ListOf,
        Mask,
        Optional,
        Text,
        Video,
    )
    from tensoryard.loader import Batch, Loader
    from tensoryard.mixture import mix
    from tensoryard.packing import pack
    from tensoryard.store import Store, connect
    from tensoryard.table import RankWriter, Table, TableWriter, concat, open, windows
    from tensoryard.text import sequences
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

__version__ = "0.2.0"

# Names are imported at their first use, so that `tensoryard --help` need not wait for torch.
_NAMES = {
    "checkpoint": "Checkpoints RandomState export load save save_async",
    "errors": "CorruptError DecodeError Error KeyExistsError MismatchError PeerError SchemaError "
    "StoreTimeout",
    "fields": "Array Audio Boxes Bytes Image InstanceMasks Json Keypoints ListOf Mask Optional Text Video",
    "loader": "Batch Loader",
    "mixture": "mix",
    "packing": "pack",
    "store": "Store connect",
    "table": "RankWriter Table TableWriter concat open windows",
    "text": "sequences",
    "transfer": "HostRows Stream async_read async_write",
    "transforms": "CenterCrop ColorJitter Cutout Normalize Pad RandomCrop RandomHorizontalFlip "
    "RandomResizedCrop Resize",
}
_PACKAGE_OF = {name: package for package, names in _NAMES.items() for name in names.split()}

if not TYPE_CHECKING:  # A type checker goes by the imports above, and so still notices a misspelt name.
    __all__ = sorted(_PACKAGE_OF)

    def __getattr__(name: str) -> Any:
        if name in _PACKAGE_OF:
            globals()[name] = getattr(import_module(f"{__name__}.{_PACKAGE_OF[name]}"), name)
            return globals()[name]
        if name.isidentifier() and not name.startswith("__") and find_spec(f"{__name__}.{name}"):
            return import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__", "sources", "transforms"]
