"""The views, which show the commands' results in a terminal and as JSON."""
