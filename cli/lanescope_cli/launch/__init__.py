"""Starts a program so that its model calls pass through the proxy on the way to their usual destination."""
