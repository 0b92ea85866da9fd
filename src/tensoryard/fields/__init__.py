"""Field types: how a value is checked, stored and read back."""

from tensoryard.fields._array import Array, as_numpy, exactly_as
from tensoryard.fields._field import Bytes, Cells, Field, Json, Strip, Text, in_context, naming, plain_json
from tensoryard.fields._image import Image, checked_size
from tensoryard.fields._schema import (
    SAMPLE_IDS,
    Schema,
    checked_schema,
    chosen_fields,
    schema_difference,
    schema_from_json,
    schema_to_json,
    strips_of,
)
