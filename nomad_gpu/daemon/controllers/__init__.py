"""The controllers, one for each config key that makes the plugin act by itself."""
