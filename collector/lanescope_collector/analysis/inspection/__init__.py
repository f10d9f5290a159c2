"""This package finds single requests, and explains what happened to them."""
