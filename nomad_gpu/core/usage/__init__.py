"""What allocations hold and use: their part of a card, their idleness, and their GPU-hours."""
