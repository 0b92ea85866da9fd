"""Reading other people's datasets. Each format is a `Source`, and `_formats.py` lists those of files."""

from tensoryard.packing.sources._beton import beton_source
from tensoryard.packing.sources._datasets import seeded
from tensoryard.packing.sources._detect import rewritten, source_of
from tensoryard.packing.sources._remarks import LeftOut
from tensoryard.packing.sources._rows import List
from tensoryard.packing.sources._sink import PartSink, Sink, peek
from tensoryard.packing.sources._source import Choices, Described, Source, ranges_by_count, spread
from tensoryard.packing.sources._tokens import Tokens
