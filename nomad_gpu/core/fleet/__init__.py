"""The fleet as it is seen and commanded from another machine."""
