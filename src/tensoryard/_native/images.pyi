"""Called only through tensoryard.image."""

from typing import Any

def __getattr__(name: str) -> Any: ...
