"""What Nomad is told: which ids there are, their groups, and whether each takes work."""
