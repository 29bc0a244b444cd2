"""The machines that plugins are measured on. `--rig FILE` takes a file with another `Rig`."""

import os

from nomad_gpu.sim.node import SimulatedNode


class Rig:
    """Whichever libnvidia-ml is loaded, only read. Measures that need more are left out."""

    def __init__(self, folder, count):
        """Make `count` H100s, keeping any files in `folder`."""
        self.env = {k: v for k, v in os.environ.items() if k == "LD_LIBRARY_PATH"}

    scripted = False  # whether it has `count` GPUs, and the methods of Simulator


class Simulator(Rig):
    """Simulated GPUs. Only nomad-gpu can load them, and their own work counts as the plugin's."""

    scripted = True

    def __init__(self, folder, count):
        self._gpus = SimulatedNode.create(folder / "gpus", ["h100"] * count)
        self._gpus.tally.touch()
        self.env = self._gpus.env

    def partition(self, index, layout):
        """Profiles by placement start, or None for MIG off."""
        self._gpus.partition(index, layout)

    def calls(self):
        return self._gpus.tally.stat().st_size

    def hang(self, index):
        self._gpus.change(index, hung=True)

    def slow_down(self, seconds):
        """Add this to every call."""
        with self._gpus.edit() as machine:
            machine.latency = seconds
