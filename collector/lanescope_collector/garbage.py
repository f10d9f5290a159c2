"""Python's collector of cycles, set for a process that is ours alone."""

import gc


def collect_seldom() -> None:
    """Our work makes a great many objects with no cycles. At the default threshold, scans cost a seventh of ingest."""
    gc.freeze()
    gc.set_threshold(100_000)
