"""Simulated GPUs, and a throwaway Nomad cluster to run them under."""
