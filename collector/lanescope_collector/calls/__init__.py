"""A stored call, and the cache model run on it. Deriving and replay both work on these."""
