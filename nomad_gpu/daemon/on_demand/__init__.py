"""What a node keeps track of while it follows the planner's orders."""
