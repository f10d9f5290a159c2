"""What earlier calls teach the next: the provider's counts, where a history was cut, and how long answers are."""
