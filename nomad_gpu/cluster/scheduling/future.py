"""This node as the servers will have it: without the devices that go, and with those that come."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

import msgspec

from nomad_gpu.cluster.devices import DeviceGroup, DeviceId
from nomad_gpu.cluster.node import Node
from nomad_gpu.config import Config
from nomad_gpu.core.mig.layout import device_counts
from nomad_gpu.core.mig.profiles import split_profile
from nomad_gpu.core.offers.availability import faults_in_force
from nomad_gpu.core.offers.inventory import Offer, build_inventory, misfit_devices
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.model import Gpu, Layout, MigDevice, Profile

_LEAVING = "leaving"


def without(node: Node, leaving: Collection[str]) -> Node:
    """The node with the devices of those UUIDs out of service, and their cards not on demand."""
    node = node.with_ids(lambda _, i: replace(i, unavailable=_LEAVING) if i.uuid in leaving else i)
    if node.report is None:
        return node
    cards = tuple(
        card
        for card in node.report.cards
        if card.uuid not in leaving and not any(each.uuid in leaving for each in card.devices)
    )
    return replace(node, report=msgspec.structs.replace(node.report, cards=cards))


def planned_gpu(
    gpu: Gpu, profiles: Sequence[Profile], target: Layout, kept: Collection[str]
) -> Gpu:
    """The GPU once it has that layout. Its new instances have made-up UUIDs."""
    migs = [mig for mig in gpu.mig_devices if mig.uuid in kept]
    new = device_counts(target or ()) - Counter(mig.profile or "" for mig in migs)
    memory = {profile.name: profile.memory_mib for profile in profiles}
    for profile in new.elements():
        slices, instance = split_profile(profile)
        migs.append(
            MigDevice(
                f"MIG-planned-{gpu.index}-{len(migs)}",
                len(migs),
                profile=profile,
                compute_slices=slices,
                memory_mib=memory[instance],
            )
        )
    return replace(
        gpu, mig_enabled=target is not None, mig_devices=tuple(migs), partitions=target or ()
    )


def with_layouts(
    node: Node, planned: Sequence[Gpu], observed: Observed, intent: Intent, config: Config
) -> Node:
    """The node once it offers the `planned` GPUs. Only the devices that are emptied are free."""
    by_uuid = {gpu.uuid: gpu for gpu in planned}
    staying = {device.uuid for device in observed.devices}
    cards = tuple(replace(c, gpu=by_uuid.get(c.gpu.uuid, c.gpu)) for c in observed.cards)
    # A card that gets an operator's layout loses its sized names, even on the instances that stay.
    renamed = {device.uuid for gpu in planned for device in gpu.devices}
    named = {uuid: each for uuid, each in observed.on_demand.named.items() if uuid not in renamed}
    observed = replace(observed, cards=cards, on_demand=replace(observed.on_demand, named=named))
    present = {
        device_id.id: device_id
        for device_group in node.device_groups
        for device_id in device_group.ids
    }
    misfits = misfit_devices(observed.devices, config)
    faults = faults_in_force(observed, config)

    def id_for(offer: Offer) -> DeviceId:
        device = offer.device
        device_id = present.get(offer.id) or DeviceId(offer.id, "not offered")
        if device.uuid in staying and device_id.unavailable != _LEAVING:
            return device_id
        is_cordoned = device.gpu.uuid in intent.cordons or intent.lost
        is_usable = device.uuid not in misfits and not any(f.covers(device) for f in faults)
        unavailable = None if is_usable and not is_cordoned else "out of service"
        return DeviceId(offer.id, unavailable, pci_bus_id=device.gpu.pci_bus_id or "")

    groups = [
        DeviceGroup(
            node.name, group.type, group.name, group.attributes, tuple(map(id_for, group.offers))
        )
        for group in build_inventory(observed, config, intent).groups
    ]
    return replace(node, device_groups=tuple(groups))
