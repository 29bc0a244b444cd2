"""The fleet: what another machine sees of it, and the two ends of a remote command."""
