"""Reading other people's datasets. Each format is a `Source`, and `_formats.py` lists those of files."""

from tensoryard.packing.sources._beton import beton_source
from tensoryard.packing.sources._coco import Coco
from tensoryard.packing.sources._datasets import seeded
from tensoryard.packing.sources._detect import rewritten, source_of
from tensoryard.packing.sources._left_out import LeftOut, Unused
from tensoryard.packing.sources._lerobot import LeRobot
from tensoryard.packing.sources._masks import check_no_masks
from tensoryard.packing.sources._rows import List
from tensoryard.packing.sources._sink import PartSink, Reading, Sink, peek
from tensoryard.packing.sources._source import About, Choices, Described, Source, chosen, ranges_by_count
from tensoryard.packing.sources._text_files import decoded
from tensoryard.packing.sources._tokens import Tokens
