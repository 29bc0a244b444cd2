"""The two ends of a command that is sent to another node."""
