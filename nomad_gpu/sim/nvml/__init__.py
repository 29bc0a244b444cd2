"""The simulator's stand-in for libnvidia-ml, which the real pynvml binding calls."""
