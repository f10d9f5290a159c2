"""Tracks recent answer lengths, so that reserves and budget holds follow what the model really writes."""

import math
from collections import OrderedDict, deque
from collections.abc import Hashable

from lanescope.host import forks

MIN_SAMPLES = 20
MAX_SAMPLES = 500
MAX_KEYS = 1_000


class OutputLengths:
    """The latest answer lengths under each key. It is safe to share between threads.

    Invariant: it holds at most MAX_SAMPLES lengths for each of the MAX_KEYS keys that were last added to.
    """

    def __init__(self) -> None:
        self._seen: OrderedDict[Hashable, deque[int]] = OrderedDict()
        self._lock = forks.Lock()

    def add(self, key: Hashable, tokens: int) -> None:
        with self._lock:
            self._seen.setdefault(key, deque(maxlen=MAX_SAMPLES)).append(tokens)
            self._seen.move_to_end(key)
            if len(self._seen) > MAX_KEYS:
                self._seen.popitem(last=False)

    def quantile(self, key: Hashable, share: float) -> int | None:
        """Return the length that this share of recent answers stayed within, or None if there are too few."""
        with self._lock:
            lengths = sorted(self._seen.get(key, ()))
        if len(lengths) < MIN_SAMPLES:
            return None
        return lengths[math.ceil(share * len(lengths)) - 1]
