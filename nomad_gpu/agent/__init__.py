"""The Nomad agent's files on disk: its config, and the launcher in its plugin_dir."""
