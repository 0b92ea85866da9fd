"""Loading: open a checkpoint, match it with the state, and read the chunks that this rank's shards need."""

from tensoryard.checkpoint.load._casts import scale_beside
from tensoryard.checkpoint.load._foreign import MODEL_FILES
from tensoryard.checkpoint.load._load import load, load_into
from tensoryard.checkpoint.load._memory import new_tensor
from tensoryard.checkpoint.load._open import read_newest
from tensoryard.checkpoint.load._options import LoadOptions, Rename
from tensoryard.checkpoint.load._reads import Reads
from tensoryard.checkpoint.load._rebuild import FROM_ITEMS, WholeState
