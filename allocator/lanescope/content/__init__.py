"""From an application's messages, tools and chunks to candidates, and back."""
