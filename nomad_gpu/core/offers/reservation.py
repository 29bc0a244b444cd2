"""The reservation: the checks of the ids that Nomad picked, and the variables for their task."""

import hashlib
import re
from collections.abc import Collection, Iterable, Sequence

from nomad_gpu.config import Config
from nomad_gpu.core.offers.inventory import Inventory, Offer, one_for_each_device
from nomad_gpu.core.offers.tasks import (
    CHROOT_DRIVERS,
    CONTAINER_DRIVERS,
    UNCONFINED_DRIVERS,
    DeviceTask,
    is_confined,
)
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.core.sharing.modes import EXCLUSIVE, counts_as, rule_for, usable_mib, worth_of
from nomad_gpu.core.sharing.naming import SMALLEST_SHARE_MIB
from nomad_gpu.errors import RefusedError
from nomad_gpu.model import Device

CDI_KIND, CDI_VARIABLE = "nomad-gpu.local/gpu", "NOMAD_GPU_CDI_DEVICE"
DOCKER_VARIABLE = "NOMAD_GPU_DOCKER_DEVICE"

# No caps here: PyTorch before 2.10 fails on its own, and JAX fails if a job sets the other name.
_FRAMEWORK_HINTS = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def claim(task: DeviceTask, inventory: Inventory) -> list[Offer]:
    """The offers behind a task's ids, in index order. Raises if the task cannot have them."""
    ids = task.ids
    if unknown := [wanted for wanted in ids if wanted not in inventory.offers]:
        raise RefusedError(
            f"unknown device IDs: {', '.join(unknown)}. This node does not offer them now: "
            "its MIG layout or plugin config may have changed since the task was placed"
        )
    offers = [inventory.offers[wanted] for wanted in dict.fromkeys(ids)]
    for offer in offers:
        if offer.out_of_service and not offer.out_of_service.honours_placements:
            raise RefusedError(f"device {offer.id} cannot be used: {offer.unavailable}")
    if any(offer.share_mode.mps for offer in offers):
        _check_mps(offers, task)
    return sorted(offers, key=_position)


def _check_mps(offers: Sequence[Offer], task: DeviceTask) -> None:
    if task.mounts_volumes:
        raise RefusedError(
            "a task under MPS cannot have a volume_mount, because Nomad would drop that in favour "
            "of the mounts that MPS needs",
            fix="use the task driver's own mount setting, or add the constraint "
            "${device.attr.mps} = false",
        )
    if len(devices_of(offers)) > 1:
        raise RefusedError(
            "a task can use only one device under MPS",
            fix="ask for count = 1, or add the constraint ${device.attr.mps} = false",
        )
    if (budget := budget_of(offers)) and budget[0] < SMALLEST_SHARE_MIB:
        raise RefusedError(
            f"under MPS, {budget[0]} MiB is too little to start CUDA",
            fix=f"ask for at least {SMALLEST_SHARE_MIB} MiB",
        )


def devices_of(offers: Sequence[Offer]) -> list[Device]:
    return [offer.device for offer in one_for_each_device(offers)]


def budget_of(offers: Sequence[Offer]) -> tuple[int, float] | None:
    """The MiB, and the part of a device's memory, that are safe on each shared or sized device."""
    budgets = []
    offers = [offer for offer in offers if offer.share_mode.type != EXCLUSIVE or offer.name]
    for device in devices_of(offers):
        own = [offer for offer in offers if offer.device.uuid == device.uuid]
        if own[0].share_mode.type == EXCLUSIVE:
            mib = usable_mib(device)
        else:
            mib = worth_of([offer.id for offer in own], device)
        if not mib or not device.memory_mib:
            return None
        budgets.append((mib, mib / device.memory_mib))
    if not budgets:
        return None
    return min(mib for mib, _ in budgets), min(part for _, part in budgets)


def _position(offer: Offer) -> tuple[int, int]:
    return offer.device.gpu.index, offer.device.mig.slot if offer.device.mig else 0


def keeps_its_index(device: Device, observed: Observed, intent: Intent) -> bool:
    """Whether nothing of ours can renumber a device, short of moving its tasks first."""
    if device.gpu.uuid in observed.on_demand.gpus:
        return False
    return not is_being_renumbered(device, intent)


def is_being_renumbered(device: Device, intent: Intent) -> bool:
    change = intent.changes.get(device.gpu.uuid)
    return change is not None and device.uuid in change.renumbered


def is_visible_by_index(devices: Sequence[Device], intent: Intent, config: Config) -> bool:
    """Whether NVIDIA_VISIBLE_DEVICES is to name these devices by index."""
    return config.hands_out_indexes and not any(is_being_renumbered(d, intent) for d in devices)


def docker_string(devices: Iterable[Device], observed: Observed, intent: Intent) -> str:
    """The value of Docker's --gpus option: each device's index, or its UUID if that may shift."""
    names = (d.selector if keeps_its_index(d, observed, intent) else d.uuid for d in devices)
    return "device=" + ",".join(names)


def needs_dev_files(task: DeviceTask, config: Config) -> bool:
    """Whether a task is known to reach its GPUs only through the /dev nodes that it is given."""
    return task.driver in CHROOT_DRIVERS or config.device_delivery != "runtime"


def may_need_dev_files(task: DeviceTask) -> bool:
    """Whether a task's driver is none of those that are known to do without /dev nodes."""
    return task.driver not in CONTAINER_DRIVERS and task.driver not in UNCONFINED_DRIVERS


def needed_path(
    task: DeviceTask, nodes: Sequence[str], mounts: Collection[str], config: Config
) -> str:
    """One of the nodes or mounts without which a task would lack its GPU or its limits, if any."""
    has_only_nodes = task.driver == "docker" and config.device_delivery == "nodes"
    if nodes and (has_only_nodes or task.driver in CHROOT_DRIVERS):
        return nodes[0]  # and not a mount, whose empty folder would stay in a chroot
    return next(iter(mounts), "") if task.driver in CONTAINER_DRIVERS else ""


def cdi_name(uuids: Sequence[str]) -> str:
    """The name of the one CDI device that stands for all of these, since Podman takes no list."""
    if len(uuids) == 1:
        return uuids[0]
    return "set-" + hashlib.sha256(",".join(sorted(uuids)).encode()).hexdigest()[:16]


def variables(
    offers: Sequence[Offer], task: DeviceTask, observed: Observed, intent: Intent, config: Config
) -> dict[str, str]:
    """The variables that tell a task of the devices in all its blocks."""
    devices = devices_of(offers)
    uuids = ",".join(device.uuid for device in devices)
    env = {
        "NOMAD_GPU_UUIDS": uuids,
        DOCKER_VARIABLE: docker_string(devices, observed, intent),
    }
    for device in devices:
        env["NOMAD_GPU_UUID_" + re.sub(r"\W", "_", device.uuid)] = device.uuid
    if config.cdi:
        env[CDI_VARIABLE] = f"{CDI_KIND}={cdi_name([device.uuid for device in devices])}"
    # Its mere presence makes Nomad's Docker driver demand the nvidia runtime.
    if config.device_delivery != "nodes":
        indexes = ",".join(device.selector for device in devices)
        by_index = is_visible_by_index(devices, intent, config)
        env["NVIDIA_VISIBLE_DEVICES"] = indexes if by_index else uuids
    # Always UUIDs: CUDA renumbers devices in a container, and does not read `0:1`.
    # A confined task is spared it, since some vLLM releases fail on a UUID there.
    if config.set_cuda_visible_devices or not is_confined(task.driver):
        env["CUDA_VISIBLE_DEVICES"] = uuids
    rules = [rule_for(each.device, config) for each in offers if each.share_mode.type != EXCLUSIVE]
    if any(rule and rule.framework_hints for rule in rules):
        env |= _FRAMEWORK_HINTS
    return env | _budget_variables(offers)


def _budget_variables(offers: Sequence[Offer]) -> dict[str, str]:
    env, first = {}, offers[0]
    if budget := budget_of(offers):
        env["NOMAD_GPU_MEMORY_MIB"] = str(budget[0])
        env["NOMAD_GPU_MEMORY_FRACTION"] = f"{int(budget[1] * 10_000) / 10_000:g}"
    if first.share_mode.mps:
        ids = sum(counts_as(offer.id) for offer in offers)
        percent = first.share_mode.thread_percentage(first.device, ids)
        env["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] = str(percent)
        if budget:  # the daemon sees one device, so it is 0
            env["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] = f"0={budget[0]}M"
    return env
