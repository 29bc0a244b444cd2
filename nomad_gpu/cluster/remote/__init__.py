"""The commands that change a node, and the messages that carry them from another machine."""
