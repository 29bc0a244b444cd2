"""The /dev nodes that a task needs for its devices."""

import os
import stat
import subprocess
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from nomad_gpu.errors import Problem, RefusedError
from nomad_gpu.model import Device
from nomad_gpu.nvidia import driver_files
from nomad_gpu.paths import on_host

CDI_FOLDERS = ("/etc/cdi", "/var/run/cdi")  # a later one outranks an earlier one
CDI_SPEC = "/var/run/cdi/nomad-gpu.json"  # a reboot removes it, as it can renumber the nodes
_DO_WITHOUT = 'use Docker or raw_exec, set device_delivery = "runtime", and leave cdi off'
_MIG_MINORS = "/proc/driver/nvidia-caps/mig-minors"
_MODPROBE = "nvidia-modprobe"
_WSL_NODE = "/dev/dxg"  # WSL2 has this one node for all its GPUs
_OPTIONAL_NODES = ("/dev/nvidia-uvm-tools", "/dev/nvidia-modeset")


@dataclass(frozen=True)
class _DevFile:
    """A /dev node, and the arguments with which nvidia-modprobe creates it."""

    path: str
    modprobe_arguments: tuple[str, ...]


_UVM = _DevFile("/dev/nvidia-uvm", ("-u", "-c", "0"))


def device_nodes(devices: Sequence[Device]) -> list[str]:
    """The /dev paths that a task needs for these devices, and for no other."""
    if _is_wsl():
        return [_WSL_NODE]
    nodes = _required_nodes(devices)
    for node in nodes:
        if flaw := _flaw(node):
            command = " ".join([_MODPROBE, *node.modprobe_arguments])
            raise RefusedError(f"{node.path} {flaw}", fix=f"create it with `{command}`")
    optional = [path for path in _OPTIONAL_NODES if on_host(path).exists()]
    rendering = [device.gpu for device in devices if _can_render(device)]
    drm = dict.fromkeys(path for gpu in rendering for path in driver_files.drm_nodes(gpu))
    return [*(node.path for node in nodes), *optional, *drm]


def _is_wsl() -> bool:
    return not driver_files.has_nodes() and on_host(_WSL_NODE).exists()


def _can_render(device: Device) -> bool:
    """Whether it has graphics, which of all MIG instances only the +gfx ones do."""
    return device.mig is None or "gfx" in (device.profile or "")


def dev_file_problems(
    devices: Iterable[Device], before_mending: bool = False
) -> dict[str, Problem]:
    """Why a task could not be given its nodes, by device UUID.

    `before_mending` leaves out what the plugin will put right with nvidia-modprobe.
    """
    will_be_mended = before_mending and driver_files.find_program(_MODPROBE)
    problems = {}
    for device in devices:
        try:
            if will_be_mended:
                _required_nodes([device])
            else:
                device_nodes([device])
        except RefusedError as error:
            problems[device.uuid] = error.problem
    return problems


def mend_dev_files(devices: Iterable[Device]) -> None:
    """Makes the nodes that these devices lack, and in any case renews a stale nvidia-uvm.

    The driver makes some nodes only on first use, which a confined task cannot trigger. Whatever
    is still wrong afterwards is for `dev_file_problems` to report.
    """
    nodes = [_UVM] if on_host(_UVM.path).exists() else []
    for device in devices:
        with suppress(RefusedError):
            nodes += _required_nodes([device])
    for node in dict.fromkeys(nodes):
        if _flaw(node) and (modprobe := driver_files.find_program(_MODPROBE)):
            with suppress(OSError, subprocess.TimeoutExpired):
                command = [modprobe, *node.modprobe_arguments]
                subprocess.run(command, input=b"", capture_output=True, timeout=5, check=False)


def remove_cdi_spec() -> None:
    """For when nothing keeps it up to date, so that its nodes could become another job's."""
    with suppress(OSError):
        on_host(CDI_SPEC).unlink()


def _flaw(node: _DevFile) -> str:
    if not on_host(node.path).exists():
        return "does not exist"
    if node == _UVM and _is_uvm_stale():
        return "is left over from an earlier driver load"
    return ""


def _is_uvm_stale() -> bool:
    """Whether the nvidia-uvm node has the major number of an earlier load of its module."""
    try:
        node = on_host(_UVM.path).stat()
        rows = [line.split() for line in on_host("/proc/devices").read_text().splitlines()]
    except OSError:
        return False
    majors = {row[1]: row[0] for row in rows if len(row) == 2 and row[1].startswith("nvidia")}
    if not (majors and stat.S_ISCHR(node.st_mode)):
        return False
    return majors.get("nvidia-uvm") != str(os.major(node.st_rdev))


def _required_nodes(devices: Sequence[Device]) -> list[_DevFile]:
    if _is_wsl():
        return []
    nodes = [_DevFile("/dev/nvidiactl", ("-c", "255")), _UVM]
    minors = _capability_minors() if any(device.mig for device in devices) else {}
    for device in devices:
        minor = device.gpu.minor
        if minor is None:
            raise RefusedError(
                f"the driver gives no /dev node for GPU {device.gpu.index}",
                fix=_DO_WITHOUT,
            )
        nodes.append(_DevFile(f"/dev/nvidia{minor}", ("-c", str(minor))))
        if mig := device.mig:
            gpu_instance = f"gi{mig.gpu_instance_id}"
            for part in (gpu_instance, f"{gpu_instance}/ci{mig.compute_instance_id}"):
                capability = minors.get(f"gpu{minor}/{part}/access")
                if capability is None:
                    raise RefusedError(f"{_MIG_MINORS} has no entry for {device.uuid}")
                access = f"{driver_files.CAPABILITIES}/gpu{minor}/mig/{part}/access"
                nodes.append(_DevFile(f"/dev/nvidia-caps/nvidia-cap{capability}", ("-f", access)))
    return list(dict.fromkeys(nodes))


def _capability_minors() -> dict[str, str]:
    try:
        words = on_host(_MIG_MINORS).read_text().split()
    except OSError as error:
        raise RefusedError(
            f"cannot read {_MIG_MINORS} ({error.strerror}), which names a MIG instance's /dev "
            "nodes",
            fix=_DO_WITHOUT,
        ) from None
    return dict(zip(words[::2], words[1::2], strict=False))
