"""What a policy did once it was enforced: what it saved, and whether it did harm."""
