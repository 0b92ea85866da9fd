"""Tables: their records, views of them, and writers."""

from tensoryard.table._catalog import MODES, Destination, checked_metadata, stored_schema
from tensoryard.table._chained import Chained
from tensoryard.table._ids import Ids, checked_ids
from tensoryard.table._in_place import damaged_files
from tensoryard.table._index_writer import IndexWriter, Located, may_stay_in_place
from tensoryard.table._locations import Locations
from tensoryard.table._part_writer import PartWriter, Record
from tensoryard.table._ranges import ids_of, in_chunks, ranges_of
from tensoryard.table._rank_writer import RankWriter
from tensoryard.table._reader import Reader
from tensoryard.table._records import Records, Summary
from tensoryard.table._stored import Stored
from tensoryard.table._table import (
    PACKED_SEQUENCES,
    Table,
    concat,
    concat_named,
    open,
    reader_of,
    table_of,
    with_inferred_sizes,
    with_schema,
)
from tensoryard.table._views import Projected
from tensoryard.table._windows import windows
from tensoryard.table._writer import TableWriter
