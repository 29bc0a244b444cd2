"""Nomad's protobuf messages for a fingerprint and for a reservation."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from nomad_gpu.core.offers.inventory import SUMMARY_ATTRIBUTE, VENDOR, Attribute, Inventory, Offer
from nomad_gpu.paths import on_host
from nomad_gpu.plugin.wire import device_pb2, values_pb2
from nomad_gpu.text import timestamp


def fingerprint(inventory: Inventory) -> device_pb2.FingerprintResponse:
    response = device_pb2.FingerprintResponse(
        device_group=[
            device_pb2.DeviceGroup(
                vendor=VENDOR,
                device_type=group.type,
                device_name=group.name,
                devices=[_detected(offer) for offer in group.offers],
                attributes={name: _attribute(value) for name, value in group.attributes.items()},
            )
            for group in inventory.groups
        ]
    )
    if inventory.summary and inventory.groups:
        response.device_group[0].attributes[SUMMARY_ATTRIBUTE].string_val = inventory.summary
    healthy = (each for group in response.device_group for each in group.devices if each.healthy)
    if inventory.evaluation_asked and (first := next(healthy, None)):
        first.health_description = f"healthy at {timestamp(inventory.evaluation_asked)}"
    return response


def _detected(offer: Offer) -> device_pb2.DetectedDevice:
    device = device_pb2.DetectedDevice(
        id=offer.id, healthy=offer.unavailable is None, health_description=offer.unavailable
    )
    if bus_id := offer.device.gpu.pci_bus_id:
        # Nomad Enterprise looks it up among sysfs's names, which are in lower case, unlike NVML's.
        # It overlooks the zeros that NVML's longer domain starts with.
        device.hw_locality.pci_bus_id = bus_id.lower()
    return device


def _attribute(attribute: Attribute) -> values_pb2.Attribute:
    value, unit = attribute.value, attribute.unit
    if isinstance(value, bool):
        return values_pb2.Attribute(bool_val=value)
    if isinstance(value, str):
        return values_pb2.Attribute(string_val=value)
    if isinstance(value, int):
        return values_pb2.Attribute(int_val=value, unit=unit)
    return values_pb2.Attribute(float_val=value, unit=unit)


def reservation(
    env: Mapping[str, str], nodes: Sequence[str], mounts: Mapping[str, Path]
) -> device_pb2.ReserveResponse:
    response = device_pb2.ReserveResponse()
    given = response.container_res
    given.SetInParent()
    given.envs.update(env)
    for path in nodes:
        given.devices.add(task_path=path, host_path=str(on_host(path)), permissions="rw")
    for path, source in mounts.items():
        given.mounts.add(task_path=path, host_path=str(source))
    return response
