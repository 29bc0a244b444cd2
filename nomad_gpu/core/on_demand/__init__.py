"""A node's side of on-demand GPUs: what it reports, and how it follows the planner's orders."""
