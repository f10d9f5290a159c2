"""Turns each allocation, call, hold and score into one record, and hands it to spans and metrics."""
