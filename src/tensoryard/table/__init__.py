"""Tables: fields, writers, readers and views."""

from tensoryard.table._array import Array
from tensoryard.table._fields import Bytes, Json, Text
from tensoryard.table._image import Image
from tensoryard.table._rank_writer import RankWriter
from tensoryard.table._table import Table, concat, open
from tensoryard.table._writer import TableWriter

__all__ = ["Array", "Bytes", "Image", "Json", "RankWriter", "Table", "TableWriter", "Text", "concat", "open"]
