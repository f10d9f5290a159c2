"""How far predictions are from providers' counts, and what reserves would cover that."""
