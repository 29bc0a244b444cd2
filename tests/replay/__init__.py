"""A seeded replay of days of jobs, through the real planner and through other policies."""
