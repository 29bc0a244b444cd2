"""Workflows that join the driver, Nomad and the rules. They report progress and never print."""
