"""Agreement between ranks. Internal: nothing here is part of the public API."""

from tensoryard.ranks._agreement import TIMEOUT, Agreement, timeout_of
from tensoryard.ranks._exit_status import check_at_end, fail_at_exit
from tensoryard.ranks._link import Link
from tensoryard.ranks._mailbox import Mailbox
from tensoryard.ranks._shared_errors import SharedError
