"""Receives traces, stores them, and answers questions about them."""

from lanescope_collector.store.engines import connect
from lanescope_collector.store.reader import Reader

__all__ = ["Reader", "connect"]
