"""Tensors between ranks, disk and device: written by N ranks, read by M, with every byte checked."""

from tensoryard.checkpoint import *  # noqa: F403
from tensoryard.errors import *  # noqa: F403
from tensoryard.loader import *  # noqa: F403
from tensoryard.packing import *  # noqa: F403
from tensoryard.store import *  # noqa: F403
from tensoryard.table import *  # noqa: F403
from tensoryard.transfer import *  # noqa: F403
