"""Work that runs to an end, in the CLI or in the plugin. It reports progress, and never prints."""
