"""Image files, geometry and the render job. Internal."""

from tensoryard.image._batch import ImageBatch, UnreadableSample
from tensoryard.image._canvas import Canvas, Column
from tensoryard.image._files import EXTENSIONS, identify
from tensoryard.image._render import EditKind, Encoding, kernel_counts, scan_jpeg
