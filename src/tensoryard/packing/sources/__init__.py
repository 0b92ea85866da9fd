"""Reading other people's datasets. Each format is a `Source`, and `_formats.py` lists those of files."""

from tensoryard.packing.sources._beton import beton_source
from tensoryard.packing.sources._datasets import seeded
from tensoryard.packing.sources._detect import source_of
from tensoryard.packing.sources._sink import PartSink, Sink, peek
from tensoryard.packing.sources._source import Source, ranges_by_count, spread
