"""Work that reads the whole cluster: `explain`, forecasts, the planner and the fleet's views."""
