"""The fleet as it is seen from another machine."""
