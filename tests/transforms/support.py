import gc
import sys

import tensoryard as ty


def load(table, transforms, copies=1, **options):
    """One batch that holds the table `copies` times. Bare steps are for the field "image"."""
    indices = list(range(len(table))) * copies
    transforms = transforms if isinstance(transforms, dict) else {"image": transforms}
    options.setdefault("processes", 0)
    return next(
        iter(ty.Loader(table, len(indices), indices=indices, transforms=transforms, workers=0, **options))
    )


def lines_run(function):
    """How many lines of Python a call runs on this thread."""
    events, tracer = [], sys.gettrace()

    def trace(frame, event, argument):
        events.append(event)
        return trace

    gc.disable()  # Or finalizers would be counted.
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(tracer)
        gc.enable()
    return events.count("line")


def lines_for_each_sample(table, transforms, more_copies=30, **options):
    """How many more lines of Python run for each further sample of a batch."""

    def lines(copies):
        # Caches and the pool of buffers add lines to some runs, so the least of several counts.
        return min(lines_run(lambda: load(table, transforms, copies, **options)) for _ in range(3))

    return (lines(2 + more_copies) - lines(2)) / (more_copies * len(table))
