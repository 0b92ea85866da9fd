"""Where bytes live. Internal: nothing here is part of the public API."""

from tensoryard.storage._local import LocalFolder
from tensoryard.storage._memory import Memory
from tensoryard.storage._protocol import Buffer, Location, Range, Storage
from tensoryard.storage._s3 import S3Folder
from tensoryard.storage._uncached import PAGE, aligned, uncached, usable_memory
from tensoryard.storage._urls import open_storage
