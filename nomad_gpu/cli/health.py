"""The `health` and `health clear` commands."""

from typing import Any

import click

from nomad_gpu.cli.context import Context, json_option, pass_context
from nomad_gpu.cli.options import gpus_argument
from nomad_gpu.cli.views.output import print_json, say, warn
from nomad_gpu.config import Config
from nomad_gpu.core.health.cautions import cautions_of
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.records import Observed
from nomad_gpu.core.selection import select_known
from nomad_gpu.model import Device
from nomad_gpu.text import plural, timestamp
from nomad_gpu.workflows import clock
from nomad_gpu.workflows import health as workflow


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def health(ctx: click.Context, as_json: bool) -> None:
    """Show each GPU's faults, with their remedies. Exits 1 if there is any.

    \b
    Examples:
      nomad-gpu health
      nomad-gpu health clear 2     # after a reset that left no evidence
    """
    if ctx.invoked_subcommand:
        return
    context: Context = ctx.obj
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
@pass_context
def clear(context: Context, gpus: tuple[str, ...]) -> None:
    """Forget the faults of a GPU (index, UUID or all). Exits 1 if the driver still reports one.

    A GPU that has been missing since a reboot is forgotten altogether.

    \b
    Example:
      nomad-gpu health clear 2
    """
    observed = context.local.current_gpus()
    chosen = select_known(observed, gpus)
    after = workflow.clear(context.local, observed, chosen)
    for gpu in chosen:
        had, left = observed.health.of(gpu), after.health.of(gpu)
        for fault in left:
            warn(f"GPU {gpu.index} still has this: {fault}")
        if left and context.local.store.read_intent().is_released(gpu.uuid):
            warn(f"GPU {gpu.index} is drained, and is read again only after uncordon")
        if gpu.uuid not in {each.uuid for each in after.gpus}:
            say(f"Forgot {gpu.uuid}, which is missing.")
        elif not left:
            say(
                f"Cleared {plural(len(had), 'fault')} of GPU {gpu.index}."
                if had
                else f"GPU {gpu.index} had no fault."
            )
    if any(after.health.of(gpu) for gpu in chosen):
        raise SystemExit(1)
