"""A node's work on demand: changing a card, evicting allocations, and turning them away."""
