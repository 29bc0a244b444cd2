"""The stand-in for libnvidia-ml.so.1 that the real pynvml binding is pointed at."""

from pathlib import Path

import msgspec

from nomad_gpu.sim.node import SimulatedNode
from nomad_gpu.sim.nvml import (
    activity_calls,  # noqa: F401 (symbols)
    device_calls,  # noqa: F401 (symbols)
    event_calls,  # noqa: F401 (symbols)
    health_calls,  # noqa: F401 (symbols)
    link_calls,  # noqa: F401 (symbols)
    mig_calls,  # noqa: F401 (symbols)
    mig_writes,  # noqa: F401 (symbols)
    session_calls,  # noqa: F401 (symbols)
)
from nomad_gpu.sim.nvml.abi import Library
from nomad_gpu.sim.nvml.recording import Player, Recording


def load(folder: Path) -> Library | Player:
    node = SimulatedNode(folder)
    node.read()  # fails now, and clearly, if nothing is there
    if node.recording.exists():
        return Player(msgspec.json.decode(node.recording.read_bytes(), type=Recording))
    return Library(node)
