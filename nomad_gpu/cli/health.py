"""The `health` and `health clear` commands."""

from typing import Any

import click

from nomad_gpu.cli.acting import act
from nomad_gpu.cli.context import Context, json_option, pass_context
from nomad_gpu.cli.options import RolloutOptions, gpus_argument, rollout_options, target_options
from nomad_gpu.cli.views.nodes import is_faulty
from nomad_gpu.cli.views.output import print_json, say, say_all, warn
from nomad_gpu.cli.views.troubles import troubles_as_json, troubles_table
from nomad_gpu.cluster.fleet.targets import Targets
from nomad_gpu.cluster.node import HASHICORP
from nomad_gpu.cluster.remote.commands import Action, Command
from nomad_gpu.config import Config
from nomad_gpu.core.health.cautions import cautions_of
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.records import Observed
from nomad_gpu.model import Device
from nomad_gpu.text import plural, timestamp
from nomad_gpu.workflows import clock
from nomad_gpu.workflows import health as workflow
from nomad_gpu.workflows.cluster.fleet import survey


@click.group(invoke_without_command=True)
@click.option("--cluster", is_flag=True, help="List every GPU that is out of service, on any node.")
@target_options
@json_option
@click.pass_context
def health(ctx: click.Context, cluster: bool, targets: Targets, as_json: bool) -> None:
    """Show each GPU's faults, with their remedies. Exits 1 if there is any.

    \b
    Examples:
      nomad-gpu health
      nomad-gpu health --cluster
      nomad-gpu health clear 2     # after a reset that left no evidence
    """
    if ctx.invoked_subcommand:
        if cluster or targets:  # or a clear that was meant for afar would happen here
            raise click.UsageError("put the options after `clear`, and name nodes with --node")
        return
    context: Context = ctx.obj
    if cluster or targets:
        _show_fleet(context, targets, as_json)
        return
    observed, strays = workflow.present(context.local)
    gpus = [_describe(card, observed, context.config) for card in observed.cards]
    if as_json:
        print_json({"on_fault": context.config.health.on_fault, "gpus": gpus, "warnings": strays})
    else:
        for gpu in gpus:
            _show(gpu)
        for stray in strays:
            warn(stray)
        if observed.health.faults and context.config.health.on_fault == "report":
            warn('faulty GPUs stay in service, because on_fault = "report"')
    if strays or not all(gpu["healthy"] for gpu in gpus):
        raise SystemExit(1)


def _show_fleet(context: Context, targets: Targets, as_json: bool) -> None:
    found = survey(context.viewer, targets, matters=lambda node: node.troubles)
    troubled = [node for node in found.nodes if node.troubles]
    closed = [node for node in found.nodes if node.closed]
    notes = [f"the GPUs of {node.name} take no work, as it {node.closed}" for node in closed]
    notes += [f"{n.name} offers no device" for n in found.nodes if not n.device_groups]
    if blind := sum(node.plugin == HASHICORP for node in found.nodes):
        notes.append(f"HashiCorp's plugin reports no faults, and runs on {plural(blind, 'node')}")
    notes += found.warnings
    if as_json:
        gpus = [gpu for node in troubled for gpu in troubles_as_json(node)]
        print_json({"gpus": gpus, "nodes": len(found.nodes), "warnings": notes})
    else:
        if troubled:
            say_all(troubles_table(troubled))
        else:
            up = plural(sum(node.status == "ready" for node in found.nodes), "ready node")
            say(f"No GPU is faulty or cordoned, on {up}.")
        for note in notes:
            warn(note)
    if any(map(is_faulty, troubled)):
        raise SystemExit(1)


def _describe(card: KnownGpu, observed: Observed, config: Config) -> dict[str, Any]:
    gpu, found = card.gpu, observed.health.of(card.gpu)

    def shown(at: float) -> str:
        return timestamp(clock.on_the_wall(observed, at))

    return {
        "index": gpu.index,
        "uuid": gpu.uuid,
        "name": Device(gpu).name,
        "healthy": not (found or card.problem),
        "unreadable": None if card.silent else card.problem,
        "faults": [
            {
                "signal": fault.signal,
                "reason": fault.reason,
                "since": shown(fault.since),
                "devices": [device.selector for device in gpu.devices if fault.covers(device)],
                "remedy": fault.advice(gpu).action,
                "clears": fault.advice(gpu).clears,
                "held_until": fault.probation_until and shown(fault.probation_until),
            }
            for fault in found
        ],
        "listed": not card.unlisted,
        "warnings": [str(caution) for caution in cautions_of(card, config)],
    }


def _show(gpu: dict[str, Any]) -> None:
    word = "healthy" if gpu["healthy"] else "FAULTY" if gpu["faults"] else "unknown"
    title = f"GPU {gpu['index']}" if gpu["listed"] else f"{gpu['uuid']} (was GPU {gpu['index']})"
    say(f"{title}  {gpu['name']}  {word}", "" if gpu["healthy"] else "bold red")
    if gpu["unreadable"]:
        say(f"  Cannot be read: {gpu['unreadable']}")
    for warning in gpu["warnings"]:
        say(f"  Warning: {warning}")
    for fault in gpu["faults"]:
        say(f"  {fault['reason']}")
        say(f"    Since:  {fault['since']}, on {', '.join(fault['devices']) or 'no device'}")
        if fault["held_until"]:
            say(f"    It is well now, but has flapped, so it returns at {fault['held_until']}")
        else:
            say(f"    Remedy: {fault['remedy']}")
            say(f"    Clears: {fault['clears']}")


@health.command()
@gpus_argument
@rollout_options
@json_option
@pass_context
def clear(context: Context, gpus: tuple[str, ...], options: RolloutOptions, as_json: bool) -> None:
    """Forget the faults of a GPU (index, UUID or all). Exits 1 if the driver still reports one.

    A GPU that has been missing since a reboot is forgotten altogether.

    \b
    Examples:
      nomad-gpu health clear 2
      nomad-gpu health clear 2 --node gpu-07
    """
    act(context, Command(Action.CLEAR, gpus), options, as_json)
