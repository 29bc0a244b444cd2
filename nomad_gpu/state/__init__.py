"""The files in state_dir: versioned, locked, and written by atomic rename."""
