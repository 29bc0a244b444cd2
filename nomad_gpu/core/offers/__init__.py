"""The rules for what Nomad is told: the ids, their groups, and whether each takes work."""
