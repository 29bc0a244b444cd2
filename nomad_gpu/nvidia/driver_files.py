"""Reads what /proc, /sys and /dev say of the driver, and finds its programs. It opens no GPU."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from nomad_gpu.core.numbering import pci_address, pci_name
from nomad_gpu.model import Epoch, Gpu
from nomad_gpu.paths import name_on_host, on_host

CAPABILITIES = "/proc/driver/nvidia/capabilities"
GPU_LIST = "/proc/driver/nvidia/gpus"
NO_NODES = "the GPUs have no /dev nodes"
_PROGRAM_FOLDERS = ("/usr/bin", "/usr/local/bin", "/bin")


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


def driver_stamp() -> object:
    """A value that changes with a module load, a package, or a GPU that comes or goes.

    An open session would see none of those.
    """
    module = libraries = None
    with suppress(OSError):
        module = os.stat(name_on_host("/sys/module/nvidia")).st_ino  # noqa: PTH116
    with suppress(OSError):
        cache = os.stat(name_on_host("/etc/ld.so.cache"))  # noqa: PTH116
        libraries = (cache.st_ino, cache.st_mtime_ns)
    return module, libraries, _names(name_on_host(GPU_LIST))


def mig_tree(minors: Iterable[int]) -> dict[int, dict[str, list[str]]]:
    """The GPU and compute instances that /proc lists, by the GPU's minor number."""
    root = name_on_host(CAPABILITIES)
    if not os.access(root, os.F_OK):
        return {minor: {} for minor in minors}
    return {minor: _instances(f"{root}/gpu{minor}/mig") for minor in minors}


def _instances(folder: str) -> dict[str, list[str]]:
    return {name: _names(f"{folder}/{name}") for name in _names(folder)}


def _names(folder: Path | str) -> list[str]:
    try:
        return sorted(os.listdir(folder))  # noqa: PTH208 (only the names are wanted)
    except OSError:
        return []


def lists_gpus() -> bool:
    return on_host(GPU_LIST).exists()


@cache  # a new driver gets a new child process
def has_nvswitches() -> bool:
    """Whether the driver runs NVLink switches here, which need Fabric Manager."""
    return bool(_names(name_on_host("/proc/driver/nvidia-nvswitch/devices")))


def has_nodes() -> bool:
    """Whether the driver has /dev nodes. On WSL2 it has none."""
    return on_host("/dev/nvidiactl").exists()


def gpu_node(minor: int | None) -> Path:
    return on_host(f"/dev/nvidia{minor}")


def minors_with_nodes() -> set[int]:
    numbers = (name.removeprefix("nvidia") for name in _names(on_host("/dev")))
    return {int(number) for number in numbers if number.isdecimal()}


def pci_folder(bus_id: str | None) -> Path | None:
    """Where /sys describes the device with that PCI address."""
    if not (bus_id and pci_address(bus_id)):
        return None
    return on_host(f"/sys/bus/pci/devices/{pci_name(bus_id)}")


def numa_node(bus_id: str | None) -> int | None:
    """The NUMA node of the device with that PCI address, if the kernel knows it."""
    folder = pci_folder(bus_id)
    if folder is None:
        return None
    try:
        node = int((folder / "numa_node").read_text())
    except (OSError, ValueError):
        return None
    return node if node >= 0 else None


def cpus_of(node: int | None) -> str | None:
    """A NUMA node's CPUs, as the kernel lists them: `0-19,40-59`."""
    with suppress(OSError):
        return on_host(f"/sys/devices/system/node/node{node}/cpulist").read_text().strip() or None
    return None


def drm_nodes(gpu: Gpu) -> list[str]:
    """A GPU's nodes in /dev/dri. It has them only while nvidia_drm is loaded."""
    folder = pci_folder(gpu.pci_bus_id)
    paths = (f"/dev/dri/{name}" for name in (_names(folder / "drm") if folder else []))
    return [path for path in paths if on_host(path).exists()]


def drm_has_gpus_open() -> bool:
    """Whether nvidia_drm has every GPU open, as it does unless loaded with modeset=0."""
    module = on_host("/sys/module/nvidia_drm")
    with suppress(OSError):
        return (module / "parameters/modeset").read_text().strip() != "N"
    return module.exists()


def find_program(name: str) -> str | None:
    """One of the driver's programs, in the usual folders or on PATH, as on NixOS and Flatcar."""
    on_path = [folder for folder in os.get_exec_path() if folder.startswith("/")]
    folders = [str(on_host(folder)) for folder in _PROGRAM_FOLDERS] + on_path
    return shutil.which(name, path=os.pathsep.join(folders))


def program_environment() -> dict[str, str]:
    """This process's variables, less those that hold a secret for Nomad."""
    secrets = ("NOMAD_TOKEN", "NOMAD_HTTP_AUTH")
    return {name: value for name, value in os.environ.items() if name not in secrets}
