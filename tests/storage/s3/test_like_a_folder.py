"""Every test that takes the `location` fixture runs here again, with a bucket as its location."""

import importlib
import inspect
from pathlib import Path

import pytest

_TESTS = Path(__file__).parents[2]
_FIXTURE = type(pytest.fixture(lambda: None))


def _takes_location(name, value):
    return name.startswith("test_") and callable(value) and "location" in inspect.signature(value).parameters


def _as_class(module, conftest):
    """A class keeps one module's fixtures apart from those of the same name in another."""
    members = {"pytestmark": getattr(module, "pytestmark", [])}
    for name, value in {**conftest, **vars(module)}.items():
        if _takes_location(name, value):
            members[name] = staticmethod(value)
        elif isinstance(value, _FIXTURE):
            members[name] = value._fixture_function_marker(staticmethod(inspect.unwrap(value)))
    return type("Test", (), members)


for _path in sorted(_TESTS.rglob("test_*.py")):
    *_package, _name = _path.relative_to(_TESTS.parent).with_suffix("").parts
    if "s3" not in _package and "location" in _path.read_text():
        _has_own = len(_package) > 1 and _path.with_name("conftest.py").exists()
        globals()["_".join(["Test", *_package[1:], _name.removeprefix("test_")])] = _as_class(
            importlib.import_module(".".join([*_package, _name])),
            vars(importlib.import_module(".".join([*_package, "conftest"]))) if _has_own else {},
        )
