"""The reservation: the checks of the ids that Nomad picked, and the variables for their task."""

import hashlib
import re
from collections.abc import Iterable, Sequence

from nomad_gpu.config import Config
from nomad_gpu.core.offers.inventory import (
    SMALLEST_MPS_BUDGET_MIB,
    Inventory,
    Offer,
    one_for_each_device,
)
from nomad_gpu.core.sharing.modes import EXCLUSIVE, rule_for
from nomad_gpu.errors import RefusedError
from nomad_gpu.model import Device

CDI_KIND, CDI_VARIABLE = "nomad-gpu.local/gpu", "NOMAD_GPU_CDI_DEVICE"

# No caps here: PyTorch before 2.10 fails on its own, and JAX fails if a job sets the other name.
_FRAMEWORK_HINTS = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def claim(ids: Sequence[str], inventory: Inventory) -> list[Offer]:
    """The offers behind the ids, in index order, or the reason why a task cannot have them."""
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
        _check_mps(offers)
    return sorted(offers, key=_position)


def _check_mps(offers: Sequence[Offer]) -> None:
    if len(devices_of(offers)) > 1:
        raise RefusedError(
            "a task can use only one device under MPS",
            fix="ask for count = 1, or add the constraint ${device.attr.mps} = false",
        )
    if (budget := budget_of(offers)) and budget[0] < SMALLEST_MPS_BUDGET_MIB:
        raise RefusedError(
            f"under MPS, {budget[0]} MiB is too little to start CUDA",
            fix=f"ask for at least {SMALLEST_MPS_BUDGET_MIB} MiB",
        )


def devices_of(offers: Sequence[Offer]) -> list[Device]:
    return [offer.device for offer in one_for_each_device(offers)]


def budget_of(offers: Sequence[Offer]) -> tuple[int, float] | None:
    """The MiB, and the part of a device's memory, that are safe on each of the devices."""
    budgets = []
    for device in devices_of(offers):
        shares = [offer for offer in offers if offer.device.uuid == device.uuid]
        worth = shares[0].share_mode.worth_mib(device)
        if shares[0].share_mode.type == EXCLUSIVE or not worth or not device.memory_mib:
            return None
        budgets.append((worth * len(shares), worth * len(shares) / device.memory_mib))
    return min(mib for mib, _ in budgets), min(part for _, part in budgets)


def _position(offer: Offer) -> tuple[int, int]:
    return offer.device.gpu.index, offer.device.mig.slot if offer.device.mig else 0


def docker_string(devices: Iterable[Device]) -> str:
    """The value of Docker's --gpus option."""
    return "device=" + ",".join(device.selector for device in devices)


def cdi_name(uuids: Sequence[str]) -> str:
    """The name of the one CDI device that stands for all of these, since Podman takes no list."""
    if len(uuids) == 1:
        return uuids[0]
    return "set-" + hashlib.sha256(",".join(sorted(uuids)).encode()).hexdigest()[:16]


def variables(offers: Sequence[Offer], config: Config) -> dict[str, str]:
    devices = devices_of(offers)
    if not devices:
        return {}
    uuids = ",".join(device.uuid for device in devices)
    env = {"NOMAD_GPU_UUIDS": uuids, "NOMAD_GPU_DOCKER_DEVICE": docker_string(devices)}
    # Of a task's several device blocks, the last one's value of each name wins. These never clash.
    for device in devices:
        env["NOMAD_GPU_UUID_" + re.sub(r"\W", "_", device.uuid)] = device.uuid
    if config.cdi:
        env[CDI_VARIABLE] = f"{CDI_KIND}={cdi_name([device.uuid for device in devices])}"
    # Its mere presence makes Nomad's Docker driver demand the nvidia runtime.
    if config.device_delivery != "nodes":
        indexes = ",".join(device.selector for device in devices)
        env["NVIDIA_VISIBLE_DEVICES"] = indexes if config.device_id_strategy == "index" else uuids
    # Always UUIDs: CUDA renumbers devices in a container, and does not read `0:1`.
    if config.set_cuda_visible_devices:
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
        percent = first.share_mode.thread_percentage(first.device, len(offers))
        env["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] = str(percent)
        if budget:  # the daemon sees one device, so it is 0
            env["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] = f"0={budget[0]}M"
    return env
