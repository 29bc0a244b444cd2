"""The `top` command, which shows this node's GPUs or the fleet's, and keeps them up to date."""

import sys
import time
from contextlib import closing

import click
from rich.console import Console
from rich.text import Text

from nomad_gpu.cli import devices
from nomad_gpu.cli.context import Context, json_option, pass_context
from nomad_gpu.cli.options import target_options
from nomad_gpu.cli.views import nodes
from nomad_gpu.cli.views.gpus import GpuView
from nomad_gpu.cli.views.live import as_notes, keep_showing
from nomad_gpu.cli.views.output import print_json, say, say_all, warn, wrapped
from nomad_gpu.cluster.fleet.targets import Targets
from nomad_gpu.errors import NomadError, RefusedError
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.text import plural
from nomad_gpu.workflows.cluster.fleet import Survey, survey
from nomad_gpu.workflows.overview import Observer

_REST = 10  # times as long as a read of the fleet took, before the next


@click.command()
@click.option(
    "--interval",
    type=click.FloatRange(0.2, 3600),
    default=1.0,
    metavar="SECONDS",
    help="Between updates.  [default: 1]",
)
@click.option("--cluster", is_flag=True, help="Watch every node, from anywhere.")
@target_options
@json_option
@pass_context
def top(context: Context, interval: float, cluster: bool, targets: Targets, as_json: bool) -> None:
    """Watch each GPU's memory, load, health and jobs, until q. In a pipe it prints once.

    In a window that is too short for everything, it shows less of the jobs, and keeps the faults.

    \b
    Examples:
      nomad-gpu top --interval 5
      nomad-gpu top --cluster
    """
    is_live = not as_json and sys.stdout.isatty() and not Console().is_dumb_terminal
    if not (cluster or targets):
        if is_live:
            with closing(Observer(context.local, lasting=True)) as observer:
                keep_showing(_NodeScreen(observer), interval)
        else:
            devices.show_once(context, as_json, with_ids=False)
    elif is_live:
        keep_showing(_FleetScreen(context.viewer, targets), interval)
    else:
        _show_fleet_once(survey(context.viewer, targets), as_json)


def _show_fleet_once(found: Survey, as_json: bool) -> None:
    if as_json:
        print_json({"nodes": list(map(nodes.row_as_json, found.nodes)), "warnings": found.warnings})
        return
    if found.nodes:
        say(nodes.totals(found.nodes), "bold")
        say_all(nodes.top_table(found.nodes, with_jobs=True))
        say(nodes.LEGEND)
    for warning in found.warnings:
        warn(warning)


class _NodeScreen:
    """This node's GPUs."""

    def __init__(self, observer: Observer) -> None:
        self._observer, self._now = observer, observer.look()

    def wait(self, seconds: float) -> None:
        self._observer.wait(seconds)

    def update(self) -> None:
        self._now = self._observer.look()

    def title(self) -> str:
        now = self._now
        gpus, count = plural(len(now.observed.cards), "GPU"), len(now.observed.devices)
        if now.usages is None:
            return f"{gpus}, {plural(count, 'device')}"
        in_use = len({usage.device.uuid for usage in now.usages})
        idle = f", {len(now.observed.idle)} idle (z)" if now.observed.idle else ""
        return f"{gpus}, {plural(count, 'device')}, {in_use} in use{idle}"

    def lines(self, height: int) -> list[Text]:
        view, notes = GpuView(self._now), as_notes(self._now.problems + self._now.warnings)
        body = list(view.full(with_ids=False))
        if len(body + notes) > height:
            body = list(view.full(with_ids=False, with_details=False))
        if len(body + notes) > height:
            body = list(view.compact(with_bars=True))
        if len(body + notes) > height:
            body = list(view.compact(with_bars=False))
        return body + notes


class _FleetScreen:
    """Every node. While Nomad cannot be read it shows the last that was seen, and says so."""

    def __init__(self, http: NomadHttp, targets: Targets) -> None:
        self._http, self._targets = http, targets
        self._due, self._problem = 0.0, ""
        self._read()
        self._http = http.without_waiting()  # which would freeze the screen

    def wait(self, seconds: float) -> None:
        time.sleep(seconds)

    def update(self) -> None:
        try:
            if time.monotonic() >= self._due:
                self._read()
        except (NomadError, RefusedError) as error:
            self._problem = f"This is out of date: {error}"

    def _read(self) -> None:
        began = time.monotonic()
        self._found, self._problem = survey(self._http, self._targets), ""
        self._due = time.monotonic() + (time.monotonic() - began) * _REST

    def title(self) -> str:
        return nodes.totals(self._found.nodes)

    def lines(self, height: int) -> list[Text]:
        found = self._found.nodes
        notes = as_notes([each for each in (self._problem, *self._found.warnings) if each])
        if not found:
            return notes
        if len(found) < height:
            legend = [Text(line, "dim") for line in wrapped(nodes.LEGEND, 0)]
            full = [*notes, *nodes.top_table(found, with_jobs=True), *legend]
            if len(full) <= height:
                return full
        worst_first = sorted(found, key=lambda n: (not nodes.is_faulty(n), not nodes.troubles(n)))
        return [*notes, *nodes.top_table(worst_first[:height], with_jobs=False)]
