"""What allocations hold and use: their part of a card, and their idleness."""
