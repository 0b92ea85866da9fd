from tensoryard.storage import aligned, uncached, usable_memory  # noqa: F401
