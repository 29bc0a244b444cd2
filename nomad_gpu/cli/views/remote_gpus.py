"""Shows another node's GPUs from Nomad's own data, as `devices --node` does."""

from collections.abc import Iterator, Mapping

from rich.text import Text

from nomad_gpu.cli.views.gpus import status_text
from nomad_gpu.cli.views.idle import idle_as_json, idle_mark
from nomad_gpu.cli.views.nodes import node_as_json
from nomad_gpu.cli.views.output import wrapped
from nomad_gpu.cli.views.plan import allocation_as_json
from nomad_gpu.cluster.devices import OfferedDevice
from nomad_gpu.cluster.node import Card, Node
from nomad_gpu.core.sharing.modes import share_mode_in
from nomad_gpu.model import Readings
from nomad_gpu.text import printable

ByDevice = Mapping[str, Readings]


def node_lines(node: Node, readings: ByDevice) -> Iterator[Text]:
    title = f"{node.name} ({node.id[:8]})"
    yield Text.assemble(
        (printable(title), "bold underline"), printable(f"  plugin {node.plugin or '?'}")
    )
    if node.closed:
        yield from (Text(line, "yellow") for line in wrapped(f"The node {node.closed}.", 0, 2))
    if not node.cards:
        yield Text("It offers no device.")
    for card in node.cards:
        yield from _card_lines(node, card, readings)


def _card_lines(node: Node, card: Card, readings: ByDevice) -> Iterator[Text]:
    gpu = card.gpu
    now = readings.get(card.devices[0].uuid, Readings()) if card.devices else Readings()
    figures = "" if now.temperature_c is None else f"  {now.temperature_c} C"
    if now.gpu_percent is not None and gpu.layout == "off":
        figures += f"  {now.gpu_percent}% busy"
    title = printable(f"GPU {card.name}  {gpu.name}  ")
    yield Text.assemble((title, "bold"), status_text(gpu.status), figures)
    if gpu.trouble:
        yield from (Text(line, "red") for line in wrapped(gpu.trouble.reason, 2, 2))
    if gpu.layout != "off" and gpu.uuid:
        yield Text(printable(f"  {'MIG on':<30}{gpu.uuid}"))
    for device in card.devices:
        own = readings.get(device.uuid, Readings())
        used = own.memory_used_mib
        memory = f"{total} MiB" if (total := _memory_mib(device)) else ""
        if used is not None:
            memory = f"{used}/{memory}" if total else f"{used} MiB used"
        kind = device.group.profile or "whole"
        yield Text(printable(f"  {kind} {memory:>{max(27 - len(kind), 0)}}  {device.uuid}"))
        if device.group.profile and own.gpu_percent is not None:
            yield Text(f"    {own.gpu_percent}% busy")
        if device.group.is_shared:
            free = sum(device_id.is_free for device_id in device.ids)
            mode = share_mode_in(device.ids[0].id)
            yield Text(f"    shared as {mode}: {free} of {len(device.ids)} free")
        for holder in device.holders:
            line = Text.assemble((printable(f"    {holder}"), "cyan"))
            if since := node.idle_since(holder, device.uuid):
                line.append(f"  {idle_mark(since)}", "bold yellow")
            yield line


def _memory_mib(device: OfferedDevice) -> int | None:
    """Nomad has it only for a device that is not shared."""
    if device.group.is_shared:
        return None
    return device.group.worth_mib or None


def gpus_as_json(node: Node, readings: ByDevice) -> dict[str, object]:
    gpus = [
        {
            "index": card.gpu.index,
            "uuid": card.gpu.uuid or None,
            "name": card.gpu.name,
            "status": card.gpu.status.value,
            "pci_bus_id": card.gpu.pci_bus_id or None,
            "mig": card.gpu.layout != "off",
            "layout": card.gpu.layout,
            "devices": [_device_as_json(node, device, readings) for device in card.devices],
        }
        for card in node.cards
    ]
    return node_as_json(node) | {"status": node.status, "gpus": gpus}


def _device_as_json(node: Node, device: OfferedDevice, readings: ByDevice) -> dict[str, object]:
    return {
        "uuid": device.uuid,
        "name": device.group.kind,
        "mig_profile": device.group.profile or None,
        "memory_mib": _memory_mib(device),
        "unavailable": device.unavailable,
        "type": device.group.type,
        "ids": len(device.ids),
        "readings": readings.get(device.uuid, Readings())._asdict(),
        "allocations": [
            allocation_as_json(each) | idle_as_json(node.idle_since(each, device.uuid))
            for each in device.holders
        ],
    }
