"""What a prompt holds, block by block, and what a cache does with it. No clock, I/O or telemetry."""
