"""The `top` command, which shows this node's GPUs or the fleet's, and keeps them up to date."""

import sys
import time
from collections.abc import Iterator
from contextlib import closing

import click
from rich.console import Console
from rich.text import Text

from nomad_gpu.cli import devices
from nomad_gpu.cli.context import Context, json_option, pass_context
from nomad_gpu.cli.options import target_options
from nomad_gpu.cli.views import nodes
from nomad_gpu.cli.views.gpus import compact, full
from nomad_gpu.cli.views.live import as_notes, cropped, keep_showing
from nomad_gpu.cli.views.output import prose, show
from nomad_gpu.cli.views.queue import queue_table, teams_table
from nomad_gpu.cluster.fleet.targets import Targets
from nomad_gpu.cluster.node import Node
from nomad_gpu.errors import NomadError, RefusedError
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.text import plural
from nomad_gpu.workflows.overview import Observer
from nomad_gpu.workflows.reports.cluster import REST, ClusterReader, ClusterReport, cluster_report
from nomad_gpu.workflows.reports.gpus import local_gpus
from nomad_gpu.workflows.reports.queue import QueueReport
from nomad_gpu.workflows.reports.sweeps import count_jobs, folded

_MOST_WAITING = 10  # rows of the queue on a live screen


@click.command()
@click.option(
    "--interval",
    type=click.FloatRange(0.2, 3600),
    default=1.0,
    metavar="SECONDS",
    help="Between updates.  [default: 1]",
)
@click.option("--cluster", is_flag=True, help="Watch every node and the queue, from anywhere.")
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
        reading = ClusterReader(context.viewer, targets).read()
        report = cluster_report(reading)
        show(report, as_json, _fleet_lines(reading.nodes, report), report.warnings)


def _fleet_lines(found: list[Node], report: ClusterReport) -> Iterator[Text]:
    if found:
        yield Text(nodes.totals(found), "bold")
        yield from nodes.top_table(list(zip(found, report.nodes, strict=True)), with_jobs=True)
        yield Text(nodes.LEGEND)
    yield from _queue_lines(report.queue, most=None)


def _queue_lines(queue: QueueReport | None, most: int | None) -> Iterator[Text]:
    """The queue, or its first `most` rows, and the teams."""
    if queue is None:
        return
    sweeps = folded(queue.waiting)
    if shown := sweeps[:most]:
        yield Text()
        yield from queue_table(shown, queue.now)
    if len(shown) < len(sweeps):
        yield Text(f"and {len(sweeps) - len(shown)} more, which `nomad-gpu queue` lists")
    yield from teams_table(queue.teams)


class _NodeScreen:
    """This node's GPUs."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self.update()

    def wait(self, seconds: float) -> None:
        self._observer.wait(seconds)

    def update(self) -> None:
        self._report = local_gpus(self._observer.look())

    def title(self) -> str:
        found = [device for gpu in self._report.gpus for device in gpu.devices]
        text = f"{plural(len(self._report.gpus), 'GPU')}, {plural(len(found), 'device')}"
        if any(device.allocations is not None for device in found):
            text += f", {sum(bool(device.allocations) for device in found)} in use"
        idle = sum(each.idle for device in found for each in device.allocations or ())
        return f"{text}, {idle} idle (z)" if idle else text

    def lines(self, height: int) -> list[Text]:
        gpus, notes = self._report.gpus, as_notes(self._report.warnings)
        roomy = full(gpus, with_ids=False), full(gpus, with_ids=False, with_details=False)
        for view in (*roomy, compact(gpus, with_bars=True)):
            if len(lines := [*view, *notes]) <= height:
                return lines
        return [*compact(gpus, with_bars=False), *notes]


class _FleetScreen:
    """Every node and the queue. While Nomad cannot be read it shows the last seen, and says so."""

    def __init__(self, http: NomadHttp, targets: Targets) -> None:
        self._reader = ClusterReader(http, targets)
        self._due, self._problem = 0.0, ""
        self._read()
        self._reader = ClusterReader(http.without_waiting(), targets)  # or the screen would freeze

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
        reading = self._reader.read()
        self._report, self._nodes, self._problem = cluster_report(reading), reading.nodes, ""
        self._due = time.monotonic() + (time.monotonic() - began) * REST

    def title(self) -> str:
        queue, text = self._report.queue, nodes.totals(self._nodes)
        jobs = count_jobs(queue.waiting) if queue else 0
        return f"{text}, {plural(jobs, 'job')} waiting" if jobs else text

    def lines(self, height: int) -> list[Text]:
        """The most that fits. The jobs go first, and then the nodes that have no trouble."""
        shown = list(zip(self._nodes, self._report.nodes, strict=True))
        notes = as_notes([each for each in (self._problem, *self._report.warnings) if each])
        queues = [list(_queue_lines(self._report.queue, most)) for most in (_MOST_WAITING, 3, 1)]
        if 0 < len(shown) < height:
            lines = [*notes, *nodes.top_table(shown, with_jobs=True), *prose(nodes.LEGEND, "dim")]
            if len(lines) + len(queues[0]) <= height:
                return [*lines, *queues[0]]
        shown.sort(key=lambda each: (not each[1].faulty, not each[1].trouble))
        lines = [*notes, *nodes.top_table(shown[:height], with_jobs=False)]
        room = max(height - len(lines), height // 2)
        queue = cropped(next((each for each in queues if len(each) <= room), queues[-1]), room)
        return [*cropped(lines, height - len(queue)), *queue]
