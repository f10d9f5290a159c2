"""Decodes requests and files into spans, and turns spans into the rows that are stored."""
