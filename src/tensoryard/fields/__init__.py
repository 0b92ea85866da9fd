"""Field types: how a value is checked, stored and read back."""

from tensoryard.fields._annotation import Annotation, ObjectAnnotation
from tensoryard.fields._array import Array, VaryingColumn
from tensoryard.fields._arrow import import_pyarrow, in_numpy
from tensoryard.fields._audio import Audio, AudioColumn, checked_rate
from tensoryard.fields._boxes import Boxes, Keypoints
from tensoryard.fields._field import Cells, Field, FileField, LazyColumn, Outline, Strip, in_context, naming
from tensoryard.fields._frames import CodedFrame, Frame, Frames
from tensoryard.fields._image import Image
from tensoryard.fields._instances import InstanceMasks
from tensoryard.fields._links import images_followed, renamed, required, rows_with_boxes
from tensoryard.fields._mask import Mask
from tensoryard.fields._nested import ListOf, Nested, NestedColumn, Optional, strips_as
from tensoryard.fields._numbers import as_numpy, exactly_as
from tensoryard.fields._plain import Bytes, Json, Text, plain_json
from tensoryard.fields._ragged import Ragged
from tensoryard.fields._record import RecordEncoder
from tensoryard.fields._rendered import ImageColumn, Rendered
from tensoryard.fields._schema import (
    FILE_ENDINGS,
    SAMPLE_IDS,
    Schema,
    checked_schema,
    chosen_fields,
    common_schema,
    field_for_content,
    field_for_feature,
    field_for_file,
    schema_difference,
    schema_from_json,
    schema_to_json,
    strips_of,
)
from tensoryard.fields._sound import Sound
from tensoryard.fields._video import Video, VideoColumn
from tensoryard.fields._video_file import VideoIndex, indexed_video
