"""Writes requests for each provider's API, and reads the usage that it reports."""
