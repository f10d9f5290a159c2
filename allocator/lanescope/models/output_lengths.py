"""Recent answer lengths, for reserves and holds that follow what the model really writes."""

import math
from collections import OrderedDict, deque
from collections.abc import Hashable

from lanescope.host import forks

MIN_SAMPLES = 20
WINDOW = 500
MAX_KEYS = 1_000


class OutputLengths:
    def __init__(self) -> None:
        self._seen: OrderedDict[Hashable, deque[int]] = OrderedDict()
        self._lock = forks.Lock()

    def add(self, key: Hashable, tokens: int) -> None:
        with self._lock:
            self._seen.setdefault(key, deque(maxlen=WINDOW)).append(tokens)
            self._seen.move_to_end(key)
            if len(self._seen) > MAX_KEYS:
                self._seen.popitem(last=False)

    def quantile(self, key: Hashable, share: float) -> int | None:
        """None until there are enough answers to go by."""
        with self._lock:
            lengths = sorted(self._seen.get(key, ()))
        return lengths[math.ceil(share * len(lengths)) - 1] if len(lengths) >= MIN_SAMPLES else None
