"""The Nomad agent's files on disk: its config, its `state.db`, and the plugin's launcher."""
