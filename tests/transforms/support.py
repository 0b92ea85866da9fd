import gc
import sys

import tensoryard as ty


def load(table, transforms, copies=1, **options):
    """One batch that holds the table `copies` times. Bare steps are for the field "image"."""
    indices = list(range(len(table))) * copies
    transforms = transforms if isinstance(transforms, dict) else {"image": transforms}
    return next(
        iter(ty.Loader(table, len(indices), indices=indices, transforms=transforms, workers=0, **options))
    )


def lines_for_each_sample(table, transforms, more_copies=30, **options):
    """How many more lines of Python run for each further sample of a batch."""

    def lines_run(copies):
        events, tracer = [], sys.gettrace()

        def trace(frame, event, argument):
            events.append(event)
            return trace

        gc.disable()  # Or finalizers would be counted.
        sys.settrace(trace)
        try:
            load(table, transforms, copies, **options)
        finally:
            sys.settrace(tracer)
            gc.enable()
        return events.count("line")

    # Caches and the pool of buffers add lines to some runs, so the least of several counts.
    few, many = (min(lines_run(copies) for _ in range(3)) for copies in (2, 2 + more_copies))
    return (many - few) / (more_copies * len(table))
