"""Starts a program so that its model calls pass through the proxy, and go on to where they would have gone."""
