"""What is wrong, since when, and what to change. Each module here checks one subject."""
