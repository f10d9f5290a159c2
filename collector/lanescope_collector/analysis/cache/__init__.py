"""What a prompt cache could have served, what it lost, and why."""
