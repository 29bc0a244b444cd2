"""A Nomad device plugin for NVIDIA GPUs and MIG instances."""

__version__ = "0.3.0"
