"""Parts, manifests, checksums and value encoding, as docs/reference/format.md specifies them. Internal."""

from tensoryard.format._blocks import Blocks, Extents
from tensoryard.format._clean import clean, copy_folder, delete_manifest_drafts, doubtful_parts, erase
from tensoryard.format._commit import check_can_commit, commit
from tensoryard.format._dtypes import INT64, UINT8, DType, bytes_of, dtype_of, dtype_of_code, host_array
from tensoryard.format._manifest import (
    Change,
    Manifest,
    manifest_name,
    manifest_number,
    newest_state,
    read_manifest,
)
from tensoryard.format._markers import LostManifestError, mark, marker_name, unmark
from tensoryard.format._output import Output
from tensoryard.format._part import (
    BLOCK_BYTES,
    CHECKSUMS,
    PART_BYTES,
    RESERVED_PREFIX,
    NewTensor,
    Part,
    PartEntry,
    committed_files,
    file_size,
    new_writer_id,
    open_parts,
    part_name,
    verify_part,
    write_part,
    writer_id,
    writer_of,
)
from tensoryard.format._part_set import TINY_SPAN, PartSet
from tensoryard.format._safetensors import (
    Header,
    StoredTensor,
    read_header,
    safetensors_header,
)
from tensoryard.format._spans import SpanArrays, Spans, address_of, counted_from, sorted_set
from tensoryard.format._values import (
    MAX_DEPTH,
    KeyPath,
    decode,
    encode,
    from_tree,
    path_text,
    same_value,
    to_tree,
)
from tensoryard.format._verify import Unlisted, unlisted_parts, verify_manifests
from tensoryard.storage import FencedError
