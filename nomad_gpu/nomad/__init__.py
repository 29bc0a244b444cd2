"""The client for Nomad's HTTP API."""
