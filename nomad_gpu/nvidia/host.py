"""What /proc and /sys say of the driver. Reading it never attaches a GPU."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from nomad_gpu.model import Epoch, Gpu
from nomad_gpu.paths import name_on_host, on_host

CAPABILITIES = "/proc/driver/nvidia/capabilities"
_GIVING_WAY = (b"nomad_gpu.nvidia.child", b"nvidia-persistenced", b"nv-fabricmanager")


def system_memory_mib() -> tuple[int, int]:
    """Total and used RAM, which is what a GPU with unified memory has."""
    lines = (line.split() for line in on_host("/proc/meminfo").read_text().splitlines())
    kib = {words[0]: int(words[1]) for words in lines}
    return kib["MemTotal:"] // 1024, (kib["MemTotal:"] - kib["MemAvailable:"]) // 1024


def epoch() -> Epoch:
    boot, driver_load = "", 0
    with suppress(OSError):
        boot = on_host("/proc/sys/kernel/random/boot_id").read_text().strip()
        driver_load = on_host("/sys/module/nvidia").stat().st_ino  # new at every load
    return Epoch(boot, driver_load)


def driver_stamp() -> list[tuple[int, int]]:
    """Changes when the module is loaded, or a package installed, which a session would not see."""
    paths = (name_on_host("/sys/module/nvidia"), name_on_host("/etc/ld.so.cache"))
    found = []
    for path in paths:
        with suppress(OSError):
            stat = os.stat(path)  # noqa: PTH116 (pathlib is slow for twice a second)
            found.append((stat.st_ino, stat.st_mtime_ns if path is paths[1] else 0))
    return found


def mig_tree(minors: Iterable[int]) -> dict[int, dict[str, list[str]]]:
    """The GPU and compute instances that /proc lists, by the GPU's minor number."""
    root = name_on_host(CAPABILITIES)
    if not os.access(root, os.F_OK):
        return {minor: {} for minor in minors}
    return {
        minor: {name: _names(f"{folder}/{name}") for name in _names(folder)}
        for minor in minors
        for folder in [f"{root}/gpu{minor}/mig"]
    }


def _names(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))  # noqa: PTH208
    except OSError:
        return []


def pids_holding(gpu: Gpu) -> list[int]:
    """Who has the GPU open. NVML lists only those that also run work on it."""
    node = str(on_host(f"/dev/nvidia{gpu.minor}"))
    pids = set()
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            for descriptor in (folder / "fd").iterdir():
                with suppress(OSError):
                    if str(descriptor.readlink()) == node:
                        pids.add(int(folder.name))
    return sorted(pids)


def gives_way(pid: int) -> bool:
    """Whether a process that holds a GPU is ours, or a daemon of the driver's own."""
    with suppress(OSError):
        command = Path(f"/proc/{pid}/cmdline").read_bytes()
        return any(name in command for name in _GIVING_WAY)
    return True
