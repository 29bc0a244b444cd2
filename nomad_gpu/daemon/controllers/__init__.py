"""The controllers, each a thread in which the plugin acts by itself. Most follow a config key."""
