"""Finds the processes that have a GPU's /dev node open, which can block a reset or a MIG change."""

from contextlib import suppress
from pathlib import Path

from nomad_gpu.model import Gpu
from nomad_gpu.nvidia.driver_files import gpu_node
from nomad_gpu.processes import all_pids, describe_process, read_proc
from nomad_gpu.waiting import wait_for

_SESSION_WAIT = 5.0
_OUR_CHILD = "nomad_gpu.nvidia.child"
_DRIVER_DAEMONS = ("nvidia-persistenced", "nv-fabricmanager")


def pids_with_open(gpu: Gpu) -> list[int]:
    """Who has the GPU open. NVML lists only those that also run work on it."""
    node = str(gpu_node(gpu.minor))
    pids = set()
    for pid in all_pids():
        with suppress(OSError):
            for descriptor in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(OSError):
                    if str(descriptor.readlink()) == node:
                        pids.add(pid)
    return sorted(pids)


def open_by(gpu: Gpu) -> list[str]:
    """The processes that have the GPU open, as a message names them."""
    return [describe_process(pid) for pid in pids_with_open(gpu)]


def await_our_sessions(gpu: Gpu) -> None:
    """Gives a command that is looking at the GPU, such as `top`, a moment to close it."""

    def none_is_ours() -> bool:
        return not any(_OUR_CHILD in read_proc(pid, "cmdline") for pid in pids_with_open(gpu))

    wait_for(none_is_ours, _SESSION_WAIT, pause=0.1)


def gives_way(pid: int) -> bool:
    """Whether a process with a GPU open has ended, is ours, or is a daemon of the driver's own."""
    command = read_proc(pid, "cmdline")
    return not command or any(name in command for name in (_OUR_CHILD, *_DRIVER_DAEMONS))
