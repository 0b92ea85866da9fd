"""Turning other people's datasets into tables.

A source (`sources/`) cuts its inputs into pieces, an engine (`engines/`) has workers pack each piece into
parts, and one commit makes those a table. A journal of the finished pieces lets a killed pack be resumed.
"""

from tensoryard.packing._options import CLASS_RULES, PACK_MODES, PackOptions
from tensoryard.packing._pack import pack, pack_with
from tensoryard.packing._preview import preview
from tensoryard.packing.engines import ENGINES, engine_named
from tensoryard.packing.sources import (
    About,
    Coco,
    LeRobot,
    List,
    Sink,
    Source,
    Tokens,
    beton_source,
    decoded,
    ranges_by_count,
    seeded,
)
