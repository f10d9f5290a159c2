"""Reads coding agents' own logs, and turns their calls into spans and items."""
