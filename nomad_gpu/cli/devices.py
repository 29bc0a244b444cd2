"""The `devices` command, which shows a node's GPUs or the cluster's capacity."""

from contextlib import closing
from dataclasses import asdict
from typing import Any

import click

from nomad_gpu.cli.context import Context, json_option, pass_context
from nomad_gpu.cli.options import target_options
from nomad_gpu.cli.views.capacity import show_capacity
from nomad_gpu.cli.views.gpus import GpuView
from nomad_gpu.cli.views.idle import idle_as_json, idle_in_fleet, idlers_as_json
from nomad_gpu.cli.views.output import print_json, say_all, warn
from nomad_gpu.cli.views.plan import allocation_as_json
from nomad_gpu.cli.views.remote_gpus import gpus_as_json, node_lines
from nomad_gpu.cluster.fleet.room import capacities
from nomad_gpu.cluster.fleet.targets import Targets
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.offers.reservation import docker_string
from nomad_gpu.core.records import Cordon
from nomad_gpu.errors import NomadError
from nomad_gpu.model import Device
from nomad_gpu.nomad.readings import read_readings
from nomad_gpu.workflows.cluster.fleet import survey
from nomad_gpu.workflows.overview import Observer


@click.command()
@click.option("--cluster", is_flag=True, help="Sum free and used capacity over all nodes.")
@target_options
@json_option
@pass_context
def devices(context: Context, cluster: bool, targets: Targets, as_json: bool) -> None:
    """Show each GPU: its slices, memory, health, ids, and who holds it.

    \b
    Examples:
      nomad-gpu devices
      nomad-gpu devices --node gpu-07
      nomad-gpu devices --cluster
      nomad-gpu devices --json | jq -r '.gpus[].devices[].uuid'
    """
    if cluster:
        _show_cluster(context, targets, as_json)
    elif targets:
        _show_nodes(context, targets, as_json)
    else:
        show_once(context, as_json, with_ids=True)


def show_once(context: Context, as_json: bool, with_ids: bool) -> None:
    """Prints the node's GPUs as they are now. Exits 1 if the overview has a problem."""
    with closing(Observer(context.local)) as observer:
        now = observer.look()
    view = GpuView(now)
    notes = now.problems + now.warnings
    if as_json:
        gpus = [_describe(card, view) for card in now.observed.cards]
        print_json({"gpus": gpus, "warnings": notes})
    else:
        say_all(view.full(with_ids))
        for note in notes:
            warn(note)
        if not now.observed.cards:
            warn("the driver lists no usable GPU. For other nodes, run `nomad-gpu nodes`")
    if now.problems:
        raise SystemExit(1)


def _describe_cordon(cordon: Cordon) -> dict[str, Any]:
    return {"reason": cordon.reason, "drained": cordon.released, "reasons": cordon.reasons}


def _describe(card: KnownGpu, view: GpuView) -> dict[str, Any]:
    gpu, cordon = card.gpu, view.now.intent.cordons.get(card.gpu.uuid)
    return {
        "index": gpu.index,
        "uuid": gpu.uuid,
        "name": Device(gpu).name,
        "status": view.status(card).value,
        "memory_mib": gpu.memory_mib,
        "pci_bus_id": gpu.pci_bus_id,
        "mig": gpu.mig_enabled,
        "listed": not card.unlisted,
        "cordon": _describe_cordon(cordon) if cordon else None,
        "xids": view.now.observed.xid_counts.get(gpu.uuid, {}),
        "devices": [_describe_device(device, view) for device in gpu.devices],
    }


def _describe_device(device: Device, view: GpuView) -> dict[str, Any]:
    offers = view.offers[device.uuid]
    holders = [
        {
            **allocation_as_json(usage.allocation),
            "device_ids": usage.ids,
            "used_mib": usage.budget_mib and usage.used_mib,
            "budget_mib": usage.budget_mib,
            "busy_percent": view.busy_percent(usage),
            **idle_as_json(view.idle_since(usage)),
        }
        for usage in view.usages[device.uuid]
    ]
    return {
        "uuid": device.uuid,
        "name": device.name,
        "mig_profile": device.profile,
        "memory_mib": device.memory_mib,
        "docker_device": docker_string([device], view.now.observed, view.now.intent),
        "ignored": not offers,
        "unavailable": offers[0].unavailable if offers else None,
        "type": view.now.inventory.types[device.uuid] if offers else None,
        "ids": len(offers),
        "readings": view.readings(device)._asdict(),
        "allocations": None if view.now.usages is None else holders,
    }


def _show_cluster(context: Context, targets: Targets, as_json: bool) -> None:
    found = survey(context.viewer, targets)
    rows = capacities(found.nodes)
    if as_json:
        idle = [{"node": n.name} | each for n in found.nodes for each in idlers_as_json(n)]
        print_json({"capacity": list(map(asdict, rows)), "idle": idle, "warnings": found.warnings})
        return
    show_capacity(rows)
    say_all(idle_in_fleet(found.nodes))
    for warning in found.warnings:
        warn(warning)


def _show_nodes(context: Context, targets: Targets, as_json: bool) -> None:
    found, readings = survey(context.viewer, targets), {}
    notes, node = list(found.warnings), found.nodes[0]
    try:
        if len(found.nodes) == 1 and node.status == "ready":  # it takes a request for each
            readings = read_readings(context.viewer, node.id)
    except NomadError as error:
        notes.append(f"readings are not shown: {error}")
    if as_json:
        nodes = [gpus_as_json(node, readings) for node in found.nodes]
        print_json({"nodes": nodes, "warnings": notes})
        return
    say_all(line for node in found.nodes for line in node_lines(node, readings))
    for note in notes:
        warn(note)
