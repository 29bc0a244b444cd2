"""The driver's files under /dev and /proc. Reading them never attaches a GPU."""

import os
import shutil
import subprocess
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nomad_gpu.errors import RefusedError
from nomad_gpu.model import Device, Epoch, Gpu
from nomad_gpu.paths import host_name, on_host

_MIG_MINORS = "/proc/driver/nvidia-caps/mig-minors"
_CAPABILITIES = "/proc/driver/nvidia/capabilities"
_GIVING_WAY = (b"nomad_gpu.nvidia.child", b"nvidia-persistenced", b"nv-fabricmanager")
_UVM = "/dev/nvidia-uvm"
_OPTIONAL_NODES = ("/dev/nvidia-uvm-tools", "/dev/nvidia-modeset")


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
    paths = (host_name("/sys/module/nvidia"), host_name("/etc/ld.so.cache"))
    found = []
    for path in paths:
        with suppress(OSError):
            stat = os.stat(path)  # noqa: PTH116 (pathlib is slow for twice a second)
            found.append((stat.st_ino, stat.st_mtime_ns if path is paths[1] else 0))
    return found


def mig_tree(minors: Iterable[int]) -> dict[int, dict[str, list[str]]]:
    """The GPU and compute instances that /proc lists, by the GPU's minor number."""
    root = host_name(_CAPABILITIES)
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


@dataclass(frozen=True)
class _Node:
    path: str
    modprobe_arguments: tuple[str, ...]


def device_nodes(devices: Sequence[Device]) -> list[str]:
    """The /dev paths that a task needs for these devices, and for no other."""
    nodes = _required_nodes(devices)
    for node in nodes:
        if not on_host(node.path).exists():
            raise RefusedError(
                f"{node.path} does not exist; create it with "
                f"`nvidia-modprobe {' '.join(node.modprobe_arguments)}`"
            )
    optional = [path for path in _OPTIONAL_NODES if on_host(path).exists()]
    return [node.path for node in nodes] + optional


def create_missing_nodes(devices: Iterable[Device]) -> None:
    """The driver makes some nodes only on first use, which a confined task cannot trigger."""
    modprobe = shutil.which("nvidia-modprobe", path=on_host("/usr/bin"))
    if not modprobe:
        return
    # Whatever is still missing afterwards is reported to the task that needs it.
    with suppress(RefusedError, OSError, subprocess.TimeoutExpired):
        for node in _required_nodes(list(devices)):
            if not on_host(node.path).exists():
                command = [modprobe, *node.modprobe_arguments]
                subprocess.run(command, input=b"", capture_output=True, timeout=5, check=False)


def _required_nodes(devices: Sequence[Device]) -> list[_Node]:
    nodes = [_Node("/dev/nvidiactl", ("-c", "255")), _Node(_UVM, ("-u", "-c", "0"))]
    minors = _capability_minors() if any(device.mig for device in devices) else {}
    for device in devices:
        minor = device.gpu.minor
        if minor is None:
            raise RefusedError(
                f"the driver gives no /dev node for GPU {device.gpu.index}; "
                'set device_delivery = "runtime"'
            )
        nodes.append(_Node(f"/dev/nvidia{minor}", ("-c", str(minor))))
        if mig := device.mig:
            gpu_instance = f"gi{mig.gpu_instance_id}"
            for part in (gpu_instance, f"{gpu_instance}/ci{mig.compute_instance_id}"):
                capability = minors.get(f"gpu{minor}/{part}/access")
                if capability is None:
                    raise RefusedError(f"{_MIG_MINORS} has no entry for {device.uuid}")
                access = f"{_CAPABILITIES}/gpu{minor}/mig/{part}/access"
                nodes.append(_Node(f"/dev/nvidia-caps/nvidia-cap{capability}", ("-f", access)))
    return list(dict.fromkeys(nodes))


def _capability_minors() -> dict[str, str]:
    try:
        words = on_host(_MIG_MINORS).read_text().split()
    except OSError as error:
        raise RefusedError(
            f"cannot read {_MIG_MINORS} ({error.strerror}), which names a MIG instance's /dev "
            'nodes; set device_delivery = "runtime"'
        ) from None
    return dict(zip(words[::2], words[1::2], strict=False))
