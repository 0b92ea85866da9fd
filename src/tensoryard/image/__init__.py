"""Images: their files, what is to be done to them, and the native job that does it while it decodes.

A `Canvas` records steps for an `ImageBatch`. Its `Geometry` is a value that other columns can follow.
"""

from tensoryard.image._batch import INSTANCES_HEADER, ImageBatch, shapes_of_files
from tensoryard.image._canvas import Canvas, finish_together
from tensoryard.image._clips import ClipBatch
from tensoryard.image._files import (
    EXTENSIONS,
    MAX_PIXELS,
    as_file,
    check_ending,
    check_pixel_count,
    checked_size,
    decoding,
    identify,
    open_image,
    orientation_of,
    rgb_of,
    rgb_of_array,
    scan_jpeg,
    shrunk,
    upright,
)
from tensoryard.image._geometry import Geometry
from tensoryard.image._instances import encode_instances
from tensoryard.image._masks import StoredMask, encode_mask
from tensoryard.image._pairs import mix_pairs
from tensoryard.image._patches import write_patches
from tensoryard.image._render import Column, Lookup, Stacker, UnreadableSample, kernel_counts
from tensoryard.image._steps import NUMBER_TYPES, Edit, Encoding, Interpolation, Padding
