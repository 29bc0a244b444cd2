"""The NVLinks of some real machines' GPUs, from their published `nvidia-smi topo -m`."""

from collections.abc import Sequence
from dataclasses import dataclass

from nomad_gpu.model import SWITCH
from nomad_gpu.sim.hardware import Machine


@dataclass(frozen=True)
class Baseboard:
    """One machine's GPUs, with their links and NUMA nodes."""

    model: str
    numa_nodes: Sequence[int]  # of each GPU
    cpus: Sequence[str]  # of each NUMA node
    direct: Sequence[Sequence[int]] = ()  # how many links each GPU has to each other
    to_switches: int = 0

    def fit(self, machine: Machine) -> None:
        """Wires up a machine that has as many GPUs."""
        machine.cpus = dict(enumerate(self.cpus))
        for index, card in enumerate(machine.cards):
            card.numa_node, card.links = self.numa_nodes[index], [SWITCH] * self.to_switches
            for other, count in enumerate(self.direct[index] if self.direct else ()):
                card.links += [machine.cards[other].uuid] * count


BOARDS = {
    "pairs": Baseboard(
        "a100-80gb",
        numa_nodes=(0, 0, 1, 1),
        cpus=("0-31", "32-63"),
        direct=((0, 12, 0, 0), (12, 0, 0, 0), (0, 0, 0, 12), (0, 0, 12, 0)),
    ),
    "hgx": Baseboard(
        "h100",
        numa_nodes=(0, 0, 0, 0, 1, 1, 1, 1),
        cpus=("0-55,112-167", "56-111,168-223"),
        to_switches=18,
    ),
    "dgx1": Baseboard(
        "v100",
        numa_nodes=(0, 0, 0, 0, 1, 1, 1, 1),
        cpus=("0-19,40-59", "20-39,60-79"),
        direct=(
            (0, 1, 1, 2, 2, 0, 0, 0),
            (1, 0, 2, 1, 0, 2, 0, 0),
            (1, 2, 0, 2, 0, 0, 1, 0),
            (2, 1, 2, 0, 0, 0, 0, 1),
            (2, 0, 0, 0, 0, 1, 1, 2),
            (0, 2, 0, 0, 1, 0, 2, 1),
            (0, 0, 1, 0, 1, 2, 0, 2),
            (0, 0, 0, 1, 2, 1, 2, 0),
        ),
    ),
}
