"""Field types: how a value is checked, stored and read back."""

from tensoryard.fields._array import Array, VaryingColumn
from tensoryard.fields._field import Cells, Field, LazyColumn, Strip, in_context, naming
from tensoryard.fields._image import Image, checked_size
from tensoryard.fields._mask import Mask
from tensoryard.fields._numbers import as_numpy, exactly_as
from tensoryard.fields._plain import Bytes, Json, Text, plain_json
from tensoryard.fields._ragged import Ragged
from tensoryard.fields._rendered import ImageColumn
from tensoryard.fields._schema import (
    SAMPLE_IDS,
    Schema,
    checked_schema,
    chosen_fields,
    common_schema,
    schema_difference,
    schema_from_json,
    schema_to_json,
    strips_of,
)
