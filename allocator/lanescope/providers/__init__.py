"""What each provider's API takes, and what it reports."""
