"""FFCV's interface: change `ffcv` to `tensoryard.compat.ffcv`. See docs/reference/switching.md."""

import sys

from tensoryard.compat.ffcv import fields, memory_managers, transforms, traversal_order
from tensoryard.compat.ffcv.loader import Loader
from tensoryard.compat.ffcv.writer import DatasetWriter

__all__ = ["DatasetWriter", "Loader"]

# FFCV has a module for each field, transform, order and cache. Here those names stand for their package.
_MODULES = {
    fields: "basics bytes json ndarray rgb_image",
    memory_managers: "os_cache process_cache",
    transforms: "color_jitter common cutout flip mixup module normalize ops poisoning random_resized_crop "
    "replace_label translate",
    traversal_order: "quasi_random random sequential",
}
for _package, _modules in _MODULES.items():
    for _name in _modules.split():
        vars(_package)[_name] = sys.modules[f"{_package.__name__}.{_name}"] = _package
