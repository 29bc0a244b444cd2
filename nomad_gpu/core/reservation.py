"""What a task is handed for the ids that Nomad picked."""

from collections.abc import Iterable, Sequence

from nomad_gpu.config import Config
from nomad_gpu.core.inventory import Inventory, Offer
from nomad_gpu.errors import RefusedError
from nomad_gpu.model import Device


def claim(ids: Sequence[str], inventory: Inventory) -> list[Offer]:
    """The offers behind the ids, in index order, or the reason why a task cannot have them."""
    if unknown := [wanted for wanted in ids if wanted not in inventory.offers]:
        raise RefusedError(
            f"unknown device IDs: {', '.join(unknown)}. This node does not offer them now: "
            "its MIG layout or plugin config may have changed since the task was placed"
        )
    offers = [inventory.offers[wanted] for wanted in dict.fromkeys(ids)]
    for offer in offers:
        if offer.hold and not offer.hold.honours_placements:
            raise RefusedError(f"device {offer.id} cannot be used: {offer.unavailable}")
    return sorted(offers, key=_position)


def _position(offer: Offer) -> tuple[int, int]:
    return offer.device.gpu.index, offer.device.mig.slot if offer.device.mig else 0


def docker_string(devices: Iterable[Device]) -> str:
    """The value of Docker's --gpus option."""
    return "device=" + ",".join(device.selector for device in devices)


def variables(offers: Sequence[Offer], config: Config) -> dict[str, str]:
    devices = list({offer.device.uuid: offer.device for offer in offers}.values())
    if not devices:
        return {}
    uuids = ",".join(device.uuid for device in devices)
    env = {"NOMAD_GPU_UUIDS": uuids, "NOMAD_GPU_DOCKER_DEVICE": docker_string(devices)}
    # Its mere presence makes Nomad's Docker driver demand the nvidia runtime.
    if config.device_delivery != "nodes":
        indexes = ",".join(device.selector for device in devices)
        env["NVIDIA_VISIBLE_DEVICES"] = indexes if config.device_id_strategy == "index" else uuids
    # Always UUIDs: CUDA renumbers devices in a container, and does not read `0:1`.
    if config.set_cuda_visible_devices:
        env["CUDA_VISIBLE_DEVICES"] = uuids
    return env
