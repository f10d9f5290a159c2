"""Recorded traffic under a policy that it never had."""
