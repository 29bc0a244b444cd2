"""The planner, which decides what on-demand cards offer to the jobs that wait."""
