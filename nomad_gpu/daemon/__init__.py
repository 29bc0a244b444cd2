"""What runs for ever in the plugin: the monitor, the allocation watch and the controllers."""
