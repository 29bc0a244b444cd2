"""The names of device groups. Nothing else makes one, or takes one apart.

Nomad fills a request from one group, so a name decides what `count` means. It also counts use by
type, name and id together, so hardware that is offered under a new name looks free to it.

    NVIDIA L4                                     a whole GPU
    NVIDIA A100-SXM4-40GB MIG 3g.20gb             a MIG instance
    NVIDIA L4 replica 2 of 4                      one replica of each device of that name
    NVIDIA L4 MPS GPU-5c0f6e3a-...                one device's memory units, here under MPS
    NVIDIA H100 NVL island 2                      one fully linked set, with group_by = "nvlink"
    NVIDIA L4 numa 1 replica 2 of 4               replicas on one NUMA node, with group_by = "numa"

The parts of a card that are made to order are numbered, so that `count = 2` is two cards. A whole
GPU that is made to order keeps its usual name.

    NVIDIA A100-SXM4-40GB MIG 3g.20gb instance 2  each card's second instance of one type
    NVIDIA L4 share 2                             each card's second share of one type
    NVIDIA L4 MPS share 2 of GPU-5c0f6e3a-...     likewise; a task can use only one under MPS
"""

import re

from nomad_gpu.config import Config
from nomad_gpu.core.allocations import Grant
from nomad_gpu.core.sharing.modes import ShareMode, device_type, name_in, number_in
from nomad_gpu.core.sharing.naming import DeviceName, Naming
from nomad_gpu.core.topology.sets import ISLAND, NUMA, Topology
from nomad_gpu.model import UNNAMED, Device

_MIG = " MIG "
_SET = re.compile(rf" ((?:{ISLAND}|{NUMA}) \d+)")
_SHARING = re.compile(
    r"( MPS)? (replica \d+ of \d+|(GPU|MIG)-\S+|instance \d+|share \d+( of \S+)?)$"
)


def set_of(device: Device, share_mode: ShareMode, topology: Topology, config: Config) -> str:
    """The name of the device's set. Memory units need none, as their group is one device."""
    return "" if share_mode.unit_mib else topology.set_name(device, config.group_by)


def group_name(device: Device, share_mode: ShareMode, number: int, set_name: str) -> str:
    """The group of a device's replica or memory unit of that number, or of the device itself."""
    name = f"{device.name} {set_name}" if set_name else device.name
    if share_mode.mps:
        name += " MPS"
    if share_mode.replicas:
        return f"{name} replica {number} of {share_mode.replicas}"
    if share_mode.unit_mib:
        return f"{name} {device.uuid}"
    return name


def named_group_name(device: Device, share_mode: ShareMode, name: DeviceName, set_name: str) -> str:
    """The group of a device, or of a share of one, that was made to order."""
    hardware = f"{device.name} {set_name}" if set_name else device.name
    if share_mode.mps:
        return f"{hardware} MPS share {name.number} of {device.uuid}"
    if share_mode.unit_mib:
        return f"{hardware} share {name.number}"
    return f"{hardware} instance {name.number}" if _MIG in device.name else hardware


def is_offered(
    grant: Grant,
    device: Device,
    share_mode: ShareMode,
    topology: Topology,
    config: Config,
    naming: Naming,
) -> bool:
    """Whether the device, shared and named in that way, has this grant: its type, group and id."""
    set_name = set_of(device, share_mode, topology, config)
    if name := name_in(grant.id):
        group = named_group_name(device, share_mode, name, set_name)
        own = Grant(name.type, group, share_mode.named_id(device, name))
        return name in naming.names and grant == own
    number = number_in(grant.id)
    group = group_name(device, share_mode, number, set_name)
    own = Grant(device_type(device, share_mode, config), group, share_mode.id(device, number))
    return number in share_mode.numbers(device, naming) and grant == own


def hardware_name(model: str, profile: str) -> str:
    """The group that such hardware is in when it is not shared."""
    return f"{model}{_MIG}{profile}" if profile else model


def hardware_in(name: str) -> str:
    """The name that a group would have without sharing or `group_by`."""
    return without_set(_SHARING.sub("", name))


def model_in(name: str) -> str:
    """The card's model in the name of a group that is not shared."""
    return without_set(name).partition(_MIG)[0]


def set_in(name: str) -> str:
    """The set in a group's name, such as `island 2`, or nothing."""
    found = _SET.search(name)
    return found[1] if found else ""


def without_set(name: str) -> str:
    """The name that a group would have without `group_by`."""
    return _SET.sub("", name)


def profile_in(name: str) -> str:
    """The MIG profile in a group's name. Nothing for a whole GPU, or if the driver gave none."""
    profile = name.partition(_MIG)[2].partition(" ")[0]
    return "" if profile == UNNAMED else profile
