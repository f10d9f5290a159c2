"""Replays recorded traffic under another policy, and searches for a better policy."""
