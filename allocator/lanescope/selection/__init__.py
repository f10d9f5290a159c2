"""The pure core: no clock, I/O or telemetry."""
