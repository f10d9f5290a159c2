"""Findings say what is wrong with the traffic, since when, and what to change. The checks are in `checks/`."""
