"""The /dev and /proc files of a simulated machine, kept in step with its GPUs."""

import os
import shlex
import shutil
import stat
import sys
import uuid
import zlib
from pathlib import Path

from nomad_gpu.sim.hardware import Machine

# Reserved for local use, so these nodes can never reach a real GPU.
_MAJOR = 60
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
    control = root / "usr/bin/nvidia-cuda-mps-control"
    _write(control, f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -I -m nomad_gpu.sim.mps "$@"\n')
    control.chmod(0o755)
    names = ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"]
    for name in names + [f"nvidia{card.minor}" for card in machine.cards]:
        _make_node(root / "dev" / name)


def write_meminfo(root: Path, kib: int) -> None:
    _write(root / "proc/meminfo", f"MemTotal: {kib} kB\nMemAvailable: {kib // 8 * 7} kB\n")


def write_boot_id(root: Path) -> None:
    _write(root / "proc/sys/kernel/random/boot_id", f"{uuid.uuid4()}\n")


def load_module(root: Path) -> None:
    """The old entry is kept aside, so that the new one cannot reuse its inode."""
    module = root / "sys/module/nvidia"
    if module.exists():
        module.rename(module.with_name(f"unloaded-{uuid.uuid4()}"))
    module.mkdir(parents=True)


def write_mig_files(root: Path, machine: Machine) -> None:
    for card in machine.cards if machine.proc_tree else ():
        tree = root / f"proc/driver/nvidia/capabilities/gpu{card.minor}/mig"
        tree.mkdir(parents=True, exist_ok=True)
        wanted = set()
        for instance in card.instances:
            for part, ci in _parts(instance.id, list(instance.compute)):
                minor = _capability_minor(card.minor, instance.id, ci)
                wanted.add(tree / part)
                _write(tree / part / "access", f"DeviceFileMinor: {minor}\n")
                _make_node(root / f"dev/nvidia-caps/nvidia-cap{minor}")
        for folder in {*tree.glob("gi*/ci*"), *tree.glob("gi*")} - wanted:
            shutil.rmtree(folder, ignore_errors=True)


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def _make_node(path: Path) -> None:
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.mknod(path, stat.S_IFCHR, os.makedev(_MAJOR, zlib.crc32(path.name.encode()) % 2**20))
    except PermissionError:
        path.touch()
    path.chmod(0o666)
