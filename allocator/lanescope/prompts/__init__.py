"""Reads what a prompt holds, block by block, and models its caching. It uses no clock, I/O or telemetry."""
