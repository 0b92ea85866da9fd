"""The key-value store through which processes find each other and share small values."""

from tensoryard.store._store import Store, connect
from tensoryard.store._store_thread import NoAnswer
from tensoryard.store._torch_stores import Blobs, is_tcp
