"""GPUs that follow the queue: what a node reports, what the planner orders, and why."""
