"""Ways to count tokens. Each names its release, so that a receipt says who counted."""

from lanescope.counters.base import Counter
from lanescope.counters.endpoint import ProviderCounter
from lanescope.counters.estimator import Estimator
from lanescope.counters.huggingface import HuggingFaceCounter
from lanescope.counters.tiktoken import TiktokenCounter

__all__ = ["Counter", "Estimator", "HuggingFaceCounter", "ProviderCounter", "TiktokenCounter"]
