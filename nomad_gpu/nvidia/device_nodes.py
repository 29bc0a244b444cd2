"""The /dev nodes that a task needs for its devices."""

import shutil
import subprocess
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from nomad_gpu.errors import RefusedError
from nomad_gpu.model import Device
from nomad_gpu.nvidia.host import CAPABILITIES
from nomad_gpu.paths import on_host

_MIG_MINORS = "/proc/driver/nvidia-caps/mig-minors"
_UVM = "/dev/nvidia-uvm"
_OPTIONAL_NODES = ("/dev/nvidia-uvm-tools", "/dev/nvidia-modeset")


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
                access = f"{CAPABILITIES}/gpu{minor}/mig/{part}/access"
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
