"""GPUs that follow the queue: reading the cluster for the planner, and changing a card."""
