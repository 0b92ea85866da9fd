"""Ways to make a missing wait show, on a real GPU and on the stand-in."""

import torch


def keep_busy(cycles=20_000_000):
    """Queue some milliseconds of work, so that whatever does not wait for the current stream overtakes it."""
    torch.cuda._sleep(cycles)


def late_copy(target, source):
    """A copy that stays queued for a while. On the stand-in only copies lag, while other operators wait."""
    keep_busy()
    return target.copy_(source, non_blocking=True)


def late_clone(tensor):
    return late_copy(torch.empty_like(tensor), tensor)
