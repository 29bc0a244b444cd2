"""An operator's commands on this node, whether typed here or sent from another machine."""
