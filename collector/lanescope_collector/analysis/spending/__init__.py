"""Shows where the tokens and dollars went: by kind of content, by conversation, and to cache misses."""
