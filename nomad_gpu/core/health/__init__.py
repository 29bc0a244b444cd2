"""The rules that raise and clear faults."""
