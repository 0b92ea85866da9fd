"""Where bytes live: a disk, a bucket or RAM behind one interface, with listing and globs.

Other packages ask a `Storage` for its traits, such as `is_remote`, and never for its class.
"""

from tensoryard.storage._cached import storage_opener
from tensoryard.storage._direct import suits_direct_writes, write_directly
from tensoryard.storage._drafts import create_zeroed
from tensoryard.storage._files import File, file_in, is_hidden, walk
from tensoryard.storage._globs import Found, file_at, files_at, find, in_natural_order
from tensoryard.storage._local import LocalFolder
from tensoryard.storage._memory import Memory
from tensoryard.storage._protocol import Buffer, FencedError, Location, Range, Repeatable, Storage
from tensoryard.storage._s3 import S3Folder
from tensoryard.storage._urls import is_url, joined, open_storage
