"""Agreement between ranks. Internal: nothing here is part of the public API."""

from tensoryard.ranks._agreement import TIMEOUT, Agreement
from tensoryard.ranks._link import Link
from tensoryard.ranks._shared_errors import SharedError
