"""Making room for a waiting job: who is in its way, and who of those may be stopped."""
