"""Coding agents' own logs, read as the spans and items that any sender gives."""
