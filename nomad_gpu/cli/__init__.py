"""The nomad-gpu command, one module per subcommand."""
