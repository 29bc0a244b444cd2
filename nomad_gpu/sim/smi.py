"""A stand-in for nvidia-smi that lists and resets simulated GPUs. Errors go to stdout too."""

import argparse
import os
import sys
from pathlib import Path

from nomad_gpu.paths import SIMULATOR_VARIABLE
from nomad_gpu.sim.node import SimulatedNode
from nomad_gpu.sim.nvml.codes import CallRefused

_NOT_FOUND, _FAILED = 6, 255  # exit statuses


def _list(node: SimulatedNode, index: int) -> bool:
    card = node.read().cards[index]
    print(f"GPU {index}: {card.model.name} (UUID: {card.uuid})")
    for slot, (instance, compute) in enumerate(card.slots()):
        profile, uuid = card.device_profile(instance, compute), card.mig_uuid(instance, compute)
        print(f"  MIG {profile:<11} Device {slot:2}: (UUID: {uuid})")
    return True


def _reset(node: SimulatedNode, index: int) -> bool:
    card = node.read().cards[index]
    name = f"GPU 0000{card.address.upper()}.0"
    if card.passthrough:
        print(f"Resetting {name} is not supported.")
        return False
    try:
        node.reset(index)
    except CallRefused:
        print(f"The following GPUs could not be reset:\n  {name}: In use by another client")
        return False
    print(f"{name} was successfully reset.")
    return True


def main() -> int:
    parser = argparse.ArgumentParser(prog="nvidia-smi")
    actions = parser.add_mutually_exclusive_group(required=True)
    actions.add_argument("-L", "--list-gpus", dest="act", action="store_const", const=_list)
    actions.add_argument("-r", "--gpu-reset", dest="act", action="store_const", const=_reset)
    parser.add_argument("-i", "--id", help="indexes or UUIDs, joined by commas")
    given = parser.parse_args()
    node = SimulatedNode(Path(os.environ[SIMULATOR_VARIABLE]))
    chosen = [
        index
        for index, card in enumerate(node.read().cards)
        if given.id is None or {str(index), card.uuid} & set(given.id.split(","))
    ]
    if not chosen:
        print("No devices were found")
        return _NOT_FOUND
    outcomes = [given.act(node, index) for index in chosen]
    return 0 if all(outcomes) else _FAILED


if __name__ == "__main__":
    sys.exit(main())
