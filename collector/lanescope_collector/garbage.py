"""Tunes Python's garbage collector, in a process that runs only lanescope."""

import gc


def reduce_gc_frequency() -> None:
    """Make garbage collection rare.

    Ingest makes a great many objects with no cycles. At the default threshold, scanning them takes a seventh of its time.
    """
    gc.freeze()
    gc.set_threshold(100_000)
