"""Simulated NVML: starting the library.

As NVIDIA's does, it opens every GPU at once and keeps them until the process ends. It skips a GPU
whose /dev node is mounted nodev, and numbers the rest from 0.
"""

import os
import time
from typing import Any

from nomad_gpu.processes import read_proc
from nomad_gpu.sim.hardware import SimulatedCard
from nomad_gpu.sim.node import SimulatedNode
from nomad_gpu.sim.nvml.abi import Handle, Kind, Library, Pointer, put, put_text, symbol
from nomad_gpu.sim.nvml.codes import CallRefused, Code, require


@symbol("nvmlInitWithFlags")
def _init(library: Library, flags: int) -> None:
    node = library.node
    while node.read().hanging_start:
        time.sleep(0.05)
    if code := node.read().start_error:
        raise CallRefused(code)
    library.handles_open["driver"] = node.open_handle("driver")
    with node.edit() as machine:
        machine.starts += 1
    barred = _nodev_mount_points()
    for card in machine.cards:
        path = (node.root / f"dev/nvidia{card.minor}").resolve()
        if str(path) in barred or card.off_the_bus or card.fails_to_start:
            continue
        if card.kernel_driver != "nvidia":
            continue
        asleep = not (card.persistence or node.is_open(card.uuid))
        library.handles_open[card.uuid] = node.open_handle(card.uuid)
        library.gpus.append(card.uuid)
        if path.exists():
            os.open(path, os.O_PATH)  # shows in /proc/PID/fd
        if asleep:
            _wake(node, card)


def _nodev_mount_points() -> set[str]:
    rows = (line.split() for line in read_proc(os.getpid(), "mounts").splitlines())
    return {row[1].replace("\\040", " ") for row in rows if "nodev" in row[3].split(",")}


def _wake(node: SimulatedNode, card: SimulatedCard) -> None:
    time.sleep(card.wake_seconds)
    with node.edit() as machine:
        machine.card(card.uuid).wakes += 1


@symbol("nvmlSystemGetDriverVersion")
def _driver_version(library: Library, buffer: Any, size: int) -> None:
    put_text(buffer, library.node.read().driver_version)


@symbol("nvmlDeviceGetCount_v2")
def _count(library: Library, out: Pointer) -> None:
    put(out, len(library.gpus))


@symbol("nvmlDeviceGetHandleByIndex_v2")
def _handle(library: Library, index: int, out: Pointer) -> None:
    require(index < len(library.gpus), Code.INVALID_ARGUMENT)
    card = library.reach(library.gpus[index], "nvmlDeviceGetHandleByIndex_v2")
    library.put_handle(out, Handle(Kind.GPU, card.uuid))
