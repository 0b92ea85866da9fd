"""The kinds of entries in a checkpoint, by their stored names. See docs/checkpoint-format.md."""

from __future__ import annotations

from collections import Counter, OrderedDict
from typing import Any

MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple}
TENSORS = frozenset({"tensor", "buffer", "moment", "ndarray"})
GENERATORS = frozenset({"generator", "device generator"})
BYTES = frozenset({"bytes", "bytearray", "encoded", "opaque"})
WITH_TENSOR = TENSORS | GENERATORS | BYTES  # Their detail is the number of a stored tensor.
