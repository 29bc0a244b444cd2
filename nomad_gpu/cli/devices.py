"""nomad-gpu devices"""

from typing import Any

import click

from nomad_gpu.cli.context import Node, json_option, pass_node
from nomad_gpu.cli.output import print_json, say, warn
from nomad_gpu.config import Config
from nomad_gpu.core.availability import hold_on
from nomad_gpu.core.reservation import docker_string
from nomad_gpu.core.schemes import is_ignored
from nomad_gpu.core.survey import Card
from nomad_gpu.model import Device
from nomad_gpu.ops.overview import Overview, overview


@click.command()
@json_option
@pass_node
def devices(node: Node, as_json: bool) -> None:
    """Show each GPU with its MIG instances, UUIDs, memory and Docker strings."""
    now = overview(node.site)
    gpus = [_describe(card, now, node.config) for card in now.memory.cards]
    notes = now.problems + now.warnings
    if as_json:
        print_json({"gpus": gpus, "warnings": notes})
    else:
        for gpu in gpus:
            _show(gpu)
        for note in notes + ([] if gpus else ["the driver lists no usable GPU"]):
            warn(note)
    if now.problems:
        raise SystemExit(1)


def _describe(card: Card, now: Overview, config: Config) -> dict[str, Any]:
    gpu, cordon = card.gpu, now.state.cordons.get(card.gpu.uuid)
    return {
        "index": gpu.index,
        "uuid": gpu.uuid,
        "name": Device(gpu).name,
        "memory_mib": gpu.memory_mib,
        "pci_bus_id": gpu.pci_bus_id,
        "mig": gpu.mig_enabled,
        "cordon": cordon and {"reason": cordon.reason, "drained": cordon.released},
        "devices": [
            {
                "uuid": device.uuid,
                "name": device.name,
                "mig_profile": device.profile,
                "memory_mib": device.memory_mib,
                "docker_device": docker_string([device]),
                "ignored": is_ignored(device, config),
                "unavailable": (hold := hold_on(card, device, now.memory, now.state, config))
                and hold.reason,
            }
            for device in gpu.devices
        ],
    }


def _show(gpu: dict[str, Any]) -> None:
    mode = f"  MIG on  {gpu['uuid']}" if gpu["mig"] else ""
    say(f"GPU {gpu['index']}  {gpu['name']}{mode}", "bold")
    for reason in dict.fromkeys(device["unavailable"] for device in gpu["devices"]):
        if reason:
            say(f"  Out of service: {reason}", "red")
    for device in gpu["devices"]:
        memory = f"{device['memory_mib'] or '?'} MiB"
        line = f"  {device['docker_device']:<10} {device['mig_profile'] or 'whole':<10}"
        say(f"{line} {memory:>10}  {device['uuid']}{'  ignored' if device['ignored'] else ''}")
