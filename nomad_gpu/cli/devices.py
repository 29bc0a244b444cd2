"""nomad-gpu devices"""

from typing import Any

import click

from nomad_gpu.cli.context import Node, json_option, pass_node
from nomad_gpu.cli.output import print_json, say, warn
from nomad_gpu.config import Config
from nomad_gpu.core.inventory import is_ignored, remarks
from nomad_gpu.core.reservation import docker_string
from nomad_gpu.core.survey import survey
from nomad_gpu.errors import DriverError
from nomad_gpu.model import Device, Gpu
from nomad_gpu.nvidia.scan import scan_once


@click.command()
@json_option
@pass_node
def devices(node: Node, as_json: bool) -> None:
    """Show each GPU with its MIG instances, UUIDs, memory and Docker strings."""
    config = node.config
    scan = scan_once()
    if scan.outage:
        raise DriverError(scan.outage)
    gpus = [_describe(gpu, config) for gpu in scan.gpus]
    problems = [f"GPU {index} cannot be read: {why}" for index, why in scan.failures.items()]
    notes = remarks(survey((), scan), config)
    if not config.enabled:
        notes.append("the plugin offers nothing, because enabled = false")
    if as_json:
        print_json({"gpus": gpus, "warnings": problems + notes})
    else:
        for gpu in gpus:
            _show(gpu)
        for note in problems + notes + ([] if gpus else ["the driver lists no usable GPU"]):
            warn(note)
    if problems:
        raise SystemExit(1)


def _describe(gpu: Gpu, config: Config) -> dict[str, Any]:
    return {
        "index": gpu.index,
        "uuid": gpu.uuid,
        "name": Device(gpu).name,
        "memory_mib": gpu.memory_mib,
        "pci_bus_id": gpu.pci_bus_id,
        "mig": gpu.mig_enabled,
        "devices": [
            {
                "uuid": device.uuid,
                "name": device.name,
                "mig_profile": device.profile,
                "memory_mib": device.memory_mib,
                "docker_device": docker_string([device]),
                "ignored": is_ignored(device, config),
            }
            for device in gpu.devices
        ],
    }


def _show(gpu: dict[str, Any]) -> None:
    mode = f"  MIG on  {gpu['uuid']}" if gpu["mig"] else ""
    say(f"GPU {gpu['index']}  {gpu['name']}{mode}", "bold")
    for device in gpu["devices"]:
        memory = f"{device['memory_mib'] or '?'} MiB"
        line = f"  {device['docker_device']:<10} {device['mig_profile'] or 'whole':<10}"
        say(f"{line} {memory:>10}  {device['uuid']}{'  ignored' if device['ignored'] else ''}")
