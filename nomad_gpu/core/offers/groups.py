"""The names of device groups. Nothing else makes one, or takes one apart.

Nomad fills a request from one group, so a name decides what `count` means. It also counts use by
type, name and id together, so hardware that is offered under a new name looks free to it.

    NVIDIA L4                                     a whole GPU
    NVIDIA A100-SXM4-40GB MIG 3g.20gb             a MIG instance
    NVIDIA L4 replica 2 of 4                      one replica of each device of that name
    NVIDIA L4 MPS GPU-5c0f6e3a-...                one device's memory units, here under MPS
"""

from nomad_gpu.config import Config
from nomad_gpu.core.allocations import Grant
from nomad_gpu.core.sharing.modes import ShareMode, device_type, number_in
from nomad_gpu.model import UNNAMED, Device

_MIG = " MIG "


def group_name(device: Device, share_mode: ShareMode, number: int) -> str:
    """The group of a device's replica or memory unit of that number, or of the device itself."""
    name = f"{device.name} MPS" if share_mode.mps else device.name
    if share_mode.replicas:
        return f"{name} replica {number} of {share_mode.replicas}"
    if share_mode.unit_mib:
        return f"{name} {device.uuid}"
    return name


def is_offered(grant: Grant, device: Device, share_mode: ShareMode, config: Config) -> bool:
    """Whether the device, shared in that way, has this very grant: its type, group and id."""
    number = number_in(grant.id)
    if not 1 <= number <= share_mode.count(device):
        return False
    name = group_name(device, share_mode, number)
    return grant == Grant(
        device_type(device, share_mode, config), name, share_mode.id(device, number)
    )


def hardware_name(model: str, profile: str) -> str:
    """The group that such hardware is in when it is not shared."""
    return f"{model}{_MIG}{profile}" if profile else model


def model_in(name: str) -> str:
    """The card's model in the name of a group that is not shared."""
    return name.partition(_MIG)[0]


def profile_in(name: str) -> str:
    """The MIG profile in a group's name. Nothing for a whole GPU, or if the driver gave none."""
    profile = name.partition(_MIG)[2].partition(" ")[0]
    return "" if profile == UNNAMED else profile
