"""The /dev, /proc and /sys files of a simulated machine, kept in step with its GPUs."""

import os
import shlex
import shutil
import stat
import sys
import time
import uuid
import zlib
from pathlib import Path

from nomad_gpu.sim.hardware import Machine, SimulatedCard

# Reserved for local use, so these nodes can never reach a real GPU.
_MAJOR = 60
_PROGRAMS = {"nvidia-cuda-mps-control": "mps", "nvidia-smi": "smi"}
_RAM_KIB = 128 << 20


def _capability_minor(gpu_minor: int, gpu_instance: int, compute_instance: int | None) -> int:
    first = 3 + 135 * gpu_minor + 9 * gpu_instance
    return first if compute_instance is None else first + 1 + compute_instance


def _parts(gpu_instance: int, compute_ids: list[int]) -> list[tuple[str, int | None]]:
    name = f"gi{gpu_instance}"
    return [(name, None), *((f"{name}/ci{ci}", ci) for ci in compute_ids)]


def write_fixed_files(root: Path, machine: Machine) -> None:
    minors = ["config 1", "monitor 2"]
    for gpu in sorted(card.minor for card in machine.cards):
        for gi in range(15):
            for part, ci in _parts(gi, list(range(8))):
                minors.append(f"gpu{gpu}/{part}/access {_capability_minor(gpu, gi, ci)}")
    _write(root / "proc/driver/nvidia-caps/mig-minors", "\n".join(minors) + "\n")
    write_meminfo(root, _RAM_KIB)
    (root / "dev/shm").mkdir(parents=True)
    for name, module in _PROGRAMS.items():
        command = f"{shlex.quote(sys.executable)} -I -m nomad_gpu.sim.{module}"
        _write(root / "usr/bin" / name, f'#!/bin/sh\nexec {command} "$@"\n')
        (root / "usr/bin" / name).chmod(0o755)
    for name in ["nvidiactl", *(f"nvidia{card.minor}" for card in machine.cards)]:
        _make_node(root / "dev" / name)
    for name in ("nvidia-uvm", "nvidia-uvm-tools"):
        _make_node(root / "dev" / name, machine.uvm_major)


def write_meminfo(root: Path, kib: int) -> None:
    _write(root / "proc/meminfo", f"MemTotal: {kib} kB\nMemAvailable: {kib // 8 * 7} kB\n")


def boot(root: Path) -> None:
    """Gives the machine a new boot id, and an empty kernel log."""
    _write(root / "proc/sys/kernel/random/boot_id", f"{uuid.uuid4()}\n")
    _write(root / "dev/kmsg", "")


def log_in_kernel(root: Path, message: str, age: float = 0.0) -> None:
    """Add a record as /dev/kmsg gives it: priority, number, microseconds since boot, and text."""
    path = root / "dev/kmsg"
    if path.exists():
        number = path.read_bytes().count(b"\n")
        with path.open("a") as log:
            log.write(f"4,{number},{int((time.monotonic() - age) * 1e6)},-;{message}\n")


def load_module(root: Path) -> None:
    """Makes the driver's kernel module look newly loaded.

    The old entry in /sys is kept aside, so that the new one cannot reuse its inode.
    """
    module = root / "sys/module/nvidia"
    if module.exists():
        module.rename(module.with_name(f"unloaded-{uuid.uuid4()}"))
    module.mkdir(parents=True)
    log_in_kernel(root, "NVRM: loading NVIDIA UNIX x86_64 Kernel Module")


def write_changing_files(root: Path, machine: Machine) -> None:
    majors = f"Character devices:\n{_MAJOR} nvidiactl\n{machine.uvm_major} nvidia-uvm\n"
    _write(root / "proc/devices", majors)
    for node, cpus in machine.cpus.items():
        _write(root / f"sys/devices/system/node/node{node}/cpulist", f"{cpus}\n")
    _write_pci_bus(root, machine)
    _write_gpu_list(root, machine)
    _write_mig_files(root, machine)


def _write_pci_bus(root: Path, machine: Machine) -> None:
    bus = root / "sys/bus/pci/devices"
    wanted = {bus / f"{card.address}.0": card for card in machine.cards}
    for folder, card in wanted.items():
        device = hex(card.model.pci_device)
        facts = {"vendor": "0x10de", "class": "0x030200", "device": device}
        for name, value in (facts | {"numa_node": str(card.numa_node)}).items():
            _write(folder / name, f"{value}\n")
        if card.off_the_bus:
            (folder / "config").write_bytes(b"\xff" * 64)
        else:
            (folder / "config").unlink(missing_ok=True)
        if not card.kernel_driver:
            (folder / "driver").unlink(missing_ok=True)
        elif not (folder / "driver").is_symlink():
            (folder / "driver").symlink_to(f"../../drivers/{card.kernel_driver}")
    for folder in set(bus.glob("*")) - wanted.keys():
        shutil.rmtree(folder)


def write_drm_files(root: Path, machine: Machine) -> None:
    """Makes the GPUs' DRM files. They start at card1, since the machine's own display is card0."""
    for index, card in enumerate(machine.cards):
        for name in (f"card{index + 1}", f"renderD{128 + index}", f"controlD{65 + index}"):
            (root / f"sys/bus/pci/devices/{card.address}.0/drm/{name}").mkdir(parents=True)
            if not name.startswith("control"):  # /sys still lists it, but it has no node
                _make_node(root / "dev/dri" / name)


def _write_gpu_list(root: Path, machine: Machine) -> None:
    folder = root / "proc/driver/nvidia/gpus"
    if not (machine.proc_gpus and machine.cards):
        shutil.rmtree(folder, ignore_errors=True)
        return
    folder.mkdir(parents=True, exist_ok=True)
    wanted = {folder / f"{c.address}.0": c for c in machine.cards if c.kernel_driver == "nvidia"}
    for entry, card in wanted.items():
        facts = {"Model": card.model.name, "Device Minor": card.minor}
        if not card.fails_to_start:  # the kernel learns the UUID as it starts the GPU
            facts["GPU UUID"] = card.told_uuid or card.uuid
        _write(entry / "information", "".join(f"{k}: \t {v}\n" for k, v in facts.items()))
    for entry in set(folder.iterdir()) - wanted.keys():
        shutil.rmtree(entry)


def _write_mig_files(root: Path, machine: Machine) -> None:
    if not machine.proc_tree:
        return
    for card in machine.cards:
        tree = root / f"proc/driver/nvidia/capabilities/gpu{card.minor}/mig"
        tree.mkdir(parents=True, exist_ok=True)
        wanted = set()
        for instance in card.instances:
            for part, ci in _parts(instance.id, list(instance.compute)):
                minor = _capability_minor(card.minor, instance.id, ci)
                wanted.add(tree / part)
                _write(tree / part / "access", f"DeviceFileMinor: {minor}\n")
        for folder in {*tree.glob("gi*/ci*"), *tree.glob("gi*")} - wanted:
            shutil.rmtree(folder, ignore_errors=True)


def make_capability_nodes(root: Path, card: SimulatedCard) -> None:
    """The /dev nodes of a GPU's instances, which the library makes as it lists them."""
    for instance in card.instances:
        for _, ci in _parts(instance.id, list(instance.compute)):
            minor = _capability_minor(card.minor, instance.id, ci)
            _make_node(root / f"dev/nvidia-caps/nvidia-cap{minor}")


def _write(path: Path, text: str) -> None:
    """Replaces a file in one step, so that a reader never sees half of it."""
    if path.exists() and path.read_text() == text:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}")
    draft.write_text(text)
    draft.replace(path)


def _make_node(path: Path, major: int = _MAJOR) -> None:
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.mknod(path, stat.S_IFCHR, os.makedev(major, zlib.crc32(path.name.encode()) % 2**20))
    except (PermissionError, FileExistsError):  # another session may have just made it
        path.touch()
    path.chmod(0o666)
