"""The Nomad side: its HTTP API, its agent configuration and its plugin_dir."""
