"""The `health` and `health clear` commands."""

import time
from collections.abc import Iterator

import click
from rich.text import Text

from nomad_gpu.cli.acting import act
from nomad_gpu.cli.context import Context, json_option
from nomad_gpu.cli.options import Invocation, acting_options, gpus_argument, target_options
from nomad_gpu.cli.views.output import prose, show, warn
from nomad_gpu.cli.views.table import Row, table
from nomad_gpu.cluster.fleet.targets import Targets
from nomad_gpu.cluster.remote.commands import Action, Command
from nomad_gpu.text import age, plural, printable
from nomad_gpu.workflows.cluster.fleet import survey
from nomad_gpu.workflows.reports.fleet import FleetHealth, fleet_health
from nomad_gpu.workflows.reports.health import GpuHealth, read_health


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
        if cluster or targets or as_json:  # or a clear that was meant for afar would happen here
            raise click.UsageError("put the options after `clear`, and name nodes with --node")
        return
    context: Context = ctx.obj
    if cluster or targets:
        fleet = fleet_health(survey(context.viewer, targets, matters=lambda node: node.troubles))
        show(fleet, as_json, _fleet_lines(fleet), fleet.warnings)
        raise SystemExit(1 if any(gpu.faulty for gpu in fleet.gpus) else 0)
    report = read_health(context.local)
    show(report, as_json, (line for gpu in report.gpus for line in _lines(gpu)), report.warnings)
    if report.on_fault == "report" and any(gpu.faults for gpu in report.gpus) and not as_json:
        warn('faulty GPUs stay in service, because on_fault = "report"')
    status = context.local.store.read_status()
    if status and status.api_problem and context.config.nomad.token_file:
        warn(status.api_problem)  # it is no fault of a GPU, so it does not change the exit status
    if report.warnings or not all(gpu.healthy for gpu in report.gpus):
        raise SystemExit(1)


def _fleet_lines(fleet: FleetHealth) -> Iterator[Text]:
    """The GPUs in trouble, the faulty ones first, and then those that are being reshaped."""
    rows = []
    for gpu in sorted(fleet.gpus, key=lambda gpu: not gpu.faulty):
        cells = {
            "NODE": gpu.node,
            "GPU": str(gpu.uuid or gpu.pci_bus_id if gpu.index is None else gpu.index),
            "STATUS": str(gpu.status),
            "AGE": age(time.time() - gpu.since) if gpu.since else "?",
            "JOBS": ", ".join(map(str, gpu.allocations)) or "-",
            "REMEDY": gpu.remedy or "-",
            "REASON": gpu.reason,
        }
        rows.append(Row(cells, "red" if gpu.faulty else "yellow"))
    yield from table(rows, to_spill=["REMEDY", "JOBS"])
    if not rows:
        yield Text(f"No GPU is faulty or cordoned, on {plural(fleet.ready_nodes, 'ready node')}.")
    yield from (line for each in fleet.activity for line in prose(each))


def _lines(gpu: GpuHealth) -> Iterator[Text]:
    word = "healthy" if gpu.healthy else "FAULTY" if gpu.faults else "unknown"
    title = f"GPU {gpu.index}" if gpu.listed else f"{gpu.uuid} (was GPU {gpu.index})"
    yield Text(printable(f"{title}  {gpu.name}  {word}"), "" if gpu.healthy else "bold red")
    lines = [f"Cannot be read: {gpu.unreadable}"] if gpu.unreadable else []
    lines += [f"At present: {gpu.activity}"] if gpu.activity else []
    lines += [f"Warning: {warning}" for warning in gpu.warnings]
    for fault in gpu.faults:
        where = ", ".join(fault.devices) or "no device"
        lines += [fault.reason, f"  Since:  {fault.since}, on {where}"]
        if fault.held_until:
            lines.append(f"  It is well now, but has flapped, so it returns at {fault.held_until}")
        else:
            lines += [f"  Remedy: {fault.remedy}", f"  Clears: {fault.clears}"]
    yield from (Text(f"  {printable(line)}") for line in lines)


@health.command()
@gpus_argument
@acting_options
def clear(call: Invocation, gpus: tuple[str, ...]) -> None:
    """Forget the faults of a GPU (index, UUID or all). Exits 1 if the driver still reports one.

    A GPU that has been missing since a reboot is forgotten altogether.

    \b
    Examples:
      nomad-gpu health clear 2
      nomad-gpu health clear 2 --node gpu-07
    """
    act(call, Command(Action.CLEAR, gpus))
