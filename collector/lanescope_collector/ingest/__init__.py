"""From the wire or a file to spans, and from spans to the rows that are stored."""
