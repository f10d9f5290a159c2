"""One HTML file that sums up a period, and opens with no server and no network."""
