"""Receives traces, stores them, and answers questions about them."""

from lanescope_collector.store.reader import Reader, connect

__all__ = ["Reader", "connect"]
