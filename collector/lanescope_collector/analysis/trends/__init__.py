"""Shows how the figures change over time and between releases."""
