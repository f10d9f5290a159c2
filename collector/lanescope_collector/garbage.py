"""Tunes Python's garbage collector, in a process that runs only lanescope."""

import gc

# A server must not keep cycles for as long as a command may, since one can hold a request's body.
SERVER_THRESHOLD = 100_000
COMMAND_THRESHOLD = 1_000_000


def reduce_gc_frequency(threshold: int = SERVER_THRESHOLD) -> None:
    """Make garbage collection rare.

    Ingest makes a great many objects with no cycles. At the default threshold, scanning them takes a seventh of its time.
    """
    gc.freeze()
    gc.set_threshold(threshold)
