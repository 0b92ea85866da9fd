"""Turning other people's datasets into tables."""

from tensoryard.packing._datasets import seeded
from tensoryard.packing._detect import beton_source
from tensoryard.packing._images import image_sizes
from tensoryard.packing._pack import ENGINES, PACK_MODES, pack, pack_with
from tensoryard.packing._ray import join_cluster
from tensoryard.packing._source import Sink, Source, ranges_by_count
