"""Lists the NVIDIA GPUs that the kernel has, from /proc and the PCI bus. It opens none."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from nomad_gpu.model import HostCard
from nomad_gpu.nvidia.driver_files import gpu_node
from nomad_gpu.nvidia.gpu_list import ListedGpu
from nomad_gpu.paths import on_host

_NVIDIA = 0x10DE
_GPU_CLASSES = (0x030000, 0x030200)  # VGA and 3D controllers, which the kernel module claims
_FIRST_TURING = 0x1E00  # a PCI device id. The open module takes no earlier card


def host_cards(entries: Sequence[ListedGpu] | None) -> tuple[HostCard, ...] | None:
    """The GPUs that are meant for the driver. `entries` is its list in /proc, if that was read."""
    if entries is None:
        return None
    # The library makes a GPU's node before it opens it, so one with no node is kept from us.
    bound = [
        HostCard(each.bus_id, each.uuid, may_open=os.access(gpu_node(each.minor), os.W_OK))
        for each in entries
        if not each.is_excluded
    ]
    return (*bound, *_without_driver())


def _without_driver() -> Iterator[HostCard]:
    """The cards that no driver has, less those that are set aside or too old for this one."""
    devices = dict(_gpus_on_pci())
    in_use = {device for folder, device in devices.items() if (folder / "driver").is_symlink()}
    for folder, device in devices.items():
        if (folder / "driver").is_symlink() or _is_set_aside(folder):
            continue
        if device >= _FIRST_TURING or device in in_use:
            yield HostCard(folder.name, has_driver=False)


def _gpus_on_pci() -> Iterator[tuple[Path, int]]:
    """Each GPU's folder in /sys, with its device id."""
    for folder in sorted(on_host("/sys/bus/pci/devices").glob("*")):
        with suppress(OSError, ValueError):  # it can be removed meanwhile
            if _number(folder / "vendor") == _NVIDIA and _number(folder / "class") in _GPU_CLASSES:
                yield folder, _number(folder / "device")


def _number(file: Path) -> int:
    return int(file.read_text(), 16)


def _is_set_aside(folder: Path) -> bool:
    """Whether it is a virtual function, or is reserved for a driver such as vfio-pci."""
    with suppress(OSError):
        if (folder / "driver_override").read_text().strip() not in ("(null)", "", "nvidia"):
            return True
    return (folder / "physfn").is_symlink()
