"""A node's work for on-demand GPUs: changing a card, and turning allocations away."""
