"""The stand-in for libnvidia-ml.so.1 that the real pynvml binding is pointed at."""

from pathlib import Path

from nomad_gpu.sim import device_calls, event_calls, health_calls, mig_calls, mig_writes  # noqa: F401 (symbols)
from nomad_gpu.sim.abi import Library
from nomad_gpu.sim.node import SimulatedNode


def load(folder: Path) -> Library:
    node = SimulatedNode(folder)
    node.read()  # fails now, and clearly, if nothing is there
    return Library(node)
