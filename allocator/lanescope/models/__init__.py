"""What is known of each model: its prices, its limits and its cache. Nothing is fetched, and unknown is None."""
