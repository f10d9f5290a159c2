"""What the allocator needs of the process that it runs in: files, and locks that survive a fork."""
