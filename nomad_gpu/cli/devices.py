"""The `devices` command, which shows this node's GPUs or the cluster's capacity."""

from contextlib import closing
from dataclasses import asdict
from itertools import groupby
from typing import Any

import click

from nomad_gpu.cli.context import Context, json_option, pass_context
from nomad_gpu.cli.views.gpus import GpuView
from nomad_gpu.cli.views.output import print_json, say, warn
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.offers.inventory import VENDOR
from nomad_gpu.core.offers.reservation import docker_string
from nomad_gpu.core.records import Cordon
from nomad_gpu.core.scheduling.cluster import Capacity, capacities
from nomad_gpu.model import Device
from nomad_gpu.nomad.acl import hidden_allocations
from nomad_gpu.nomad.cluster import read_hosts
from nomad_gpu.text import printable
from nomad_gpu.workflows.overview import Observer


@click.command()
@click.option("--cluster", is_flag=True, help="Sum free and used capacity over all nodes.")
@json_option
@pass_context
def devices(context: Context, cluster: bool, as_json: bool) -> None:
    """Show each GPU: its slices, memory, health, ids, and who holds it.

    \b
    Examples:
      nomad-gpu devices
      nomad-gpu devices --cluster
      nomad-gpu devices --json | jq -r '.gpus[].devices[].uuid'
    """
    if cluster:
        _show_cluster(context, as_json)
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
        for line in view.full(with_ids):
            say(line)
        for note in notes:
            warn(note)
        if not now.observed.cards:
            warn("the driver lists no usable GPU")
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
        "status": view.status(card).lower(),
        "memory_mib": gpu.memory_mib,
        "pci_bus_id": gpu.pci_bus_id,
        "mig": gpu.mig_enabled,
        "listed": not card.unlisted,
        "cordon": _describe_cordon(cordon) if cordon else None,
        "devices": [_describe_device(device, view) for device in gpu.devices],
    }


def _describe_device(device: Device, view: GpuView) -> dict[str, Any]:
    offers = view.offers[device.uuid]
    holders = [
        {
            "id": usage.allocation.id,
            "namespace": usage.allocation.namespace,
            "job": usage.allocation.job,
            "name": usage.allocation.name,
            "device_ids": usage.ids,
            "used_mib": usage.budget_mib and usage.used_mib,
            "budget_mib": usage.budget_mib,
        }
        for usage in view.usages[device.uuid]
    ]
    return {
        "uuid": device.uuid,
        "name": device.name,
        "mig_profile": device.profile,
        "memory_mib": device.memory_mib,
        "docker_device": docker_string([device]),
        "ignored": not offers,
        "unavailable": offers[0].unavailable if offers else None,
        "type": offers[0].share_mode.type if offers else None,
        "ids": len(offers),
        "readings": view.readings(device)._asdict(),
        "allocations": None if view.now.usages is None else holders,
    }


def _show_cluster(context: Context, as_json: bool) -> None:
    rows = capacities(read_hosts(context.cluster))
    notes = hidden_allocations(context.cluster)
    if as_json:
        print_json({"capacity": list(map(asdict, rows)), "warnings": notes})
        return
    width = max([30, *(len(row.name) + 2 for row in rows)])
    for (kind, unit), members in groupby(rows, lambda row: (row.type, row.unit)):
        title = f"{VENDOR}/{kind}, in {unit.replace('MiB', 'GiB')}"
        say(_line(title, width, "NODES", "TOTAL", "USED", "FREE", "OUT"), "bold")
        for row in members:
            say(_line(f"  {printable(row.name)}", width, row.nodes, *_amounts(row)))
    if any(row.out_of_service for row in rows):
        say("OUT is cordoned, faulty, or on a node that takes no work.")
    for note in notes:
        warn(note)
    if not rows:
        warn("no node offers an NVIDIA GPU")


def _amounts(row: Capacity) -> list[str]:
    """The total, used, free and out-of-service cells of a row, with memory in GiB."""
    parts = (row.used, row.free, row.out_of_service)
    scale = 1024 if row.unit == "MiB" else 1
    return [f"{round(amount / scale, 1):g}" for amount in (sum(parts), *parts)]


def _line(name: str, width: int, *cells: object) -> str:
    gap = 7 if width <= 45 else 6
    return f"{name:<{width}}" + "".join(f" {cell:>{gap - 1}}" for cell in cells)
