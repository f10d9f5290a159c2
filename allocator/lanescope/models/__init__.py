"""Knows each model's prices, limits and cache rules. Nothing is fetched, and what is unknown is None."""
