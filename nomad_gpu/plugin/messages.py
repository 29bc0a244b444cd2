"""Turns the plugin's own values into Nomad's protobuf messages."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from nomad_gpu.config import schema
from nomad_gpu.core import stats as rules
from nomad_gpu.core.budgets import Usage
from nomad_gpu.core.inventory import VENDOR, Attribute, Inventory, Offer
from nomad_gpu.core.schemes import EXCLUSIVE
from nomad_gpu.model import Readings
from nomad_gpu.ops.snapshot import Snapshot
from nomad_gpu.paths import on_host
from nomad_gpu.plugin.wire import device_pb2, hclspec_pb2, values_pb2
from nomad_gpu.text import timestamp


def config_spec(settings: type) -> hclspec_pb2.Spec:
    """No defaults go in the spec: an unset key arrives as nil, and Config fills it."""
    specs = {}
    for name, kind in schema.kinds(settings).items():
        if isinstance(kind, schema.Value):
            specs[name] = hclspec_pb2.Spec(attr=hclspec_pb2.Attr(name=name, type=kind.hcl_type))
        elif kind.repeatable:
            blocks = hclspec_pb2.BlockList(name=name, nested=config_spec(kind.settings))
            specs[name] = hclspec_pb2.Spec(block_list=blocks)
        else:
            block = hclspec_pb2.Block(name=name, nested=config_spec(kind.settings))
            specs[name] = hclspec_pb2.Spec(block_value=block)
    return hclspec_pb2.Spec(object=hclspec_pb2.Object(attributes=specs))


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
    healthy = (each for group in response.device_group for each in group.devices if each.healthy)
    if inventory.evaluation_asked and (first := next(healthy, None)):
        first.health_description = f"healthy at {timestamp(inventory.evaluation_asked)}"
    return response


def _detected(offer: Offer) -> device_pb2.DetectedDevice:
    device = device_pb2.DetectedDevice(
        id=offer.id, healthy=offer.unavailable is None, health_description=offer.unavailable
    )
    if bus_id := offer.device.gpu.pci_bus_id:
        device.hw_locality.pci_bus_id = bus_id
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


def stats(snapshot: Snapshot) -> device_pb2.StatsResponse:
    """Every offer gets an entry with details: Nomad's CLI panics on one without."""
    response = device_pb2.StatsResponse()
    usages = {id_: usage for usage in snapshot.usages or () for id_ in usage.ids}
    for group in snapshot.inventory.groups:
        entries = response.groups.add(vendor=VENDOR, type=group.type, name=group.name)
        alike: dict[object, device_pb2.DeviceStats] = {}  # a card has hundreds of memory units
        for offer in group.offers:
            entry, usage = entries.instance_stats[offer.id], usages.get(offer.id)
            if (key := (offer.device.uuid, id(usage))) in alike:
                entry.CopyFrom(alike[key])
            else:
                _write_entry(alike.setdefault(key, entry), snapshot, offer, usage)
    if not response.groups:
        response.groups.add(vendor=VENDOR)  # with no group at all, Nomad keeps the old stats
    return response


def _write_entry(
    entry: device_pb2.DeviceStats, snapshot: Snapshot, offer: Offer, usage: Usage | None
) -> None:
    readings = snapshot.readings.get(offer.device.uuid, Readings())
    summary, details = rules.summary(offer, readings), rules.details(offer, readings)
    if offer.scheme.unit_mib:
        details = {name: details[name] for name in ("Memory state", "GPU utilization")}
    if offer.scheme.type != EXCLUSIVE and snapshot.usages is not None:
        details["Memory budget"] = rules.budget(offer, usage)
        summary = summary if offer.hold else details["Memory budget"]
    entry.timestamp.FromMilliseconds(int(snapshot.sampled_at * 1000))
    _write_stat(entry.summary, summary)
    for name, stat in details.items():
        _write_stat(entry.stats.attributes[name], stat)


def _write_stat(message: values_pb2.StatValue, stat: rules.Stat) -> None:
    message.unit, message.desc = stat.unit, stat.description
    if isinstance(stat.value, str):
        message.string_val.value = stat.value
    else:
        message.int_numerator_val.value = stat.value
        if stat.total is not None:
            message.int_denominator_val.value = stat.total
