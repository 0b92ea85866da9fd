"""FFCV's interface on tensoryard: change `ffcv` to `tensoryard.compat.ffcv`.

See docs/reference/switching.md."""

import sys

from tensoryard.compat.ffcv import fields, transforms
from tensoryard.compat.ffcv.loader import Loader
from tensoryard.compat.ffcv.writer import DatasetWriter

__all__ = ["DatasetWriter", "Loader"]

# FFCV has a module for each kind of field and transform. Here those names stand for their package.
_MODULES = {fields: "base basics bytes json ndarray rgb_image", transforms: "common ops"}
for _package, _modules in _MODULES.items():
    for _name in _modules.split():
        vars(_package)[_name] = sys.modules[f"{_package.__name__}.{_name}"] = _package
